"""The client for asyncio."""

import asyncio
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self, Unpack

from genloop.client import exchange
from genloop.client.channel import AsyncChannel
from genloop.client.chat import ChatOptions, ChatQuestion
from genloop.client.exchange import Event
from genloop.client.question import (
    Messages,
    Prompt,
    Question,
    SamplingOptions,
    completion,
    prompt_input,
)
from genloop.client.results import Chunk, Completion
from genloop.client.speech import Recording, SpeechOptions, SpeechQuestion
from genloop.dialects.registry import DEFAULT_NAME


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
        self._channel = AsyncChannel(url, model)
        self._with_ids = token_ids

    async def generate(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Completion:
        """Continue a text or a list of token ids. Cancelling the task cancels the generation."""
        async with self._start(self._question(prompt, options, streaming=False)) as stream:
            return completion([chunk async for chunk in stream])

    def stream(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> AsyncStream:
        """Start continuing a text or a list of token ids. A refusal is raised by the iterator."""
        return self._start(self._question(prompt, options, streaming=True))

    async def chat(
        self,
        messages: Messages,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Answer a conversation. Without `max_tokens`, the answer runs to its end."""
        question = ChatQuestion(messages, chat_template_kwargs, options, False, self._with_ids)
        async with self._start(question) as stream:
            return completion([chunk async for chunk in stream])

    def stream_chat(
        self,
        messages: Messages,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream:
        question = ChatQuestion(messages, chat_template_kwargs, options, True, self._with_ids)
        return self._start(question)

    async def transcribe(self, audio: Recording, **options: Unpack[SpeechOptions]) -> Completion:
        """Write down a recording: a file's path, a file's bytes, or samples at 16 kHz."""
        async with self._start_speech(audio, options, streaming=False) as stream:
            return completion([chunk async for chunk in stream])

    def stream_transcribe(self, audio: Recording, **options: Unpack[SpeechOptions]) -> AsyncStream:
        """Start writing down a recording. A thread decodes it, so the iterator raises any error."""
        return self._start_speech(audio, options, streaming=True)

    async def close(self) -> None:
        """Cancel what is still running, wait for the server to end it, and disconnect."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _question(self, prompt: Prompt, options: Mapping[str, object], streaming: bool) -> Question:
        return Question(prompt_input(prompt), options, streaming, self._with_ids)

    def _start_speech(
        self, audio: Recording, options: Mapping[str, object], streaming: bool
    ) -> AsyncStream:
        question = SpeechQuestion(options, streaming, self._with_ids)
        return self._start(question, functools.partial(question.load, audio))

    def _start(self, question: Question, prepare: Callable[[], None] | None = None) -> AsyncStream:
        events: asyncio.Queue[Event] = asyncio.Queue()
        return AsyncStream(events, self._channel.start(question, events.put_nowait, prepare))
