"""The bodies of OpenAI's two completion routes, each as the answer that it asks for."""

from typing import Any

from genloop.client.prompts import is_ids
from genloop.client.question import prompt_input
from genloop.dialects import options
from genloop.dialects.tools import parse_tools
from genloop.gateway.answers import Answer
from genloop.gateway.chat import ChatRequest, chat_task
from genloop.gateway.keys import UnknownKeys, check_key_count
from genloop.gateway.openai_answers import (
    StreamedChatCompletion,
    StreamedCompletion,
    UsageOptions,
    WholeChatCompletion,
    WholeCompletion,
)
from genloop.gateway.requests import build_task, check_choices
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import MAX_LOGPROBS

_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats", "include_obfuscation")
_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")
_TEMPLATE_FLAGS = ("add_generation_prompt", "continue_final_message")


def read_completion(body: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a body of /v1/completions."""
    given = unknown.known_part(body)
    keys = frozenset(given)
    given.pop("model", None)
    stream = _flag(given, "stream")
    echo = _flag(given, "echo")
    usage = _stream_options(given.pop("stream_options", {}), unknown)
    prompts = _prompts(given.pop("prompt", None))
    inputs = [prompt_input(prompt) for prompt in prompts]
    # The gateway can echo a plain text itself. Anything else needs the model's tokenizer.
    is_plain = "logprobs" not in given and all(isinstance(prompt, str) for prompt in prompts)
    echoes = [str(prompt) if echo and is_plain else "" for prompt in prompts]
    task = build_task(
        model,
        inputs,
        given,
        stream=stream,
        with_usage=any(usage),
        keys=keys,
        echo=echo and not is_plain,
    )
    return StreamedCompletion(task, echoes, usage) if stream else WholeCompletion(task, echoes)


def read_chat_completion(body: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a body of /v1/chat/completions."""
    own = {key: body[key] for key in _TOOL_KEYS if body.get(key) is not None}
    given = unknown.known_part({key: value for key, value in body.items() if key not in own})
    keys = frozenset(given | own)
    tools, tool_choice = parse_tools(own.get("tools"), own.get("tool_choice"))
    given.pop("model", None)
    stream = _flag(given, "stream")
    if _flag(given, "echo"):
        raise InvalidRequestError("echo is not supported in chat; prompt_logprobs is")
    usage = _stream_options(given.pop("stream_options", {}), unknown)
    _count_logprobs(given)
    # Each argument takes its own keys out of `given`, and the options are what remains.
    request = ChatRequest(
        model=model,
        messages=given.pop("messages", None),
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls="parallel_tool_calls" not in own or _flag(own, "parallel_tool_calls"),
        reasoning_effort=own.get("reasoning_effort"),
        template_variables=_template_variables(given),
        options=given,
        stream=stream,
        with_usage=any(usage),
        keys=keys,
    )
    task = chat_task(request)
    return StreamedChatCompletion(task, usage) if stream else WholeChatCompletion(task)


def _flag(given: dict[str, Any], key: str) -> bool:
    value = given.pop(key, None)
    return value is not None and bool(options.convert(key, value, bool))


def _stream_options(given: object, unknown: UnknownKeys) -> UsageOptions:
    if not isinstance(given, dict):
        raise InvalidRequestError("stream_options must be an object")
    check_key_count("stream_options", given)
    rest = dict(given)
    flags = {key: _flag(rest, key) for key in _STREAM_OPTIONS}
    if flags["include_obfuscation"]:
        raise InvalidRequestError("stream_options.include_obfuscation is not supported")
    for key in rest:
        unknown.ignore(key, _STREAM_OPTIONS, "stream_options.")
    return UsageOptions(flags["include_usage"], flags["continuous_usage_stats"])


def _count_logprobs(given: dict[str, Any]) -> None:
    """Replace chat's two keys for logprobs with the count that the model takes."""
    top = options.convert("top_logprobs", given.pop("top_logprobs", 0), int)
    if not 0 <= top <= MAX_LOGPROBS:
        raise InvalidRequestError(f"top_logprobs must be from 0 to {MAX_LOGPROBS}, not {top}")
    if _flag(given, "logprobs"):
        given["logprobs"] = top
    elif top:
        raise InvalidRequestError("top_logprobs needs logprobs to be true")


def _template_variables(given: dict[str, Any]) -> dict[str, Any]:
    variables = given.pop("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise InvalidRequestError("chat_template_kwargs must be an object")
    for key in _TEMPLATE_FLAGS:
        if key in given:
            variables[key] = _flag(given, key)
    return variables


def _prompts(given: object) -> list[Any]:
    def is_one(value: object) -> bool:
        return isinstance(value, str) or (is_ids(value) and value != [])

    prompts = [given] if is_one(given) else given
    if isinstance(prompts, list):
        check_choices(len(prompts))
    if not (isinstance(prompts, list) and prompts and all(map(is_one, prompts))):
        raise InvalidRequestError("prompt must be a text, a list of token ids, or a list of either")
    return prompts
