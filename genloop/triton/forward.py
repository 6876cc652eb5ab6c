"""Forwards a request to another model, and passes that model's responses on to the client."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Coroutine, Generator, Mapping
from typing import Any, Protocol, Self

import triton_python_backend_utils as pb_utils

from genloop.device.base import Array
from genloop.dialects import forwarding
from genloop.dialects.inputs import Cancel
from genloop.protocol.errors import (
    GenloopError,
    ModelError,
    UnavailableError,
    untag,
)
from genloop.text.replies import tags
from genloop.triton.bls import Model, Outputs, stream_on_host, within_timeout
from genloop.triton.cancel_keys import CancelKeys
from genloop.triton.response import Response
from genloop.triton.return_socket import Message, Receiver

_cancel_keys = CancelKeys()
# The event loop holds its tasks only weakly.
_tasks: set["asyncio.Task[None]"] = set()


class Source(Protocol):
    """What a forwarded call needs of the `ResponseStream` that it comes from."""

    inputs: dict[str, Array]

    @property
    def parameters(self) -> dict[str, Any]: ...

    def send(self, outputs: Mapping[str, object], /) -> None: ...


class ForwardedCall:
    """Await it to pass every response on, or iterate over the responses and send them yourself."""

    def __init__(
        self,
        source: Source,
        model: Model,
        replacements: Mapping[str, object],
        requested: Collection[str],
        arrived_at: float,
    ) -> None:
        """`requested` and `arrived_at` are the source's outputs, and its time of arrival."""
        self._source = source
        self._model = model
        self._loop = asyncio.get_running_loop()
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self._queue: asyncio.Queue[Response | Exception] = asyncio.Queue()
        self._answers: defaultdict[tuple[int, ...], str] = defaultdict(str)
        self._endings: list[Response] = []
        """The responses so far that end a sequence. `cut` needs those that were not sent."""
        self._is_batched = forwarding.batch_size(source.inputs) is not None
        self._has_begun = self._has_socket = self._is_exhausted = False
        self._wants_cancel = self._has_sent_cancel = self._is_abandoned = False

        control = forwarding.read_control(source.inputs)
        self._is_control = control is not None
        if isinstance(control, Cancel):
            _cancel_keys.cancel(control.key, arrived_at)
        rows = forwarding.rows(source.inputs, ["cancel_key"])
        self._client_keys = {row["cancel_key"] for row in rows if row}

        replacements = {} if control else _with_own_key(source.inputs, replacements)
        self._key = replacements.get("cancel_key")
        inputs = forwarding.with_replacements(source.inputs, replacements)
        requested = forwarding.outputs_to_forward(requested, replacements)
        if self._key and self._is_batched and "text_output" in requested:
            requested = {*requested, *forwarding.INDICES}  # They tell the sequences apart.

        self._receiver = Receiver(self._deliver)
        try:
            request_id = self._receiver.request_id
            responses = stream_on_host(model, inputs, requested, source.parameters, request_id)
        except BaseException:
            self._receiver.close()
            raise
        self._reader = _start(self._read(responses))
        self._reader.add_done_callback(self._clean_up)
        _cancel_keys.listen(self._client_keys, arrived_at, self.cancel)

    def __await__(self) -> Generator[Any, None, None]:
        return self._pass_on().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        if self._is_control:
            await self._pass_on()  # A probe, a description or a cancel has no text to judge.
        if self._is_exhausted:
            raise StopAsyncIteration
        return await self._next()

    def cancel(self) -> None:
        """Ask the other model to stop, from any thread. Iterating on reaches its last response."""
        if not self._reader.done():
            self._loop.call_soon_threadsafe(self._cancel)

    def abandon(self) -> None:
        """Cancel, when nobody will read on. Any thread may call it."""
        if not self._reader.done():
            self._loop.call_soon_threadsafe(self._abandon)

    async def cut(self, text: str = "") -> None:
        """Stop the generation, and end the client's stream with `text` and the finish reason stop.

        What has not been sent by now never is. The other model's own last responses are emptied
        and sent, since they have the right shape for the dialect and for `n`.
        """
        self._cancel()
        if forwarding.asks_for_tags(self._source.inputs):
            # The client may be in the middle of the reasoning or of a call.
            text = tags.SEPARATOR + tags.TEXT + tags.escape(text)
        while not self._is_exhausted:
            await self._next()
        whole_columns: set[int] = set()
        for response in self._endings:
            if response.was_sent:
                # Only the vllm dialect repeats an ended sequence in later responses.
                whole_columns |= set() if self._is_batched else forwarding.ended_columns(response)
            elif response.is_last or self._is_batched:
                response.update(forwarding.as_cut(response, text, whole_columns))
                self._source.send(response)

    async def _pass_on(self) -> None:
        while not self._is_exhausted:
            self._source.send(await self._next())

    async def _next(self) -> Response:
        item = await self._queue.get()
        if isinstance(item, Exception):
            self._is_exhausted = True
            raise item
        self._is_exhausted = item.is_last
        if item.is_last or forwarding.ended_columns(item):
            self._endings.append(item)
        return item

    async def _read(self, responses: AsyncIterator[Outputs]) -> None:
        """It runs as a task of its own, so that it can still cancel once the handler has gone."""
        try:
            async for outputs, is_last in self._marking_the_last(responses):
                self._queue.put_nowait(self._response(outputs, is_last))
        except Exception as error:
            self._queue.put_nowait(untag(str(error)) or error)
            if isinstance(error, TimeoutError):
                self._has_begun = True
                self._cancel()

    def _clean_up(self, _: object) -> None:
        self._receiver.close()
        _cancel_keys.forget(self._client_keys, self.cancel)
        self._queue.put_nowait(RuntimeError("This stream has ended."))  # Nobody may wait for ever.

    def _deliver(self, message: Message | None) -> None:
        self._loop.call_soon_threadsafe(self._messages.put_nowait, message)

    async def _marking_the_last(
        self, responses: AsyncIterator[Outputs]
    ) -> AsyncIterator[tuple[Outputs, bool]]:
        """BLS does not mark it, so there each response waits until it is known if more follow."""
        held: Outputs = {}
        async for outputs in responses:
            self._has_begun = True
            self._has_socket = self._receiver.is_receipt(outputs)
            if self._is_abandoned:
                self._abandon()
            elif self._wants_cancel:
                self._cancel()
            if held:
                yield held, False
            held = outputs
        if not self._has_socket:
            yield held, True
            return
        name, is_last = self._model.name, False
        while not is_last:
            message = await within_timeout(self._model, self._messages.get())
            if message is None:
                raise UnavailableError(f"the model {name} went away before its last response")
            if message.error is not None:
                raise ModelError(f"the model {name} failed: {message.error}", name)
            is_last = message.is_last
            yield message.outputs(), is_last

    def _response(self, outputs: Outputs, is_last: bool) -> Response:
        texts = forwarding.read_texts(outputs) if "text_output" in outputs else {}
        for sequence, text in texts.items():
            self._answers[sequence] += text
        answers = [self._answers[sequence] for sequence in texts]
        return Response(outputs, is_last, "".join(texts.values()), answers)

    def _abandon(self) -> None:
        """Until the first response, it is not known which way the other model can be stopped."""
        self._is_abandoned = True
        if self._has_begun and self._key and not self._has_socket:
            self._cancel()
        elif self._has_begun:
            self._reader.cancel()  # That hangs up the socket, or cancels a BLS iterator that can.

    def _cancel(self) -> None:
        """The cancel waits for a first response, since it could otherwise overtake its request."""
        self._wants_cancel = True
        if self._key and self._has_begun and not self._has_sent_cancel and not self._reader.done():
            self._has_sent_cancel = True
            _start(self._send_cancel())

    async def _send_cancel(self) -> None:
        inputs = {"cancel": [[self._key]] if self._is_batched else [self._key]}
        try:
            async for _ in stream_on_host(self._model, inputs, ["text_output"]):
                pass
        except GenloopError as error:
            pb_utils.Logger.log_warn(ascii(f"A generation could not be cancelled: {error}"))


def _with_own_key(inputs: Outputs, replacements: Mapping[str, object]) -> Mapping[str, object]:
    """Add a `cancel_key` if the request has a dialect's prompt, unless the caller has set one."""
    if (inputs.keys() | replacements.keys()).isdisjoint(forwarding.PROMPTS):
        return replacements
    return {"cancel_key": secrets.token_urlsafe(24), **replacements}


def _start(coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    task = asyncio.ensure_future(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task
