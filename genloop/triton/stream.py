"""Responses to one request of a decoupled model.

What reads prompts and forwards requests is imported on first use, because it needs msgspec and the
rest of the toolkit needs only NumPy.
"""

import asyncio
import contextlib
import functools
import json
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import triton_python_backend_utils as pb_utils

from genloop.device.arrays import is_on_gpu, working_on
from genloop.device.base import Array
from genloop.protocol.errors import (
    GenerationError,
    GenloopError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    tag,
)
from genloop.triton.bls import Model
from genloop.triton.response import FORWARDED, Response
from genloop.triton.shared_memory import reserve_shared_memory
from genloop.triton.tensors import as_arrays, to_tensor

if TYPE_CHECKING:
    from genloop.triton.forward import ForwardedCall

_POLL_SECONDS = 0.05
_CODES = {
    InvalidRequestError: "INVALID_ARG",
    OverloadedError: "UNAVAILABLE",
    UnavailableError: "UNAVAILABLE",
    asyncio.CancelledError: "CANCELLED",
}


class ResponseStream:
    """A request's inputs, and the way to answer it. It ends exactly once: by `end`, by `fail`, on
    leaving its `with` block, or when it is dropped. Any thread may use it.

    Make it in `execute`, since the server may free the request's device inputs after that.
    """

    def __init__(self, request: Any) -> None:
        # Two threads in one sender crash the server, as does a question to one that has ended.
        self._lock = threading.RLock()
        self._requested = frozenset(request.requested_output_names())
        self.inputs = {name: _kept(array) for name, array in as_arrays(request.inputs()).items()}
        self._arrived_at = time.monotonic()
        self._parameters_json = request.parameters()
        self._parameters: dict[str, Any] | None = None
        self._forwarded: list[ForwardedCall] = []
        self._sender = _sender_for(request, self._requested)
        # Last: if reading the inputs raises, Triton ends the request and `__del__` must not.
        self._ended = self._cancelled = False

    @property
    def parameters(self) -> dict[str, Any]:
        """The request's parameters by name. `forward` sends them as they are then."""
        if self._parameters is None:
            try:
                self._parameters = dict(json.loads(self._parameters_json or "{}"))
            except ValueError as error:
                raise InvalidRequestError(f"the parameters cannot be read: {error}") from None
        return self._parameters

    @parameters.setter
    def parameters(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters

    @property
    def is_control(self) -> bool:
        """Whether this is a dialect's probe, describe or cancel request, which has no prompt."""
        from genloop.triton import prompts

        return prompts.is_control(self.inputs)

    def prompt(self, model: Model | None = None) -> str:
        """All of a dialect's prompt as text, with a line end between messages and between rows.

        Token ids are decoded with the tokenizer of `model`, a generation model in this repository.
        Without one they are refused. A control request's prompt is empty.
        """
        from genloop.triton import prompts

        return prompts.read_text(self.inputs, model.name if model else None)

    def messages(self) -> list[dict[str, Any]] | None:
        """A chat request's messages, each with one text as its content, or else None."""
        from genloop.triton import prompts

        return prompts.read_messages(self.inputs)

    def forward(
        self, model: Model, inputs: Mapping[str, object] | None = None, /, **named: object
    ) -> "ForwardedCall":
        """Send this request's inputs, parameters and requested outputs to another model.

        Inputs given here replace the request's, and None leaves one out. Await the result to pass
        on every response, or iterate over it. The other model is cancelled when this stream ends.
        """
        from genloop.triton.forward import ForwardedCall

        with self._lock:
            if self._ended:
                raise RuntimeError("This stream has ended.")
            replacements = {**(inputs or {}), **named}
            call = ForwardedCall(self, model, replacements, self._requested, self._arrived_at)
            self._forwarded.append(call)
        return call

    @property
    def cancelled(self) -> bool:
        """Whether the client has gone. Each call is a round trip to the server."""
        with self._lock:
            self._cancelled = self._cancelled or (not self._ended and self._sender.is_cancelled())
            return self._cancelled

    def send(self, outputs: Mapping[str, object] | None = None, /, **named: object) -> None:
        """Send one response. On return its arrays have been copied, and may be changed.

        If Triton cannot take it, the stream ends with an error, which is raised here too.
        The last response of a forwarded call ends the stream.
        """
        if isinstance(outputs, Response):
            outputs.was_sent = True
            if outputs.is_last:
                return self.end(outputs, **named)
        response = pb_utils.InferenceResponse(self._tensors(outputs, named))
        with self._lock:
            if self._ended:
                raise RuntimeError("This stream has ended.")
            # With a device array this is the deferred send: the server allocates the buffer, this
            # thread fills it, and only then does the response leave.
            with self._ending_on_failure():
                self._sender.send(response)

    def end(self, outputs: Mapping[str, object] | None = None, /, **named: object) -> None:
        """Send the last response. Give it data if you can: most clients wait for some."""
        if self._ended and (outputs or named):
            raise RuntimeError("This stream has ended.")
        tensors = self._tensors(outputs, named)
        with self._ending_on_failure():
            reserve_shared_memory(tensors)
            self._finish(pb_utils.InferenceResponse(tensors))

    def fail(self, error: BaseException) -> None:
        """End with an error, unless the stream has ended already."""
        self._finish(error_response(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        """An exception goes to the client and no further, where it would harm other requests."""
        if error is None:
            self.end()
            return False
        if isinstance(error, Exception) and (self._ended or not isinstance(error, GenloopError)):
            trace = "".join(traceback.format_exception(error))
            pb_utils.Logger.log_error(trace.encode("ascii", "backslashreplace").decode())
        self.fail(error)
        return isinstance(error, Exception)

    def __del__(self) -> None:
        if not getattr(self, "_ended", True):
            self.fail(RuntimeError("the model dropped this request without ending it"))

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """A client must not take a stream that lacks a response for a whole one."""
        try:
            yield
        except pb_utils.TritonModelException as error:
            self.fail(GenerationError(f"a response could not be sent: {error}"))
            raise

    def _tensors(
        self, outputs: Mapping[str, object] | None, named: Mapping[str, object]
    ) -> list[Any]:
        # Building an output that was not requested can kill the stub.
        wanted = (
            item for item in {**(outputs or {}), **named}.items() if item[0] in self._requested
        )
        return [to_tensor(name, value) for name, value in wanted]

    def _finish(self, response: Any) -> None:
        # Always with a response: the flag by itself, right after data, can crash the server.
        with self._lock:
            if not self._ended:
                self._ended = True
                while self._forwarded:
                    self._forwarded.pop().abandon()
                self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


Handler = Callable[[Any, ResponseStream], Awaitable[Mapping[str, object] | None]]


def decoupled(handler: Handler) -> Callable[[Any, list[Any]], Coroutine[Any, Any, None]]:
    """Makes a decoupled model's `execute` from `async def execute(self, stream)`.

    The handler runs once a request, with any number in flight. What it returns is the last
    response, an exception goes to its client, and it is cancelled when its client goes.
    """

    @functools.wraps(handler)
    def execute(model: Any, requests: list[Any]) -> Coroutine[Any, Any, None]:
        # Not an `async def`, whose body Triton would start only after releasing the requests.
        return answer_all(model, [ResponseStream(request) for request in requests])

    async def answer_all(model: Any, streams: list[ResponseStream]) -> None:
        await asyncio.gather(*(answer(model, s) for s in streams), return_exceptions=True)

    async def answer(model: Any, stream: ResponseStream) -> None:
        with stream:
            task = asyncio.ensure_future(handler(model, stream))
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                if stream.cancelled:
                    task.cancel()
                    break
            stream.end(await task)

    return execute


def error_response(error: BaseException) -> Any:
    code = getattr(pb_utils.TritonError, _CODES.get(type(error), "INTERNAL"))
    text = tag(error) if isinstance(error, GenloopError) else f"{type(error).__name__}: {error}"
    message = text.encode(errors="backslashreplace").decode()
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(message, code))


def _sender_for(request: Any, requested: frozenset[str]) -> Any:
    if not request.request_id().startswith(FORWARDED):
        return request.get_response_sender()
    from genloop.triton.return_socket import sender_for

    return sender_for(request, requested)


def _kept(array: Array) -> Array:
    if not is_on_gpu(array):
        return array
    with working_on(array):
        return array.copy()
