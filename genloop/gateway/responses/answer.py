"""A chat's events as a response object, or as the events that build one."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator

from genloop.gateway.answers import Json, StreamedChat, Usage, WholeChat, named_event, to_json
from genloop.gateway.blocks import Block, Blocks, Change
from genloop.gateway.errors import ApiError
from genloop.gateway.events import ChatEvent
from genloop.gateway.requests import Task
from genloop.gateway.tokenizing import TokenCount
from genloop.protocol.errors import InvalidRequestError
from genloop.text.replies.reply import from_json

# A response repeats these keys of its request, or has their defaults.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class _Response:
    """The response object, as it grows."""

    def __init__(self, model: str, body: Json, usage: Usage) -> None:
        self._blocks = Blocks()
        self._usage = usage
        self._suffix = secrets.token_hex(12)
        self._counted_tokens = 0
        self._reasoning_tokens = 0.0
        head = {
            "id": f"resp_{self._suffix}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }
        for key, default in _REPEATED.items():
            head[key] = default if body.get(key) is None else body[key]
        # The tools may be large and are sent three times, so they are encoded once, ahead.
        try:
            self._head = json.dumps(head, separators=(",", ":"), allow_nan=False)[:-1]
        except RecursionError:
            raise InvalidRequestError("the body is nested too deeply") from None
        except ValueError:
            raise InvalidRequestError("the body holds NaN or Infinity, which JSON lacks") from None

    def read(self, events: list[ChatEvent]) -> list[Change]:
        changes = self._blocks.read(events)
        self._count_reasoning(changes)
        return changes

    def _count_reasoning(self, changes: list[Change]) -> None:
        """A chunk that has both reasoning and an answer is divided by their lengths."""
        length = sum(len(change.text) for change in changes)
        if length:
            reasoning = sum(len(each.text) for each in changes if each.block.kind == "reasoning")
            tokens = self._usage.output_tokens - self._counted_tokens
            self._reasoning_tokens += tokens * reasoning / length
            self._counted_tokens += tokens

    @property
    def status(self) -> str:
        """How it has ended."""
        is_complete = self._blocks.finish.reason in ("stop", "tool_calls")
        return "completed" if is_complete else "incomplete"

    def as_json(self, status: str, error: Json | None = None) -> str:
        has_ended = status != "in_progress"
        is_cut = status == "incomplete"
        rest = {
            "status": status,
            "error": error,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self.item(block) for block in self._blocks.all] if has_ended else [],
            "usage": self._usage_json() if has_ended else None,
        }
        return f"{self._head},{to_json(rest)[1:]}"

    def item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._suffix}{block.index}"

    def item(self, block: Block, is_new: bool = False) -> Json:
        """The output item of a block, or with `is_new` that item as it is before any delta."""
        ending = "completed" if not is_new and _is_complete(block) else "incomplete"
        item: Json = {"id": self.item_id(block), "status": "in_progress" if is_new else ending}
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "name": block.tool_name}
            return item | call | {"arguments": "" if is_new else block.text}
        item["content"] = [] if is_new else [_part(block, block.text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _usage_json(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": round(self._reasoning_tokens)},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }


def _is_complete(block: Block) -> bool:
    """A guard's cut ends a call by going on to text, and then only the arguments show it."""
    return block.is_whole and (block.kind != "call" or from_json(block.text) is not ...)


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class WholeResponse(WholeChat):
    def __init__(self, task: Task, body: Json) -> None:
        super().__init__(task)
        self._response = _Response(task.model, body, self.usage)

    def keep(self, index: int, events: list[ChatEvent]) -> None:
        self._response.read(events)

    def pieces(self) -> Iterator[bytes]:
        yield self._response.as_json(self._response.status).encode()


class StreamedResponse(StreamedChat):
    def __init__(self, task: Task, body: Json) -> None:
        super().__init__(task)
        self._response = _Response(task.model, body, self.usage)
        self._numbers = itertools.count()
        self._has_begun = False

    def encode(self, index: int, events: list[ChatEvent]) -> bytes:
        data = []
        if not self._has_begun:
            self._has_begun = True
            begun = self._response.as_json("in_progress")
            data += [self._status_event(name, begun) for name in ("created", "in_progress")]
        for change in self._response.read(events):
            data += self._events(change)
        return b"".join(data)

    def ending(self) -> bytes:
        status = self._response.status
        return self._status_event(status, self._response.as_json(status))

    def failure(self, error: ApiError) -> bytes:
        fields = error.body["error"]
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        failed = self._response.as_json("failed", {"code": code, "message": fields["message"]})
        # The event's schema has the fields at its top, and OpenAI's SDK raises on an `error` key.
        flat = {key: fields[key] for key in ("code", "message", "param")}
        return self._event("error", **flat, error=fields) + self._status_event("failed", failed)

    def _events(self, change: Change) -> Iterator[bytes]:
        what, block, text = change
        has_part = block.kind != "call"
        place: Json = {"item_id": self._response.item_id(block), "output_index": block.index}
        place |= {"content_index": 0} if has_part else {}
        name = _TEXT_EVENTS[block.kind]
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if what == "delta":
            yield self._event(f"{name}.delta", **place, delta=text, **logprobs)
        elif what == "start":
            item = self._response.item(block, is_new=True)
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            if has_part:
                yield self._event("response.content_part.added", **place, part=_part(block, ""))
        else:
            text = block.text
            if has_part:
                yield self._event(f"{name}.done", **place, text=text, **logprobs)
                yield self._event("response.content_part.done", **place, part=_part(block, text))
            else:
                yield self._event(f"{name}.done", **place, name=block.tool_name, arguments=text)
            item = self._response.item(block)
            yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        data = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return named_event(kind, to_json(data))

    def _status_event(self, name: str, response: str) -> bytes:
        kind, number = f"response.{name}", next(self._numbers)
        data = f'{{"type":"{kind}","sequence_number":{number},"response":{response}}}'
        return named_event(kind, data)


class ResponseTokenCount(TokenCount):
    def body(self, count: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": count}
