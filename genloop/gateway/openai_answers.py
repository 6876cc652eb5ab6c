"""The answers of OpenAI's two completion routes."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple

from genloop.client import Chunk
from genloop.gateway.answers import (
    Json,
    StreamedAnswer,
    StreamedChat,
    Usage,
    WholeAnswer,
    WholeChat,
    event,
    to_json,
)
from genloop.gateway.blocks import Block, Blocks
from genloop.gateway.errors import ApiError
from genloop.gateway.events import ChatEvent, Finish, Logprobs
from genloop.gateway.offsets import REPLACEMENT
from genloop.gateway.requests import Task
from genloop.gateway.scores import as_prompt_logprobs
from genloop.gateway.text_logprobs import TextLogprobs
from genloop.protocol.chat import (
    ArgumentsDelta,
    ReasoningDelta,
    ReplyPart,
    TextDelta,
    ToolCallStart,
)
from genloop.protocol.request import Logprob

_DONE = event("[DONE]")

LogprobLists = dict[str, list[Any]]


class UsageOptions(NamedTuple):
    """Where a stream reports its usage."""

    at_end: bool
    throughout: bool


class _Stream(StreamedAnswer):
    """What the two routes' streams share."""

    def __init__(self, task: Task, head: str, usage: UsageOptions) -> None:
        super().__init__(task)
        self._head = head
        self._usage_options = usage
        self._started: set[int] = set()

    def ending(self) -> bytes:
        if not self._usage_options.at_end:
            return _DONE
        return event(f'{self._head},"choices":[],"usage":{_usage(self.usage)}}}') + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(to_json(error.body)) + _DONE

    def _event(self, index: int, reason: str | None, logprobs: Json | None, text: str) -> bytes:
        # This runs for every token, so it fills in a template and builds no objects.
        reason = f'"{reason}"' if reason else "null"
        scores = "null" if logprobs is None else to_json(logprobs)
        if self._usage_options.throughout:
            usage = f',"usage":{_usage(self.usage)}'
        else:
            usage = ',"usage":null' if self._usage_options.at_end else ""
        choice = f'{{"index":{index},"finish_reason":{reason},"logprobs":{scores},{text}}}'
        return f'data: {self._head},"choices":[{choice}]{usage}}}\n\n'.encode()


class _Whole(WholeAnswer):
    """What the two routes' whole answers share."""

    _has_scores_in_choices = True
    """As in vLLM, a completion has `prompt_logprobs` in each choice, and a chat has them once."""

    def __init__(self, task: Task, head: str) -> None:
        super().__init__(task)
        self._head = head
        self._choices: dict[int, str] = {}
        # For each choice and each list of its logprobs, the JSON of the items so far.
        self._lists: dict[int, dict[str, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
        self._scores: dict[int, bytearray] = defaultdict(bytearray)

    def add(self, prompt: int, chunk: Chunk) -> None:
        super().add(prompt, chunk)
        top = self.task.prompt_logprobs
        if chunk.prompt_logprobs and top is not None:
            index = prompt * self.task.n + chunk.index
            _extend(self._scores[index], as_prompt_logprobs(chunk.prompt_logprobs, top))

    def pieces(self) -> Iterator[bytes | bytearray]:
        yield f'{self._head},"choices":['.encode()
        for index, choice in sorted(self._choices.items()):
            yield f"{',' if index else ''}{choice}".encode()
            if self._has_scores_in_choices:
                yield from self._prompt_logprobs(index)
            yield b',"logprobs":'
            lists = self._lists[index]
            for number, (name, items) in enumerate(lists.items()):
                yield f'{"," if number else "{"}"{name}":['.encode()
                yield items
                yield b"]"
            yield b"}}" if lists else b"null}"
        yield b"]"
        if not self._has_scores_in_choices:
            yield from self._prompt_logprobs(0)
        yield f',"usage":{_usage(self.usage)}}}'.encode()

    def _prompt_logprobs(self, index: int) -> tuple[bytes | bytearray, ...]:
        return (b',"prompt_logprobs":[', self._scores[index], b"]") if self._scores else ()

    def _keep_logprobs(self, index: int, lists: LogprobLists) -> None:
        for name, items in lists.items():
            _extend(self._lists[index][name], items)

    def _finish(self, index: int, reason: str, fields: Json) -> None:
        self._choices[index] = _left_open({"index": index, "finish_reason": reason} | fields)


class StreamedCompletion(_Stream):
    def __init__(self, task: Task, echoes: list[str], usage: UsageOptions) -> None:
        """`echoes` has, for each prompt, the text that goes before its completions."""
        super().__init__(task, _head(task, "cmpl", "text_completion"), usage)
        self._echoes = echoes
        self._logprobs: dict[int, TextLogprobs] = defaultdict(lambda: TextLogprobs(task))

    def encode_chunk(self, index: int, chunk: Chunk) -> bytes:
        text = chunk.text
        if index not in self._started:
            self._started.add(index)
            text = self._echoes[index // self.task.n] + text
        logprobs = None if chunk.logprobs is None else self._logprobs[index].read(chunk)
        return self._event(index, chunk.finish_reason, logprobs, f'"text":{quoted(text)}')


class WholeCompletion(_Whole):
    def __init__(self, task: Task, echoes: list[str]) -> None:
        super().__init__(task, _head(task, "cmpl", "text_completion"))
        self._echoes = echoes
        self._logprobs: dict[int, TextLogprobs] = defaultdict(lambda: TextLogprobs(task))
        self._texts: dict[int, list[str]] = defaultdict(list)

    def keep_chunk(self, index: int, chunk: Chunk) -> None:
        self._texts[index].append(chunk.text)
        if chunk.logprobs is not None:
            self._keep_logprobs(index, self._logprobs[index].read(chunk))
        if chunk.finish_reason:
            text = self._echoes[index // self.task.n] + "".join(self._texts.pop(index))
            self._finish(index, chunk.finish_reason, {"text": text})


class StreamedChatCompletion(_Stream, StreamedChat):
    def __init__(self, task: Task, usage: UsageOptions) -> None:
        super().__init__(task, _head(task, "chatcmpl", "chat.completion.chunk"), usage)

    def encode(self, index: int, events: list[ChatEvent]) -> bytes:
        if len(events) == 1 and index in self._started:
            only = events[0]
            if isinstance(only, TextDelta):  # Nearly every chunk is this.
                return self._event(index, None, None, f'"delta":{{"content":{quoted(only.text)}}}')
        deltas = [_delta(each) for each in events if isinstance(each, ReplyPart)] or [{}]
        if index not in self._started:
            self._started.add(index)
            deltas[0] = {"role": "assistant"} | deltas[0]
        if deltas[0].keys() <= {"role"}:
            deltas[0]["content"] = ""
        reason = next((each.reason for each in events if isinstance(each, Finish)), None)
        logprobs = next((_chat_logprobs(e) for e in events if isinstance(e, Logprobs)), None)
        *earlier, last = (f'"delta":{to_json(delta)}' for delta in deltas)
        # Clients count on an event's having one kind of part, and one call at most.
        encoded = [self._event(index, None, None, delta) for delta in earlier]
        return b"".join([*encoded, self._event(index, reason, logprobs, last)])


class WholeChatCompletion(_Whole, WholeChat):
    _has_scores_in_choices = False

    def __init__(self, task: Task) -> None:
        super().__init__(task, _head(task, "chatcmpl", "chat.completion"))
        self._blocks: dict[int, Blocks] = defaultdict(Blocks)

    def keep(self, index: int, events: list[ChatEvent]) -> None:
        self._blocks[index].read(events)
        for each in events:
            if isinstance(each, Logprobs):
                self._keep_logprobs(index, _chat_logprobs(each))
            elif isinstance(each, Finish):
                self._finish(index, each.reason, {"message": _message(self._blocks.pop(index).all)})


def _delta(part: ReplyPart) -> Json:
    match part:
        case TextDelta():
            return {"content": part.text}
        case ReasoningDelta():
            return _reasoning(part.text)
        case ToolCallStart():
            return {"tool_calls": [{"index": part.index} | _call(part.id, part.name, "")]}
        case ArgumentsDelta():
            return {"tool_calls": [{"index": part.index, "function": {"arguments": part.text}}]}


def _message(blocks: list[Block]) -> Json:
    text = "".join(block.text for block in blocks if block.kind == "text")
    reasoning = "".join(block.text for block in blocks if block.kind == "reasoning")
    calls = [_call(b.call_id, b.tool_name, b.text) for b in blocks if b.kind == "call"]
    message: Json = {"role": "assistant", "content": text}
    if reasoning:
        message |= _reasoning(reasoning)
    if calls:
        message |= {"content": text or None, "tool_calls": calls}
    return message


def _reasoning(text: str) -> Json:
    """Clients know it by vLLM's older name or by its newer one."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _head(task: Task, id_prefix: str, kind: str) -> str:
    """The start of every JSON object of an answer."""
    fields = {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": task.model,
        "object": kind,
    }
    return _left_open(fields)


def _usage(usage: Usage) -> str:
    fields = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    return to_json(fields)


def _chat_logprobs(logprobs: Logprobs) -> LogprobLists:
    return {"content": [_chat_entry(token) for token in logprobs.tokens]}


def _extend(encoded: bytearray, items: list[Any]) -> None:
    """Add to the JSON of a list's items."""
    if encoded and items:
        encoded += b","
    encoded += to_json(items)[1:-1].encode()


def _left_open(fields: Json) -> str:
    """The JSON of an object without its closing brace, so that more fields can follow."""
    return to_json(fields)[:-1]


def _chat_entry(chosen: Logprob) -> Json:
    entry = _chat_token(chosen)
    entry["top_logprobs"] = [_chat_token(token) for token in chosen.top]
    return entry


def _chat_token(token: Logprob) -> Json:
    if token.bytes is not None:
        data = list(token.bytes)
    elif REPLACEMENT in token.text:
        data = None  # An older model does not say which part of a character the token is.
    else:
        data = list(token.text.encode())
    return {"token": token.text, "logprob": token.logprob, "bytes": data}
