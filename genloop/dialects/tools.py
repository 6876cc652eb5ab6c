"""Tools in the form that OpenAI's clients send, and how a client asks for a reply in parts.

That request is one key of `chat_template_kwargs`. So it passes any guard that passes the messages,
and an older model takes it for a variable that its template does not use.
"""

import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from genloop.dialects import options
from genloop.protocol.chat import MAX_TOOLS, NamedTool, ReplyOptions, Tool, ToolChoice
from genloop.protocol.errors import InvalidRequestError

REPLY_KEY = "genloop_reply"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def parse_tools(given: object, choice: object) -> tuple[tuple[Tool, ...], ToolChoice]:
    """Parse `tools` and `tool_choice`. Either may be None."""
    if not isinstance(given, list | tuple | None):
        raise InvalidRequestError(f"tools must be a list, not {reprlib.repr(given)}")
    if len(given or ()) > MAX_TOOLS:
        raise InvalidRequestError(f"tools has {len(given or ())} items; the limit is {MAX_TOOLS}")
    tools = tuple(_tool(f"tools[{index}]", tool) for index, tool in enumerate(given or ()))
    match choice:
        case None | "auto":
            return tools, "auto"
        case "none":
            return tools, "none"
        case "required":
            return tools, "required"
        case {"type": "function", "function": {"name": str(name)}}:
            return tools, NamedTool(name)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)},
        }:
            place = "tool_choice.allowed_tools.tools"
            names = {_tool(f"{place}[{index}]", tool).name for index, tool in enumerate(allowed)}
            return allowed_tools(tools, names), mode
    raise InvalidRequestError(
        'tool_choice must be auto, none, required or {"type": "function", "function": {"name": '
        f'"..."}}}}, not {reprlib.repr(choice)}'
    )


def with_reply(
    variables: Mapping[str, Any], reply: ReplyOptions, reasoning_effort: object = None
) -> dict[str, Any]:
    """The `chat_template_kwargs` of a chat whose text is to come back tagged."""
    if reply.tools and "tools" in variables:
        raise InvalidRequestError("tools is also in chat_template_kwargs; give it once")
    effort = {}
    if reasoning_effort is not None:
        if reasoning_effort not in _EFFORTS:
            raise InvalidRequestError(
                f"reasoning_effort must be one of {', '.join(_EFFORTS)}, "
                f"not {reprlib.repr(reasoning_effort)}"
            )
        # As in vLLM, it also sets the switch that Qwen's and Gemma's templates have instead.
        thinks = reasoning_effort != "none"
        effort = {"reasoning_effort": reasoning_effort, "enable_thinking": thinks}
    try:
        return {**effort, **variables, REPLY_KEY: msgspec.to_builtins(reply)}
    except (TypeError, RecursionError) as error:
        raise InvalidRequestError(f"tools cannot be written as JSON: {error}") from None


def take_reply(variables: dict[str, Any]) -> ReplyOptions | None:
    """Remove what `with_reply` has added."""
    try:
        reply: ReplyOptions | None = msgspec.convert(
            variables.pop(REPLY_KEY, None), ReplyOptions | None
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(f"chat_template_kwargs.{REPLY_KEY} is wrong: {error}") from None
    return reply


def _tool(name: str, tool: object) -> Tool:
    match tool:
        case {"type": kind} if kind != "function":
            raise InvalidRequestError(
                f"{name} is of the type {reprlib.repr(kind)}; only function is supported"
            )
        case {"function": {"name": str(tool_name)} as function}:
            description = function.get("description")
            parameters = function.get("parameters")
            if not isinstance(description, str | None):
                raise InvalidRequestError(f"{name}.function.description must be a string")
            if not isinstance(parameters, dict | None):
                raise InvalidRequestError(f"{name}.function.parameters must be a JSON Schema")
            strict = options.convert(f"{name}.function.strict", function.get("strict") or 0, bool)
            return Tool(
                name=tool_name, description=description, parameters=parameters, strict=strict
            )
    raise InvalidRequestError(
        f'{name} must be {{"type": "function", "function": {{"name": "...", "parameters": ...}}}}'
    )


def allowed_tools(tools: tuple[Tool, ...], names: set[str]) -> tuple[Tool, ...]:
    """The tools that a `tool_choice` of the type `allowed_tools` leaves."""
    unknown = names - {tool.name for tool in tools}
    if unknown:
        raise InvalidRequestError(f"tool_choice names {min(unknown)!r:.80}, which is not in tools")
    return tuple(tool for tool in tools if tool.name in names)
