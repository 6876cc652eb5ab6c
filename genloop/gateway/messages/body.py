"""A body of /v1/messages, as a chat request."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from genloop.gateway.answers import Answer
from genloop.gateway.chat import ChatRequest, chat_task
from genloop.gateway.errors import ApiError
from genloop.gateway.history import History
from genloop.gateway.keys import UnknownKeys
from genloop.gateway.messages.answer import StreamedMessage, WholeMessage
from genloop.gateway.shapes import Lacking, read_body
from genloop.gateway.tokenizing import TokenCount
from genloop.protocol.chat import NamedTool, Tool, ToolChoice
from genloop.protocol.errors import InvalidRequestError

_OWN_TOOLS = "this server has no built-in tools, and calls only yours, which have an input_schema"
_LACKING = {
    "container": Lacking(_OWN_TOOLS),
    "mcp_servers": Lacking(_OWN_TOOLS, ([],)),
    "compaction": Lacking("shorten messages yourself"),
    "resumption": Lacking("continue an answer by a prefill", ({"type": "disabled"},)),
    "response_format": Lacking("use output_config.format"),
}
_SUPPORTED = {
    "messages": "the blocks may be text, thinking, tool_use, and tool_result with text",
    "system": "its blocks must be text",
    "tools": _OWN_TOOLS,
    "tool_choice": "it may be auto, any, tool or none",
}


class _Text(Struct, tag="text"):
    text: str


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] | None = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult]


class _Tool(Struct, kw_only=True):
    type: Literal["custom"] | None = None
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class _OutputOptions(Struct, frozen=True):
    effort: str | None = None
    format: dict[str, Any] | None = None


class _Body(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Text] = ""
    stop_sequences: list[str] = []
    tools: tuple[_Tool, ...] = ()
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()
    output_format: dict[str, Any] | None = None
    """The older place of `output_config.format`."""
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    # These change nothing here. The prefix cache needs no marks, and no history is edited.
    cache_control: Any = None
    context_management: Any = None
    inference_geo: Any = None
    speed: Any = None


def read_message(body: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a body of /v1/messages."""
    if body.get("thread") is not None:
        # On this code, the SDK's tool runner goes on by sending the whole conversation each time.
        message = "thread is not supported; this server stores nothing, so send all the messages"
        raise ApiError(400, message, "thread", "thread_unsupported_request")
    given, options = read_body(body, _Body, _LACKING, unknown, _SUPPORTED)
    if given.stop_sequences:
        options["stop"] = given.stop_sequences
    output_format = given.output_config.format or given.output_format
    if output_format:
        options["response_format"] = output_format
    variables = dict(given.chat_template_kwargs)
    if given.thinking:
        variables.setdefault("enable_thinking", given.thinking.type != "disabled")
    messages = _messages(given)
    if messages[-1]["role"] == "assistant":
        variables["continue_final_message"] = True
    request = ChatRequest(
        model=model,
        messages=messages,
        tools=tuple(map(_tool, given.tools)),
        tool_choice=_tool_choice(given.tool_choice),
        parallel_tool_calls=not given.tool_choice.disable_parallel_tool_use,
        reasoning_effort=given.output_config.effort,
        separates_reasoning=True,
        template_variables=variables,
        options=options,
        stream=given.stream,
        with_stop_string=True,
        keys=frozenset(body),
    )
    shows_thinking = not (given.thinking and given.thinking.display == "omitted")
    answer = StreamedMessage if given.stream else WholeMessage
    return answer(chat_task(request), shows_thinking)


def read_count_tokens(body: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a body of /v1/messages/count_tokens."""
    return TokenCount(read_message(body, model, unknown).task)


def _messages(given: _Body) -> list[dict[str, Any]]:
    history = History()
    if given.system:
        history.add_text("system", _joined(given.system))
    for index, message in enumerate(given.messages):
        _add_message(history, message, f"messages[{index}]")
    messages = history.messages()
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages.pop()  # An empty prefill is none.
    if not messages:
        raise InvalidRequestError("messages has no content")
    if "tool_calls" in messages[-1]:
        raise InvalidRequestError("messages ends with a tool_use, which needs its tool_result")
    return messages


def _add_message(history: History, message: _Message, name: str) -> None:
    content = message.content
    for block in [_Text(content)] if isinstance(content, str) else content:
        match message.role, block:
            case role, _Text(text):
                history.add_text(role, text)
            case "assistant", _Thinking(thinking):
                history.add_reasoning(thinking)
            case "assistant", _RedactedThinking():
                pass
            case "assistant", _ToolUse(call_id, tool_name, arguments):
                history.add_call(call_id, tool_name, json.dumps(arguments, ensure_ascii=False))
            case "user", _ToolResult(call_id, result, is_error):
                # A template has no place for the flag, so the model is told in words.
                history.add_result(call_id, ("Error: " if is_error else "") + _joined(result or ""))
            case role, _:
                kind = block.__struct_config__.tag
                raise InvalidRequestError(f"{name} has the role {role}, which cannot hold {kind}")


def _joined(content: str | list[_Text]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _tool(given: _Tool) -> Tool:
    return Tool(
        name=given.name,
        description=given.description,
        parameters=given.input_schema,
        strict=bool(given.strict),
    )


def _tool_choice(given: _ToolChoice) -> ToolChoice:
    if given.type == "any":
        return "required"
    if given.type != "tool":
        return given.type
    if given.name is None:
        raise InvalidRequestError("tool_choice of the type tool needs a name")
    return NamedTool(given.name)
