"""The bodies of OpenAI's two completion routes, as what to ask of the model."""

from dataclasses import dataclass
from typing import Any

from genloop.client.prompts import is_ids
from genloop.client.question import Inputs, Question, chat_input, prompt_input
from genloop.dialects import options
from genloop.dialects.messages import parse_messages
from genloop.dialects.structure import from_response_format
from genloop.gateway.keys import UnknownKeys, check_key_count
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.processors import check_extra_args
from genloop.protocol.request import MAX_LOGPROBS, MAX_N, Options

_MAX_OPTION_CHARACTERS = 1 << 20
_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats", "include_obfuscation")
_TEMPLATE_FLAGS = ("add_generation_prompt", "continue_final_message")
_LIST_OPTIONS = ("stop", "stop_token_ids", "bad_words", "logit_bias")


@dataclass(frozen=True, kw_only=True)
class Task:
    """A request that has been checked, and is ready to be sent to the model."""

    model: str
    is_chat: bool
    questions: list[Question]
    """One for each prompt."""
    echoes: list[str]
    """For each prompt, the text that goes before its completions."""
    n: int
    stop: tuple[str, ...]
    stream: bool
    usage_at_end: bool
    usage_throughout: bool
    keys: frozenset[str]
    """The keys of the body, so that an error can name the one at fault."""


def read_task(body: dict[str, Any], model: str, is_chat: bool, unknown: UnknownKeys) -> Task:
    given = unknown.known_part(body)
    keys = frozenset(given)
    given.pop("model", None)
    stream = _flag(given, "stream")
    echo = _flag(given, "echo")
    usage = _stream_options(given.pop("stream_options", {}), unknown)
    prompts: list[Any]
    if is_chat:
        prompts = [None]
        inputs = [_chat(given)]
    else:
        prompts = _prompts(given.pop("prompt", None))
        inputs = [prompt_input(prompt) for prompt in prompts]
    checked = _check_options(given, is_chat)
    if echo and (checked.logprobs is not None or not all(isinstance(p, str) for p in prompts)):
        raise InvalidRequestError("echo is supported only for a text prompt, without logprobs")
    _check_choices(len(prompts) * checked.n)
    # Logprobs can run to many megabytes. Streamed from the model, they are handled in small parts.
    streaming = stream or checked.logprobs is not None
    with_counts = not stream or usage["include_usage"] or usage["continuous_usage_stats"]
    question = Question({}, given, streaming, with_ids=False, with_counts=with_counts)
    # The model would refuse them too, but only after a copy had been sent for each prompt.
    size = len(question.inputs["sampling_parameters"][0])
    if size > _MAX_OPTION_CHARACTERS:
        raise InvalidRequestError(
            f"the options have {size} characters as JSON; the limit is {_MAX_OPTION_CHARACTERS}"
        )
    return Task(
        model=model,
        is_chat=is_chat,
        questions=[question.with_prompt(prompt) for prompt in inputs],
        echoes=[str(prompt) if echo else "" for prompt in prompts],
        n=checked.n,
        stop=checked.stop,
        stream=stream,
        usage_at_end=usage["include_usage"],
        usage_throughout=usage["continuous_usage_stats"],
        keys=keys,
    )


def _check_options(given: dict[str, Any], is_chat: bool) -> Options:
    """Checks the options, and rewrites `given` as the model takes them."""
    if "max_completion_tokens" in given:
        limit = options.convert("max_completion_tokens", given.pop("max_completion_tokens"), int)
        given["max_tokens"] = limit
    if "vllm_xargs" in given:
        given["extra_args"] = check_extra_args("vllm_xargs", given.pop("vllm_xargs"))
    structure = from_response_format(given.pop("response_format", {"type": "text"}))
    if structure:
        if "structured_outputs" in given:
            raise InvalidRequestError("response_format cannot go with structured_outputs")
        given["structured_outputs"] = structure
    checked = options.parse_options({"max_tokens": 2**31 if is_chat else 16} | given)
    # The model parses the options again for each prompt, so it gets them without their padding:
    # a list may hold thousands of empty strings, which do not count toward its limit.
    for name in _LIST_OPTIONS:
        if name in given:
            given[name] = getattr(checked, name)
    return checked


def _check_choices(count: int) -> None:
    if count > MAX_N:
        raise InvalidRequestError(f"prompt and n make {count} choices; the limit is {MAX_N}")


def _flag(given: dict[str, Any], key: str) -> bool:
    value = given.pop(key, None)
    return value is not None and bool(options.convert(key, value, bool))


def _stream_options(given: object, unknown: UnknownKeys) -> dict[str, bool]:
    if not isinstance(given, dict):
        raise InvalidRequestError("stream_options must be an object")
    check_key_count("stream_options", given)
    rest = dict(given)
    flags = {key: _flag(rest, key) for key in _STREAM_OPTIONS}
    if flags["include_obfuscation"]:
        raise InvalidRequestError("stream_options.include_obfuscation is not supported")
    for key in rest:
        unknown.ignore(key, _STREAM_OPTIONS, "stream_options.")
    return flags


def _chat(given: dict[str, Any]) -> Inputs:
    """Takes chat's own keys out of `given`, and leaves `logprobs` as a count."""
    top = options.convert("top_logprobs", given.pop("top_logprobs", 0), int)
    if not 0 <= top <= MAX_LOGPROBS:
        raise InvalidRequestError(f"top_logprobs must be from 0 to {MAX_LOGPROBS}, not {top}")
    if _flag(given, "logprobs"):
        given["logprobs"] = top
    elif top:
        raise InvalidRequestError("top_logprobs needs logprobs to be true")
    variables = given.pop("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise InvalidRequestError("chat_template_kwargs must be an object")
    for key in _TEMPLATE_FLAGS:
        if key in given:
            variables[key] = _flag(given, key)
    return chat_input(parse_messages(given.pop("messages", None)), variables)


def _prompts(given: object) -> list[Any]:
    def is_one(value: object) -> bool:
        return isinstance(value, str) or (is_ids(value) and value != [])

    prompts = [given] if is_one(given) else given
    if isinstance(prompts, list):
        _check_choices(len(prompts))
    if not (isinstance(prompts, list) and prompts and all(map(is_one, prompts))):
        raise InvalidRequestError("prompt must be a text, a list of token ids, or a list of either")
    return prompts
