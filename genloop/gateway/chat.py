"""The one chat request that every chat route translates its body to."""

from dataclasses import dataclass, field, replace
from typing import Any

from genloop.client.question import chat_input
from genloop.dialects.messages import parse_messages
from genloop.gateway.requests import Task, build_task
from genloop.protocol.chat import Tool, ToolChoice
from genloop.protocol.errors import InvalidRequestError


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """A chat and how to answer it. `chat_task` checks its messages and options."""

    model: str
    messages: Any
    """In the form of OpenAI's chat completions, with `tool_calls` and `tool` messages."""
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    separates_reasoning: bool = False
    """Whether reasoning is told from the answer when `--reasoning-parser` is unset."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """Sampling options under vLLM's names, and OpenAI's `response_format`."""
    stream: bool = False
    with_usage: bool = True
    """Without it a stream's tokens are not counted, which saves the model time in each chunk."""
    with_stop_string: bool = False
    """Whether `Finish` names the stop string."""
    keys: frozenset[str] = frozenset()
    """The keys of the body, so that an error can name the one at fault."""


def chat_task(request: ChatRequest) -> Task:
    """Check the request, and make it ready to be sent to the model."""
    if request.tools:
        raise InvalidRequestError("tools is not supported")
    variables = dict(request.template_variables)
    if request.reasoning_effort is not None:
        variables.setdefault("reasoning_effort", request.reasoning_effort)
    given = dict(request.options)
    finds_stop = request.with_stop_string and bool(given.get("stop"))
    if finds_stop:
        given["include_stop_str_in_output"] = True
    task = build_task(
        request.model,
        [chat_input(parse_messages(request.messages), variables)],
        given,
        is_chat=True,
        stream=request.stream,
        with_usage=request.with_usage,
        keys=request.keys,
    )
    return replace(task, finds_stop=finds_stop)
