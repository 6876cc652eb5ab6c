"""The one chat request that every chat route translates its body to."""

from dataclasses import dataclass, field
from typing import Any

from genloop.client.question import chat_input
from genloop.dialects.messages import parse_messages
from genloop.dialects.tools import with_reply
from genloop.gateway.requests import Task, build_task
from genloop.protocol.chat import ReplyOptions, Tool, ToolChoice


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
    reply = ReplyOptions(
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        separates_reasoning=request.separates_reasoning,
        names_stop_string=request.with_stop_string,
    )
    variables = with_reply(request.template_variables, reply, request.reasoning_effort)
    return build_task(
        request.model,
        [chat_input(parse_messages(request.messages), variables)],
        dict(request.options),
        stream=request.stream,
        with_usage=request.with_usage,
        keys=request.keys,
    )
