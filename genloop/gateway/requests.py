"""The bodies of OpenAI's two completion routes, as what to ask of the model."""

import reprlib
from dataclasses import dataclass
from typing import Any

from genloop.client.prompts import is_ids
from genloop.errors import InvalidRequestError
from genloop.request import MAX_LOGPROBS, MAX_N, Chat
from genloop.wire import options
from genloop.wire.messages import parse_messages
from genloop.wire.structure import from_response_format

# They describe the caller, and ask for no other output.
_NOTES = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "audio": (),
    "prediction": (),
    "reasoning_effort": ("none",),
    "web_search_options": (),
}
_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats", "include_obfuscation")


@dataclass(frozen=True, kw_only=True)
class Task:
    is_chat: bool
    prompts: list[str | list[int] | Chat]
    options: dict[str, Any]
    n: int
    stream: bool
    usage_at_end: bool
    usage_throughout: bool
    echo: bool


def read_task(body: dict[str, Any], is_chat: bool) -> Task:
    given = {key: value for key, value in body.items() if value is not None}
    for key in ("model", *_NOTES):
        given.pop(key, None)
    for key, harmless in _UNSUPPORTED.items():
        if key in given and (value := given.pop(key)) not in harmless:
            raise InvalidRequestError(f"{key} = {reprlib.repr(value)} is not supported")
    stream, echo = _flag(given, "stream"), _flag(given, "echo")
    usage = _stream_options(given.pop("stream_options", {}))
    if "max_completion_tokens" in given:
        limit = options.convert("max_completion_tokens", given.pop("max_completion_tokens"), int)
        given["max_tokens"] = limit
    if structure := from_response_format(given.pop("response_format", {"type": "text"})):
        if "structured_outputs" in given:
            raise InvalidRequestError("response_format cannot go with structured_outputs")
        given["structured_outputs"] = structure
    prompts = [_chat(given)] if is_chat else _prompts(given.pop("prompt", None))
    checked = options.parse_options({"max_tokens": 2**31 if is_chat else 16} | given)
    if echo and (checked.logprobs is not None or not all(isinstance(p, str) for p in prompts)):
        raise InvalidRequestError("echo is supported only for a text prompt, without logprobs")
    if (count := len(prompts) * checked.n) > MAX_N:
        raise InvalidRequestError(f"prompt and n make {count} choices; the limit is {MAX_N}")
    return Task(
        is_chat=is_chat,
        prompts=prompts,
        options=given,
        n=checked.n,
        stream=stream,
        usage_at_end=usage["include_usage"],
        usage_throughout=usage["continuous_usage_stats"],
        echo=echo,
    )


def _flag(given: dict[str, Any], key: str) -> bool:
    value = given.pop(key, None)
    return value is not None and bool(options.convert(key, value, bool))


def _stream_options(given: object) -> dict[str, bool]:
    if not isinstance(given, dict):
        raise InvalidRequestError("stream_options must be an object")
    rest = dict(given)
    flags = {key: _flag(rest, key) for key in _STREAM_OPTIONS}
    if unknown := [*rest, *(["include_obfuscation"] if flags["include_obfuscation"] else [])]:
        raise InvalidRequestError(f"stream_options.{unknown[0]:.64} is not supported")
    return flags


def _chat(given: dict[str, Any]) -> Chat:
    """Takes chat's own keys out of `given`, and leaves `logprobs` as a count."""
    top = options.convert("top_logprobs", given.pop("top_logprobs", 0), int)
    if not 0 <= top <= MAX_LOGPROBS:
        raise InvalidRequestError(f"top_logprobs must be from 0 to {MAX_LOGPROBS}, not {top}")
    if _flag(given, "logprobs"):
        given["logprobs"] = top
    elif top:
        raise InvalidRequestError("top_logprobs needs logprobs to be true")
    if not isinstance(variables := given.pop("chat_template_kwargs", {}), dict):
        raise InvalidRequestError("chat_template_kwargs must be an object")
    if "add_generation_prompt" in given:
        variables = variables | {"add_generation_prompt": _flag(given, "add_generation_prompt")}
    return Chat(parse_messages(given.pop("messages", None)), variables)


def _prompts(given: object) -> list[Any]:
    def is_one(value: object) -> bool:
        return isinstance(value, str) or (is_ids(value) and value != [])

    prompts = [given] if is_one(given) else given
    if not (isinstance(prompts, list) and prompts and all(map(is_one, prompts))):
        raise InvalidRequestError("prompt must be a text, a list of token ids, or a list of either")
    return prompts
