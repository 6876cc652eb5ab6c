"""How one request's replies are read, and what they are held to."""

from dataclasses import dataclass
from typing import Literal

from genloop.protocol.chat import Tool
from genloop.protocol.request import Structure
from genloop.text.replies.call_format import CallFormat
from genloop.text.replies.formats import ReasoningFormat
from genloop.text.replies.markers import Markers

Opening = Literal["turn", "reasoning", "answer"]
"""Where the prompt ends: at the start of the model's turn, in its reasoning, or in its answer."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyPlan:
    markers: Markers
    opening: Opening
    reasoning: ReasoningFormat | None
    separates_reasoning: bool
    """Without it, reasoning is passed on as text."""
    calls: CallFormat | None
    """This is None without tools, and for gpt-oss."""
    tools: dict[str, Tool]
    """Those that may be called. Each that is held to its schema is `strict`."""
    is_forced: bool
    is_parallel: bool
    answer: Structure | None
    """What the request asks of an answer that is not a call."""

    @property
    def has_grammar(self) -> bool:
        return self.answer is not None or any(tool.strict for tool in self.tools.values())
