"""The tools that a chat offers, and the parts of the assistant's reply."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON Schema of its arguments."""
    strict: bool = False
    """Whether the grammar holds every call of it to `parameters`."""


@dataclass(frozen=True, slots=True)
class NamedTool:
    """The choice that the model must call this one tool."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(slots=True)
class TextDelta:
    """More of the answer."""

    text: str


@dataclass(slots=True)
class ReasoningDelta:
    """More of the reasoning."""

    text: str


@dataclass(slots=True)
class ToolCallStart:
    """The start of a call. It ends the call before it."""

    index: int
    """Its place among the reply's calls."""
    id: str
    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """More of the latest call's arguments. Together they are the JSON of an object."""

    index: int
    text: str


ReplyPart = TextDelta | ReasoningDelta | ToolCallStart | ArgumentsDelta
