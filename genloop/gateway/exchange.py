"""One HTTP request's generation, from its start to its last byte or its client's leaving."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from genloop.client import Chunk
from genloop.client.channel import AsyncChannel
from genloop.client.exchange import Event
from genloop.gateway import access
from genloop.gateway.answers import Answer, StreamedAnswer, WholeAnswer, to_json
from genloop.gateway.connections import Connection
from genloop.gateway.errors import as_api_error
from genloop.gateway.pacing import Pacer
from genloop.gateway.scores import ScoreBudget
from genloop.protocol.errors import GenloopError

# After a write of this size, other requests get a turn.
_WRITE_BYTES = 256 << 10
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def json_response(body: Any, status: int = 200) -> Response:
    return Response(to_json(body), status, _ERROR_HEADERS.get(status), "application/json")


class Exchange(Response):
    """Sends a request's prompts to the model, and the answer to the client.

    In mid-stream, the task that reads a chunk from the model writes it to the socket itself. The
    request's own task writes the rest, which gathers in `_output`: the start and the end of a
    stream, the events that found the socket full, and an answer that is not streamed.
    """

    def __init__(
        self,
        channel: AsyncChannel,
        answer: Answer,
        connection: Connection,
        pacer: Pacer,
        scores: ScoreBudget,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self._channel = channel
        self._task = answer.task
        self._connection = connection
        self._pacer = pacer
        self._scores = scores
        self._on_end = on_end
        self._has_ended = False
        self._answer = answer
        self._output: deque[bytes | bytearray] = deque()
        # The prompts that have no chunk yet.
        self._unstarted = set(range(len(answer.task.questions)))
        self._unfinished = len(answer.task.questions)
        self._error: GenloopError | None = None
        self._changed = asyncio.Event()
        self._is_held = False
        # Whether a chunked response has begun, and the request's own task has nothing to write.
        self._is_caught_up = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(self._respond(scope, send))
        # The body has been read, so what comes next is the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
            self._has_ended = True
            self._scores.release(self)
            self._on_end()
            self._note_outcome(scope)
        with contextlib.suppress(asyncio.CancelledError):
            await answering

    def _note_outcome(self, scope: Scope) -> None:
        access.note(scope, model=self._task.model)
        usage = self._answer.usage
        if usage.output_tokens:  # A stream that does not ask for its usage is not counted.
            access.note(scope, prompt_tokens=usage.prompt_tokens, output_tokens=usage.output_tokens)
        if self._error:
            access.note(scope, error=as_api_error(self._error).code)

    async def _respond(self, scope: Scope, send: Send) -> None:
        """An error that comes before the response has begun is raised, for the route to word."""
        try:
            with self._connection.generating(), contextlib.ExitStack() as cancellations:
                for prompt, question in enumerate(self._task.questions):
                    deliver = functools.partial(self._on_event, prompt)
                    cancellations.callback(self._channel.start(question, deliver))
                    await asyncio.sleep(0)
                if isinstance(self._answer, StreamedAnswer):
                    await self._send_events(self._answer, scope, send)
                elif isinstance(self._answer, WholeAnswer):
                    await self._send_whole(self._answer, send)
        except GenloopError as error:
            raise as_api_error(error, self._task.keys) from None

    def _on_event(self, prompt: int, news: Event) -> None:
        if self._error or self._has_ended:
            return
        if isinstance(news, Chunk) and news.prompt_logprobs:
            try:
                self._scores.hold(self, news.prompt_logprobs)
            except GenloopError as error:
                news = error
        if isinstance(news, Chunk):
            self._unstarted.discard(prompt)
            self._answer.add(prompt, news)
            if not self._is_held:
                self._write_events()
            return
        if news is None:
            self._unfinished -= 1
        else:
            self._error = news
        self._changed.set()

    def _write_events(self) -> None:
        """Pass on the chunks that have arrived, and hold the stream if there were any."""
        data = self._answer.take_events() if isinstance(self._answer, StreamedAnswer) else b""
        self._is_held = bool(data)
        if not data:
            return
        self._pacer.hold(self._write_events)
        if not (self._is_caught_up and self._connection.write_chunk(data)):
            self._is_caught_up = False
            self._output.append(data)
            self._changed.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Raises the model's error, if that comes first."""
        while not condition():
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()

    async def _send_whole(self, answer: WholeAnswer, send: Send) -> None:
        await self._wait_until(lambda: not self._unfinished)
        self._output.extend(answer.pieces())
        length = sum(map(len, self._output))
        headers = [(b"content-type", answer.content_type), (b"content-length", b"%d" % length)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._flush(send, is_last=True)

    async def _send_events(self, answer: StreamedAnswer, scope: Scope, send: Send) -> None:
        # The status waits for a chunk from every prompt, so that a refusal can have its own.
        await self._wait_until(lambda: not self._unstarted)
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        while self._unfinished and not self._error:
            self._changed.clear()
            await self._flush(send, is_last=False)
            # A response to HTTP/1.0 is not chunked.
            self._is_caught_up = scope["http_version"] == "1.1"
            try:
                await self._changed.wait()
            finally:
                self._is_caught_up = False
        self._output.append(answer.take_events())
        if self._error:
            self._output.append(answer.failure(as_api_error(self._error, self._task.keys)))
        else:
            self._output.append(answer.ending())
        await self._flush(send, is_last=True)

    async def _flush(self, send: Send, is_last: bool) -> None:
        output = self._output
        while output:
            body = bytearray()
            while output and len(body) < _WRITE_BYTES:
                body += output.popleft()
            more = bool(output) or not is_last
            await send({"type": "http.response.body", "body": bytes(body), "more_body": more})
            if output:
                await asyncio.sleep(0)
