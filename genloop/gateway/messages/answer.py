"""A chat's events as Anthropic's message, or as the events that build one."""

import secrets
from collections.abc import Iterator

import msgspec

from genloop.gateway.answers import Json, StreamedChat, Usage, WholeChat, named_event, to_json
from genloop.gateway.blocks import Block, Blocks, Change
from genloop.gateway.errors import ApiError
from genloop.gateway.events import ChatEvent
from genloop.gateway.requests import Task
from genloop.protocol.chat import ReasoningDelta

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "cancelled": "max_tokens",
}
# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Nothing checks a signature here, but some clients drop a thinking block whose own is empty.
_SIGNATURE = "unsigned"


def anthropic_error(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    code = error.body["error"]["code"]
    details = {"details": {"error_code": code}} if code else {}
    return {"type": "error", "error": {"type": kind, "message": str(error), **details}}


class _Message:
    """The message, as it grows."""

    def __init__(self, model: str, usage: Usage, shows_thinking: bool) -> None:
        self.blocks = Blocks()
        self._model = model
        self._usage = usage
        self._shows_thinking = shows_thinking

    def read(self, events: list[ChatEvent]) -> list[Change]:
        if not self._shows_thinking:
            events = [event for event in events if not isinstance(event, ReasoningDelta)]
        return self.blocks.read(events)

    def empty(self) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self.usage(),
        }

    def ending(self) -> Json:
        finish = self.blocks.finish
        stop_string = finish.stop_string if finish.reason == "stop" else None
        reason = "stop_sequence" if stop_string else _STOP_REASONS[finish.reason]
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def usage(self) -> Json:
        """Unlike OpenAI's, Anthropic's count of the input leaves out what the cache had."""
        return {
            "input_tokens": self._usage.prompt_tokens - self._usage.cached_tokens,
            "cache_read_input_tokens": self._usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._usage.output_tokens,
        }


def _content_block(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.tool_name, "input": _input(text)}


def _input(arguments: str) -> Json:
    """An input must be an object, so that of a call which was cut short is empty."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}


class WholeMessage(WholeChat):
    def __init__(self, task: Task, shows_thinking: bool) -> None:
        super().__init__(task)
        self._message = _Message(task.model, self.usage, shows_thinking)

    def keep(self, index: int, events: list[ChatEvent]) -> None:
        self._message.read(events)

    def pieces(self) -> Iterator[bytes]:
        message = self._message
        content = [_content_block(block, block.text) for block in message.blocks.all]
        yield to_json(message.empty() | message.ending() | {"content": content}).encode()


class StreamedMessage(StreamedChat):
    def __init__(self, task: Task, shows_thinking: bool) -> None:
        super().__init__(task)
        self._message = _Message(task.model, self.usage, shows_thinking)
        self._has_begun = False

    def encode(self, index: int, events: list[ChatEvent]) -> bytes:
        data = []
        if not self._has_begun:
            self._has_begun = True
            data.append(_event("message_start", message=self._message.empty()))
        for change in self._message.read(events):
            data += _events(change)
        return b"".join(data)

    def ending(self) -> bytes:
        last = _event("message_delta", delta=self._message.ending(), usage=self._message.usage())
        return last + _event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", to_json(anthropic_error(error)))


def _events(change: Change) -> Iterator[bytes]:
    what, block, text = change
    index = block.index
    if what == "start":
        yield _event("content_block_start", index=index, content_block=_content_block(block, ""))
    elif what == "delta":
        kind, key = _DELTAS[block.kind]
        yield _event("content_block_delta", index=index, delta={"type": kind, key: text})
    else:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield _event("content_block_delta", index=index, delta=signature)
        yield _event("content_block_stop", index=index)


def _event(kind: str, /, **fields: object) -> bytes:
    return named_event(kind, to_json({"type": kind, **fields}))
