"""A chat's arguments as a request, and its tagged text as the fields of chunks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from genloop.client.question import Messages, Question, SamplingOptions, chat_input
from genloop.client.results import Chunk, ToolCall
from genloop.dialects.options import convert
from genloop.dialects.tools import parse_tools, with_reply
from genloop.protocol.chat import (
    ArgumentsDelta,
    ReasoningDelta,
    ReplyOptions,
    TextDelta,
    ToolCallStart,
)
from genloop.text.replies.tags import SEPARATOR, TagReader


class ChatOptions(SamplingOptions, total=False):
    """The keyword arguments of `chat` and `stream_chat`. docs/tools.md describes these four."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: str | None


class ChatQuestion(Question):
    def __init__(
        self,
        messages: Messages,
        variables: Mapping[str, Any] | None,
        options: Mapping[str, object],
        streaming: bool,
        with_ids: bool,
    ) -> None:
        rest = dict(options)
        tools, choice = parse_tools(rest.pop("tools", None), rest.pop("tool_choice", None))
        is_parallel = convert("parallel_tool_calls", rest.pop("parallel_tool_calls", True), bool)
        reply = ReplyOptions(tools=tools, tool_choice=choice, parallel_tool_calls=is_parallel)
        variables = with_reply(variables or {}, reply, rest.pop("reasoning_effort", None))
        super().__init__(chat_input(messages, variables), rest, streaming, with_ids)
        self._readers: dict[int, TagReader] = defaultdict(TagReader)
        self._latest_calls: dict[int, ToolCall] = {}

    def chunks(self, response: Any) -> list[Chunk]:
        return [self._in_parts(chunk) for chunk in super().chunks(response)]

    def _in_parts(self, chunk: Chunk) -> Chunk:
        if SEPARATOR not in chunk.text and chunk.index not in self._readers:
            return chunk
        reader = self._readers[chunk.index]
        text = reasoning = ""
        calls: dict[int, ToolCall] = {}
        for part in reader.read(chunk.text):
            match part:
                case TextDelta():
                    text += part.text
                case ReasoningDelta():
                    reasoning += part.text
                case ToolCallStart():
                    call = ToolCall(index=part.index, id=part.id, name=part.name, arguments="")
                    calls[part.index] = self._latest_calls[chunk.index] = call
                case ArgumentsDelta():
                    call = calls.get(part.index, self._latest_calls[chunk.index])
                    calls[part.index] = replace(call, arguments=call.arguments + part.text)
        return replace(
            chunk,
            text=text,
            reasoning_content=reasoning,
            tool_calls=tuple(calls.values()),
            finish_reason=chunk.finish_reason and reader.finish_reason(chunk.finish_reason),
        )
