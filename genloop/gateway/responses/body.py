"""A body of /v1/responses, as a chat request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from genloop.dialects.tools import allowed_tools
from genloop.gateway.answers import Answer
from genloop.gateway.chat import ChatRequest, chat_task
from genloop.gateway.history import History
from genloop.gateway.keys import UnknownKeys
from genloop.gateway.responses.answer import ResponseTokenCount, StreamedResponse, WholeResponse
from genloop.gateway.shapes import Lacking, read_body
from genloop.protocol.chat import NamedTool, Tool, ToolChoice
from genloop.protocol.errors import InvalidRequestError

STATELESS = "this server stores no responses, so send the whole conversation in input"
_LOGPROBS = "/v1/chat/completions has logprobs"
_LACKING = {
    "store": Lacking(f"{STATELESS}, with store set to false", (False,)),
    "previous_response_id": Lacking(STATELESS),
    "conversation": Lacking(STATELESS),
    "prompt": Lacking("this server stores no prompts, so use instructions and input"),
    "background": Lacking("use stream for a long answer", (False,)),
    "truncation": Lacking("shorten input yourself", ("disabled",)),
    "context_management": Lacking("shorten input yourself", ([],)),
    "top_logprobs": Lacking(_LOGPROBS, (0,)),
    "messages": Lacking("use input"),
    "response_format": Lacking("use text.format"),
}
_SUPPORTED = {
    "input": "it takes text messages, reasoning, and function calls and their outputs, in full",
    "tools": "this server has no built-in tools, and calls only those of the type function",
    "tool_choice": "it takes auto, none, required, a function, or allowed_tools",
}


class _Text(Struct, frozen=True):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""


class _Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text]


class _Reasoning(Struct, tag="reasoning"):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _CallOutput(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[_Text]


class _Function(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _AllowedTools(Struct, tag="allowed_tools"):
    tools: list[_Function]
    mode: Literal["auto", "required"] = "auto"


class _TextOptions(Struct, frozen=True):
    format: dict[str, Any] | None = None


class _ReasoningOptions(Struct, frozen=True):
    effort: str | None = None


class _Body(Struct):
    input: str | list[_Message | _Reasoning | _Call | _CallOutput]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: tuple[_Function, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | _Function | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    stream: bool = False
    include: tuple[str, ...] = ()
    metadata: dict[str, str] = {}
    chat_template_kwargs: dict[str, Any] = {}
    # These change nothing here. The limit on calls is for built-in tools.
    stream_options: Any = None
    max_tool_calls: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None


def read_response(body: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a body of /v1/responses."""
    given, options = read_body(_with_types(body), _Body, _LACKING, unknown, _SUPPORTED)
    if "message.output_text.logprobs" in given.include:
        raise InvalidRequestError(f"include cannot ask for logprobs; {_LOGPROBS}")
    if given.max_output_tokens:
        options["max_tokens"] = given.max_output_tokens
    if given.text.format:
        options["response_format"] = given.text.format
    tools, tool_choice = _tools(given)
    request = ChatRequest(
        model=model,
        messages=_messages(given),
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=given.parallel_tool_calls,
        reasoning_effort=given.reasoning.effort,
        separates_reasoning=True,
        template_variables=given.chat_template_kwargs,
        options=options,
        # The tokens of the reasoning are counted by the chunks that they come in.
        stream=True,
        keys=frozenset(body),
    )
    answer = StreamedResponse if given.stream else WholeResponse
    return answer(chat_task(request), body)


def read_input_tokens(body: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a body of /v1/responses/input_tokens."""
    return ResponseTokenCount(read_response(body, model, unknown).task)


def _with_types(body: dict[str, Any]) -> dict[str, Any]:
    """A message may leave out its type."""
    if not isinstance(body.get("input"), list):
        return body
    items = [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item
        for item in body["input"]
    ]
    return body | {"input": items}


def _messages(given: _Body) -> list[dict[str, Any]]:
    history = History()
    if given.instructions:
        history.add_text("system", given.instructions)
    for item in [_Message("user", given.input)] if isinstance(given.input, str) else given.input:
        match item:
            case _Message(role, content):
                history.add_text("system" if role == "developer" else role, _joined(content))
            case _Reasoning(content, summary):
                history.add_reasoning(_joined(content or summary or []))
            case _Call(call_id, name, arguments):
                history.add_call(call_id, name, arguments)
            case _CallOutput(call_id, output):
                history.add_result(call_id, _joined(output))
    messages = history.messages()
    if not messages:
        raise InvalidRequestError("input must hold a message or more")
    return messages


def _joined(content: str | list[_Text]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal for part in content)


def _tools(given: _Body) -> tuple[tuple[Tool, ...], ToolChoice]:
    tools = tuple(
        Tool(name=f.name, description=f.description, parameters=f.parameters, strict=bool(f.strict))
        for f in given.tools
    )
    match given.tool_choice:
        case _Function(name):
            return tools, NamedTool(name)
        case _AllowedTools(allowed, mode):
            return allowed_tools(tools, {function.name for function in allowed}), mode
        case _:
            return tools, given.tool_choice
