"""A chat's chunks as typed events, which every chat route translates to its own JSON.

A choice's events are the parts of its reply and their `Logprobs`, in order, and then one `Finish`.
No delta is empty.
"""

from dataclasses import dataclass
from typing import Literal

from genloop.client import Chunk
from genloop.protocol.chat import ReplyPart
from genloop.protocol.request import Logprob
from genloop.text.replies.tags import TagReader


@dataclass(slots=True)
class Logprobs:
    """The tokens that the model has made since the last such event."""

    tokens: list[Logprob]


@dataclass(slots=True)
class Finish:
    """The end of a choice."""

    reason: Literal["stop", "length", "tool_calls", "cancelled"]
    stop_string: str | None = None
    """The stop string that ended it, if the request has `with_stop_string`."""


ChatEvent = ReplyPart | Logprobs | Finish


class ChoiceEvents:
    """Turns the chunks of one choice into events."""

    def __init__(self) -> None:
        self._tags = TagReader()

    def read(self, chunk: Chunk) -> list[ChatEvent]:
        events: list[ChatEvent] = [*self._tags.read(chunk.text)]
        if chunk.logprobs is not None:
            events.append(Logprobs(chunk.logprobs))
        if chunk.finish_reason:
            reason = self._tags.finish_reason(chunk.finish_reason)
            events.append(Finish(reason.value, self._tags.stop_string))
        return events
