"""The client for asyncio."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Self, Unpack

import grpc
from tritonclient.grpc import service_pb2_grpc

from genloop.client import exchange
from genloop.client.exchange import CLOSE_SECONDS, Event, Exchange, Model
from genloop.client.question import (
    Inputs,
    Messages,
    Prompt,
    Question,
    SamplingOptions,
    chat_input,
    completion,
    prompt_input,
)
from genloop.client.results import Chunk, Completion
from genloop.errors import UnavailableError
from genloop.wire.dialects import DEFAULT_NAME


class AsyncStream:
    """An async iterator of chunks. Leaving its `async with` block, or dropping it, cancels the
    generation."""

    def __init__(self, events: "asyncio.Queue[Event]", cancel: Callable[[], None]) -> None:
        self._events = events
        self._cancel = weakref.finalize(self, cancel)
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        event = None if self._ended else await self._events.get()
        if not isinstance(event, Chunk):
            self._ended = True
            raise event or StopAsyncIteration
        return event

    def cancel(self) -> None:
        """Ask the server to stop. Iterating on reaches the last chunk."""
        self._cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


class AsyncClient:
    """A connection to a generation model, for the tasks of one event loop."""

    def __init__(
        self, url: str = exchange.DEFAULT_URL, *, model: str = DEFAULT_NAME, token_ids: bool = True
    ) -> None:
        """Without `token_ids`, results have none, which spares a server on a GPU a device copy."""
        self._model = Model(url, model)
        self._with_ids = token_ids
        self._readers: dict[asyncio.Task[None], Exchange] = {}
        self._channel: Any = None
        self._closed = False

    async def generate(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Completion:
        """Continue a text or a list of token ids. Cancelling the task cancels the generation."""
        async with self._start(prompt_input(prompt), options, streaming=False) as stream:
            return completion([chunk async for chunk in stream])

    def stream(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> AsyncStream:
        """Start continuing a text or a list of token ids. A refusal is raised by the iterator."""
        return self._start(prompt_input(prompt), options, streaming=True)

    async def chat(
        self,
        messages: Messages,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Completion:
        """Answer a conversation. Without `max_tokens`, the answer runs to its end."""
        prompt = chat_input(messages, chat_template_kwargs)
        async with self._start(prompt, options, streaming=False) as stream:
            return completion([chunk async for chunk in stream])

    def stream_chat(
        self,
        messages: Messages,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> AsyncStream:
        return self._start(chat_input(messages, chat_template_kwargs), options, streaming=True)

    async def close(self) -> None:
        """Cancel what is still running, wait for the server to end it, and disconnect."""
        self._closed = True
        for call in self._readers.values():
            call.cancel()
        if self._readers:
            await asyncio.wait(self._readers, timeout=CLOSE_SECONDS)
        if self._channel:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _start(self, prompt: Inputs, options: Mapping[str, object], streaming: bool) -> AsyncStream:
        if self._closed:
            raise UnavailableError("the client is closed")
        loop = asyncio.get_running_loop()
        if not self._channel:
            # Not before, because a channel belongs to the loop that is running when it is made.
            self._channel = grpc.aio.insecure_channel(self._model.url, exchange.CHANNEL_OPTIONS)
            self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        requests: asyncio.Queue[Any] = asyncio.Queue()
        events: asyncio.Queue[Event] = asyncio.Queue()
        question = Question(prompt, options, streaming, self._with_ids)
        call = Exchange(self._model, question, requests.put_nowait, events.put_nowait)
        # A task of its own reads to the end: cancelling a task that is in a read cancels the RPC.
        reader = loop.create_task(self._read(call, requests))
        self._readers[reader] = call
        reader.add_done_callback(self._readers.pop)

        def cancel() -> None:
            # The garbage collector may call this from any thread, and after the loop has closed.
            if not reader.done() and not loop.is_closed():
                loop.call_soon_threadsafe(call.cancel)

        return AsyncStream(events, cancel)

    async def _read(self, call: Exchange, requests: "asyncio.Queue[Any]") -> None:
        async def outgoing() -> AsyncIterator[Any]:
            while request := await requests.get():
                yield request

        model, ask = self._model, self._stub.ModelConfig
        with call.reading():
            signatures = model.signatures or model.learn(
                await ask(model.config_request, timeout=CLOSE_SECONDS)
            )
            call.begin(*signatures)
            async for response in self._stub.ModelStreamInfer(outgoing()):
                call.on_response(response)
