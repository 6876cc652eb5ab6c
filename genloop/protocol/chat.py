"""The tools that a chat offers, and the parts of the assistant's reply."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from genloop.protocol.errors import InvalidRequestError

MAX_TOOLS = 512
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")

# These are vLLM's names.
ToolCallParser = Literal[
    "auto", "hermes", "qwen3_xml", "qwen3_coder", "llama3_json", "mistral", "gemma4", "openai"
]
ReasoningParser = Literal[
    "auto", "none", "qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss"
]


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


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyOptions:
    """A request for a chat's reply in parts: its reasoning, its text and its calls."""

    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    separates_reasoning: bool = False
    """Whether reasoning is told from the answer when `--reasoning-parser` is unset."""
    names_stop_string: bool = False

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequestError(
                f"tools has {len(self.tools)} items; the limit is {MAX_TOOLS}"
            )
        names: set[str] = set()
        for tool in self.tools:
            _check_tool(tool)
            if tool.name in names:
                raise InvalidRequestError(f"tools has two named {tool.name}")
            names.add(tool.name)
        choice = self.tool_choice
        if isinstance(choice, NamedTool) and choice.name not in names:
            raise InvalidRequestError(
                f"tool_choice names {choice.name!r:.80}, which is not in tools"
            )
        if choice == "required" and not names:
            raise InvalidRequestError("tool_choice requires a call, and there are no tools")


def _check_tool(tool: Tool) -> None:
    if not TOOL_NAME.fullmatch(tool.name):
        raise InvalidRequestError(
            f"tools has the name {tool.name!r:.80}; a name has 1 to 128 letters, digits and _.:/-"
        )
    if (tool.parameters or {}).get("type", "object") != "object":
        raise InvalidRequestError(f"tools has {tool.name}, whose parameters must be an object's")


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
