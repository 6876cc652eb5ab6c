"""A chat's chunks as typed events, which every chat route translates to its own JSON.

A choice's events are the parts of its reply and their `Logprobs`, in order, and then one `Finish`.
No delta is empty.
"""

from dataclasses import dataclass
from typing import Literal

from genloop.client import Chunk
from genloop.gateway.requests import Task
from genloop.protocol.chat import ReplyPart, TextDelta
from genloop.protocol.request import Logprob
from genloop.text.stops import StopMatcher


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

    def __init__(self, task: Task) -> None:
        self._stops = task.stop
        # The model does not say which stop string it found, so it is asked to leave it in the text.
        self._matcher = StopMatcher(task.stop, include_stop=True) if task.finds_stop else None
        self._stop_string: str | None = None

    def read(self, chunk: Chunk) -> list[ChatEvent]:
        text = self._before_stop(self._matcher, chunk) if self._matcher else chunk.text
        events: list[ChatEvent] = [TextDelta(text)] if text else []
        if chunk.logprobs is not None:
            events.append(Logprobs(chunk.logprobs))
        if chunk.finish_reason:
            events.append(Finish(chunk.finish_reason.value, self._stop_string))
        return events

    def _before_stop(self, matcher: StopMatcher, chunk: Chunk) -> str:
        if matcher.stopped:
            return ""
        text = matcher.push(chunk.text)
        if matcher.stopped:
            self._stop_string = max(filter(text.endswith, self._stops), key=len)
            return text.removesuffix(self._stop_string)
        return text + matcher.held if chunk.finish_reason else text
