"""What every route's answer is made from. A route has a streamed form and a whole one.

Each chunk is encoded as it arrives. So a long answer is never encoded in one go, which would make
every other client wait, and it is kept as bytes that the garbage collector need not visit.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from genloop.client import Chunk
from genloop.gateway.errors import ApiError
from genloop.gateway.events import ChatEvent, ChoiceEvents
from genloop.gateway.requests import Task

Json = dict[str, Any]

# It writes ASCII, because some clients split an event at Unicode's own line separators.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def event(data: str) -> bytes:
    """A server-sent event."""
    return f"data: {data}\n\n".encode()


def named_event(name: str, data: str) -> bytes:
    return f"event: {name}\ndata: {data}\n\n".encode()


@dataclass(slots=True)
class Usage:
    """The tokens of a request so far, over all its prompts and choices."""

    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompts' tokens that the prefix cache had."""


class Answer(ABC):
    """What the two forms of an answer share. Choices are numbered through each prompt's `n`."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.usage = Usage()
        self._counted_prompts: set[int] = set()

    @abstractmethod
    def add(self, prompt: int, chunk: Chunk) -> None:
        """Take a chunk from the model."""

    def _count(self, prompt: int, chunk: Chunk) -> int:
        """Add the chunk to the usage, and return the index of its choice."""
        if prompt not in self._counted_prompts:
            self._counted_prompts.add(prompt)
            self.usage.prompt_tokens += chunk.num_input_tokens
        self.usage.output_tokens += chunk.num_output_tokens
        # A prompt counts once, and its other choices reuse what the first has computed.
        if chunk.num_cached_tokens and not chunk.index:
            self.usage.cached_tokens += chunk.num_cached_tokens
        return prompt * self.task.n + chunk.index


class StreamedAnswer(Answer):
    """An answer as server-sent events. A choice's chunks that wait together become one chunk."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._waiting: dict[tuple[int, int], list[Chunk]] = {}

    def add(self, prompt: int, chunk: Chunk) -> None:
        self._waiting.setdefault((prompt, chunk.index), []).append(chunk)

    def take_events(self) -> bytes:
        """The events for the chunks that have been added since the last call."""
        events = []
        for (prompt, _), chunks in self._waiting.items():
            chunk = chunks[0] if len(chunks) == 1 else _merged(chunks)
            events.append(self.encode_chunk(self._count(prompt, chunk), chunk))
        self._waiting.clear()
        return b"".join(events)

    @abstractmethod
    def encode_chunk(self, index: int, chunk: Chunk) -> bytes:
        """The events for a chunk of the choice `index`."""

    @abstractmethod
    def ending(self) -> bytes:
        """What follows the last choice's end."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """What ends a stream that fails after it has begun."""


class WholeAnswer(Answer):
    """An answer as one body."""

    content_type = b"application/json"

    def add(self, prompt: int, chunk: Chunk) -> None:
        self.keep_chunk(self._count(prompt, chunk), chunk)

    @abstractmethod
    def keep_chunk(self, index: int, chunk: Chunk) -> None:
        """Take a chunk of the choice `index`."""

    @abstractmethod
    def pieces(self) -> Iterable[bytes | bytearray]:
        """The finished answer, in pieces to be sent one after another."""


class StreamedChat(StreamedAnswer):
    """A chat route's stream, as a translation of events."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._readers = [ChoiceEvents() for _ in range(task.n)]

    def encode_chunk(self, index: int, chunk: Chunk) -> bytes:
        return self.encode(index, self._readers[index].read(chunk))

    @abstractmethod
    def encode(self, index: int, events: list[ChatEvent]) -> bytes:
        """Translate one chunk's events, of which there may be none. `usage` counts that chunk."""


class WholeChat(WholeAnswer):
    """A chat route's whole answer, as a translation of events."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._readers = [ChoiceEvents() for _ in range(task.n)]

    def keep_chunk(self, index: int, chunk: Chunk) -> None:
        self.keep(index, self._readers[index].read(chunk))

    @abstractmethod
    def keep(self, index: int, events: list[ChatEvent]) -> None:
        """Take one chunk's events, of which there may be none."""


def _merged(chunks: list[Chunk]) -> Chunk:
    """Consecutive chunks of one sequence as one. The gateway's chunks have no token ids."""
    last = chunks[-1]
    logprobs = [token for chunk in chunks for token in chunk.logprobs or ()]
    scores = [token for chunk in chunks for token in chunk.prompt_logprobs or ()]
    return replace(
        last,
        text="".join([chunk.text for chunk in chunks]),
        num_output_tokens=sum([chunk.num_output_tokens for chunk in chunks]),
        logprobs=None if last.logprobs is None else logprobs,
        prompt_logprobs=None if last.prompt_logprobs is None else scores,
    )
