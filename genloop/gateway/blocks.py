"""A reply as a list of blocks, which is how /v1/responses and /v1/messages give it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from genloop.gateway.events import ChatEvent, Finish
from genloop.protocol.chat import ArgumentsDelta, ReasoningDelta, TextDelta, ToolCallStart

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    index: int
    kind: Kind
    call_id: str = ""
    tool_name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False
    """Whether the model has ended it. One that is open, or was cut short, is not whole."""

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    """Each block starts, grows by deltas and stops before the next one starts."""

    what: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class Blocks:
    """Sorts one choice's events into blocks."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.finish = Finish("cancelled")
        self._open: Block | None = None

    def read(self, events: list[ChatEvent]) -> list[Change]:
        return [change for event in events for change in self._changes(event)]

    def _changes(self, event: ChatEvent) -> Iterator[Change]:
        match event:
            case ReasoningDelta(text):
                yield from self._grow("reasoning", text)
            case TextDelta(text):
                yield from self._grow("text", text)
            case ToolCallStart(_, call_id, name):
                yield from self._start(Block(len(self.all), "call", call_id, name))
            case ArgumentsDelta(_, text):
                yield from self._grow("call", text)
            case Finish(reason):
                self.finish = event
                yield from self._stop(is_whole=reason in ("stop", "tool_calls"))

    def _grow(self, kind: Kind, text: str) -> Iterator[Change]:
        if not (self._open and self._open.kind == kind):
            yield from self._start(Block(len(self.all), kind))
        self.all[-1].pieces.append(text)
        yield Change("delta", self.all[-1], text)

    def _start(self, block: Block) -> Iterator[Change]:
        yield from self._stop(is_whole=True)
        self.all.append(block)
        self._open = block
        yield Change("start", block)

    def _stop(self, is_whole: bool) -> Iterator[Change]:
        if self._open:
            self._open.is_whole = is_whole
            yield Change("stop", self._open)
        self._open = None
