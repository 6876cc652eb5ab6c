"""One HTTP request's generation, from its start to its last byte or its client's leaving."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from genloop.client import AsyncClient, AsyncStream, Chunk, Completion
from genloop.errors import GenloopError
from genloop.gateway.answers import Answer
from genloop.gateway.errors import as_api_error
from genloop.gateway.requests import Task
from genloop.request import Chat

T = TypeVar("T")

SLOW_READER_SECONDS = 60
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Any, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status in (429, 503) else {}
    return Response(_encode(body), status, headers, "application/json")


class Exchange(Response):
    def __init__(self, client: AsyncClient, task: Task, model: str, body: dict[str, Any]) -> None:
        super().__init__()
        self._client = client
        self._task = task
        self._answer = Answer(task, model)
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(self._respond(scope, receive, send))
        # The body has been read, so what comes next is the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError, TimeoutError):
            await answering

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._task.stream:
                return await self._stream(send)
            response = json_response(self._answer.whole(await self._complete()))
        except GenloopError as error:
            failure = as_api_error(error, self._body)
            response = json_response(failure.body, failure.status)
        async with asyncio.timeout(SLOW_READER_SECONDS):
            await response(scope, receive, send)

    def _ask(self, continuing: Callable[..., T], chatting: Callable[..., T]) -> Iterator[T]:
        for prompt in self._task.prompts:
            if isinstance(prompt, Chat):
                variables = prompt.variables
                yield chatting(
                    prompt.messages, chat_template_kwargs=variables, **self._task.options
                )
            else:
                yield continuing(prompt, **self._task.options)

    async def _complete(self) -> list[Completion]:
        calls = [*map(asyncio.ensure_future, self._ask(self._client.generate, self._client.chat))]
        try:
            return await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

    async def _stream(self, send: Send) -> None:
        async with contextlib.AsyncExitStack() as stack:
            starting = self._ask(self._client.stream, self._client.stream_chat)
            streams = [await stack.enter_async_context(stream) for stream in starting]
            chunks = await stack.enter_async_context(contextlib.aclosing(_merged(streams)))
            # The status waits for a chunk from every prompt, so that a refusal has its own.
            early, unheard = [], set(range(len(streams)))
            while unheard:
                early.append(await anext(chunks))
                unheard.discard(early[-1][0])
            await self._send_events(early, chunks, send)

    async def _send_events(
        self, early: list[tuple[int, Chunk]], rest: AsyncIterator[tuple[int, Chunk]], send: Send
    ) -> None:
        async def emit(data: bytes, more: bool = True) -> None:
            body = b"data: " + data + b"\n\n"
            async with asyncio.timeout(SLOW_READER_SECONDS):
                await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            for prompt, chunk in early:
                await emit(_encode(self._answer.event(prompt, chunk)))
            async for prompt, chunk in rest:
                await emit(_encode(self._answer.event(prompt, chunk)))
            for event in self._answer.last_events():
                await emit(_encode(event))
        except GenloopError as error:
            await emit(_encode(as_api_error(error, self._body).body))
        await emit(b"[DONE]", more=False)


async def _merged(streams: list[AsyncStream]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Each chunk with the number of its stream, as they come."""
    if len(streams) == 1:
        async for chunk in streams[0]:
            yield 0, chunk
        return
    reads = {asyncio.ensure_future(anext(s, None)): i for i, s in enumerate(streams)}
    try:
        while reads:
            for read in (await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED))[0]:
                index = reads.pop(read)
                if news := read.result():
                    reads[asyncio.ensure_future(anext(streams[index], None))] = index
                    yield index, news
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)


def _encode(value: Any) -> bytes:
    # In ASCII, because some clients split an event at Unicode's own line separators.
    return json.dumps(value, separators=(",", ":")).encode()
