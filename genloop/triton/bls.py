"""Calls another model in the same server, through Triton's business logic scripting (BLS)."""

import asyncio
import threading
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import triton_python_backend_utils as pb_utils

from genloop.device.base import Array
from genloop.protocol.errors import ModelError, ModelTimeoutError
from genloop.triton.tensors import as_arrays, to_tensor

Outputs = dict[str, Array]
_T = TypeVar("_T")

_LINGER_SECONDS = 0.2

# The server has 32 threads for calls and sends together, so this pool leaves some for the sends.
# Triton's `async_exec` is not used, because it runs on asyncio's default executor, which has only a
# few more threads than there are cores.
_calls = ThreadPoolExecutor(24, thread_name_prefix="genloop-bls")


class Model:
    """A handle for calling another model in this server.

    Inputs are whatever `to_tensor` takes, by keyword or in a mapping. Outputs are arrays by name,
    on whichever device the server put them.

    It can be made in `initialize`, but Triton allows calls only once the model has loaded.
    """

    def __init__(
        self,
        name: str,
        *,
        version: int | None = None,
        outputs: Sequence[str] = (),
        host_outputs: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Name the model and how to call it.

        `outputs` names the outputs that are wanted, which by default are all of them. With
        `host_outputs` the server copies them to the host, so this process needs neither CuPy nor a
        CUDA context. `timeout` is in seconds. When it passes, the caller gets an error, but the
        other model cannot be stopped.
        """
        self.name = name
        self._timeout = timeout
        self._fields = {
            "model_name": name,
            "model_version": -1 if version is None else version,
            "requested_output_names": [outputs] if isinstance(outputs, str) else list(outputs),
        }
        self._host_outputs = host_outputs

    def __call__(
        self, inputs: Mapping[str, object] | None = None, /, **named: object
    ) -> Coroutine[Any, Any, Outputs]:
        """Await the outputs. Many calls may be in flight at once."""
        # This is not an `async def`, so that the inputs are converted now, while the caller's CuPy
        # stream is current.
        return self._await(self._request(inputs, named))

    def blocking(self, inputs: Mapping[str, object] | None = None, /, **named: object) -> Outputs:
        """Wait for the outputs on this thread, with the GIL released."""
        request = self._request(inputs, named)
        if self._timeout is None:
            return self._outputs(self._exec(request))
        call = _calls.submit(self._exec, request)
        try:
            response = call.result(self._timeout)
        except TimeoutError:
            call.cancel()
            raise self._timeout_error() from None
        return self._outputs(response)

    def stream(
        self, inputs: Mapping[str, object] | None = None, /, **named: object
    ) -> AsyncIterator[Outputs]:
        """Iterate over the responses of a decoupled model.

        `timeout` applies to the wait for each response. Set one on Triton 2.51, which loses any
        error that is not the model's first response.

        Before 26.07, a stub that has handled a GPU tensor may never get a second response. A
        call that begins while another is being read can deadlock the stub.
        """
        return self._iterate(self._request(inputs, named))

    async def _await(self, request: Any) -> Outputs:
        call = asyncio.wrap_future(_calls.submit(self._exec, request))
        return self._outputs(await self._with_timeout(call))

    async def _iterate(self, request: Any) -> AsyncIterator[Outputs]:
        loop = asyncio.get_running_loop()
        abandoned = threading.Event()
        responses: asyncio.Queue[Any] = asyncio.Queue()

        def deliver(item: object) -> None:
            if not abandoned.is_set():
                loop.call_soon_threadsafe(responses.put_nowait, item)

        # The whole call gets a thread, because Triton's iterator blocks, even as it is dropped.
        arguments = (request, deliver, abandoned)
        threading.Thread(
            target=self._pump, name="genloop-stream", args=arguments, daemon=True
        ).start()
        try:
            while True:
                item = await self._with_timeout(responses.get())
                if item is None:
                    break
                if isinstance(item, ModelError):
                    raise item
                outputs = self._outputs(item)
                # The end of a stream may come as a response of its own, without outputs.
                if outputs:
                    yield outputs
        finally:
            abandoned.set()

    def _pump(
        self, request: Any, deliver: Callable[[object], None], abandoned: threading.Event
    ) -> None:
        """Deliver each response, then any error, and finally None."""
        try:
            responses = self._exec(request, decoupled=True)
            for response in responses:
                deliver(response)
                if abandoned.is_set() and hasattr(responses, "cancel"):  # Triton 2.51 has none.
                    responses.cancel()
        except ModelError as error:
            deliver(error)
        finally:
            deliver(None)
        # Keep the iterator alive a little longer. A thread of the backend drops its own reference
        # soon after the end, and if that were the last, it would free Python objects without the
        # GIL.
        time.sleep(_LINGER_SECONDS)

    def _request(
        self, inputs: Mapping[str, object] | None, named: Mapping[str, object], **more: object
    ) -> Any:
        tensors = [to_tensor(name, value) for name, value in {**(inputs or {}), **named}.items()]
        fields: dict[str, Any] = self._fields
        if self._host_outputs:
            fields = fields | {"preferred_memory": _host_memory()}
        return pb_utils.InferenceRequest(inputs=tensors, **(fields | more))

    def _exec(self, request: Any, decoupled: bool = False) -> Any:
        try:
            return request.exec(decoupled=decoupled)
        except pb_utils.TritonModelException as error:
            raise self._model_error(str(error)) from error

    async def _with_timeout(self, awaitable: Any) -> Any:
        # Triton's own request timeout covers only the time in its queue, and not always even that.
        try:
            async with asyncio.timeout(self._timeout):
                return await awaitable
        except TimeoutError:
            raise self._timeout_error() from None

    def _outputs(self, response: Any) -> Outputs:
        if response.has_error():
            raise self._model_error(response.error().message())
        return as_arrays(response.output_tensors())

    def _model_error(self, cause: str) -> ModelError:
        return ModelError(f"the model {self.name} failed: {cause}", self.name)

    def _timeout_error(self) -> ModelTimeoutError:
        message = f"the model {self.name} did not answer within {self._timeout} s"
        return ModelTimeoutError(message, self.name)


def stream_on_host(
    model: Model,
    inputs: Mapping[str, object],
    outputs: Collection[str],
    parameters: Mapping[str, object] | None = None,
    request_id: str = "",
) -> AsyncIterator[Outputs]:
    """`Model.stream` for a forwarded request, which brings its own outputs and parameters.

    Its outputs come on the host, because a stub that meets a GPU tensor may get no more responses.
    """
    # BLS refuses a float. The dialects read a number from its text.
    plain = {k: repr(v) if isinstance(v, float) else v for k, v in (parameters or {}).items()}
    request = model._request(
        inputs,
        {},
        requested_output_names=list(outputs),
        parameters=plain,
        request_id=request_id,
        preferred_memory=_host_memory(),
    )
    return model._iterate(request)


async def within_timeout(model: Model, awaitable: Awaitable[_T]) -> _T:
    """Wait no longer than the model's timeout, for a response that comes by another way."""
    result: _T = await model._with_timeout(awaitable)
    return result


def _host_memory() -> Any:
    return pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0)
