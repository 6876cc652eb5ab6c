"""Reads the input tensors that both dialects share, and builds a request from them."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from genloop.dialects import audio, options
from genloop.dialects.defaults import NO_ECHO, Defaults, with_defaults
from genloop.dialects.messages import parse_messages
from genloop.dialects.tools import take_reply
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import (
    MAX_BAD_WORDS,
    UNLIMITED,
    Audio,
    Chat,
    Options,
    Request,
    Tokenize,
)
from genloop.protocol.tensor import Signature, Tensor

FLAG = Tensor("BOOL")
TEXT = Tensor("STRING")
STRINGS = Tensor("STRING", (-1,))
IDS = Tensor("INT32", (-1,))

_PROMPTS: Signature = {"text_input": TEXT, "input_ids": IDS, "messages": TEXT}
# These options are also tensors, because Triton's HTTP routes can pass a list only to a declared
# tensor, and because some clients send them that way.
_OPTIONS: Signature = {
    "max_tokens": Tensor("INT32"),
    "ignore_eos": FLAG,
    "stop": STRINGS,
    "stop_words": STRINGS,
    "bad_words": STRINGS,
    "stop_token_ids": IDS,
}
SHARED: Signature = {
    **_PROMPTS,
    "audio": Tensor("FP32", (-1,)),
    "chat_template_kwargs": TEXT,
    "stream": FLAG,
    "sampling_parameters": TEXT,
    "exclude_input_in_output": FLAG,
    **_OPTIONS,
    "cancel_key": TEXT,
    "cancel": TEXT,
    "probe": FLAG,
    "describe": FLAG,
}

MAX_BYTES = 4 << 20
MAX_IDS = 1 << 20
MAX_TEXTS = options.MAX_PADDED_ITEMS
# A batch may hold as much as this many rows of the largest size.
_MAX_FULL_ROWS = 16
_MAX_BATCH_TEXTS = 128 * MAX_BAD_WORDS
_CANCEL_KEY_LENGTHS = range(16, 257)
_MAX_PARAMETER_CHARACTERS = 1 << 20

Inputs = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Cancel:
    """Asks to cancel the requests that were sent with this `cancel_key`."""

    key: str


class Probe:
    """Asks for proof that the model generates."""


class Describe:
    """Asks for a `genloop.protocol.report.Report`."""


Control = Cancel | Probe | Describe | Tokenize


def read_values(signature: Signature, tensors: Mapping[str, NDArray[Any]]) -> Inputs:
    """Turn the signature's tensors into Python values. One of shape [1] becomes a scalar."""
    return {
        name: _read_value(name, signature[name], array)
        for name, array in tensors.items()
        if name in signature
    }


def _read_value(name: str, tensor: Tensor, array: NDArray[Any]) -> Any:
    if name == "audio":
        return array
    is_text = tensor.dtype == "STRING"
    limit = MAX_TEXTS if is_text else MAX_IDS
    if array.size > limit:
        raise InvalidRequestError(f"{name} has {array.size} items; the limit is {limit}")
    values = array.tolist()
    if is_text:
        size = sum(map(len, values))
        if size > MAX_BYTES:
            raise InvalidRequestError(f"{name} has {size} bytes; the limit is {MAX_BYTES}")
        try:
            values = [item.decode() for item in values]
        except UnicodeDecodeError as error:
            message = f"{name} is not valid UTF-8 at byte {error.start}"
            raise InvalidRequestError(message) from None
    return values[0] if tensor.dims == (1,) else values


def check_batch(tensors: Mapping[str, NDArray[Any]]) -> None:
    """Refuse a batch that is too large as a whole, before any of its rows is read."""
    for name, array in tensors.items():
        is_text = array.dtype == object
        limit = _MAX_BATCH_TEXTS if is_text else _MAX_FULL_ROWS * MAX_IDS
        if name == "audio":
            limit = audio.MAX_SAMPLES
        if array.size > limit:
            raise InvalidRequestError(
                f"{name} has {array.size} items in all; the limit for a batch is {limit}"
            )
        size = sum(map(len, array.flat)) if is_text else 0
        if size > _MAX_FULL_ROWS * MAX_BYTES:
            raise InvalidRequestError(
                f"{name} has {size} bytes in all; the limit for a batch is "
                f"{_MAX_FULL_ROWS * MAX_BYTES}"
            )


def read_control(inputs: Inputs) -> Control | None:
    """Return what a request asks for instead of a generation, or None if it is a generation."""
    if inputs.get("probe"):
        return Probe()
    if inputs.get("describe"):
        return _read_tokenize(inputs) if inputs.keys() & _PROMPTS.keys() else Describe()
    if "cancel" not in inputs:
        return None
    if inputs.keys() & _PROMPTS.keys():
        raise InvalidRequestError("cancel goes in a request of its own, without a prompt")
    # An overlong key is cut to one character past the limit, so it still matches no request.
    return Cancel(inputs["cancel"][: _CANCEL_KEY_LENGTHS.stop])


def _read_tokenize(inputs: Inputs) -> Tokenize:
    """This is `describe` with a prompt. It needs no input that older configs and guards lack."""
    prompt = _read_prompt(inputs)
    given = _json_object("sampling_parameters", inputs.get("sampling_parameters", ""))
    # A chat template writes its own special tokens.
    flags = {"add_special_tokens": not isinstance(prompt, Chat), "return_token_strs": False}
    for name in flags.keys() & _without_nulls(given).keys():
        flags[name] = options.convert(name, given[name], bool)
    return Tokenize(prompt, **flags)


class OptionReader:
    """Reads the options of one request. What the rows of a batch share is parsed only once."""

    def __init__(self, parameters: str, defaults: Defaults) -> None:
        self.defaults = defaults
        self._parameters = _without_nulls(_json_object("the request's parameters", parameters))
        self._last_text: str | None = None
        self._last_options: dict[str, Any] = {}
        self._converted: options.Converted = {}

    def given(self, inputs: Inputs) -> dict[str, Any]:
        """Merge the options. Tensors override sampling_parameters, which overrides parameters."""
        given = dict(self._json_options(inputs.get("sampling_parameters")))
        given |= {name: inputs[name] for name in _OPTIONS if name in inputs}
        if "stop_words" in given:
            given["stop"] = _stops(given.get("stop", [])) + _stops(given.pop("stop_words"))
        return given

    def parse(self, given: Mapping[str, Any]) -> Options:
        return options.parse_options(given, self._converted)

    def _json_options(self, text: str | None) -> dict[str, Any]:
        if text is None:
            return self._parameters
        if text != self._last_text:
            # When that tensor is given, the request's parameters may hold anything, such as
            # forwarded HTTP headers. So only the known names are taken from them.
            known = [*options.TYPES, *options.UNSUPPORTED, *options.VLLM_BEAM_OPTIONS]
            merged = {name: self._parameters.get(name) for name in known}
            merged |= _json_object("sampling_parameters", text)
            self._last_text = text
            self._last_options = _without_nulls(merged)
        return self._last_options


def read_request(
    inputs: Inputs, given: Mapping[str, Any], reader: OptionReader, echoes: bool
) -> Request:
    """Build a request from its inputs and its merged options.

    With `echoes`, an unstreamed answer to text or ids begins with its prompt by default.
    """
    given = dict(given)
    prompt = _read_audio(inputs, given) if "audio" in inputs else _read_prompt(inputs)
    key = inputs.get("cancel_key")
    if key is not None and len(key) not in _CANCEL_KEY_LENGTHS:
        raise InvalidRequestError("cancel_key must have 16 to 256 characters, and be random")
    given = with_defaults(given, reader.defaults)
    echoes &= NO_ECHO not in reader.defaults
    if isinstance(prompt, Chat):
        given.setdefault("max_tokens", UNLIMITED)
        echoes = False
    streaming = inputs.get("stream", options.convert("stream", given.pop("stream", False), bool))
    return Request(
        prompt=prompt,
        options=reader.parse(given),
        streaming=streaming,
        echo_prompt=not inputs.get("exclude_input_in_output", streaming or not echoes),
        cancel_key=key,
    )


def _read_audio(inputs: Inputs, given: dict[str, Any]) -> Audio:
    if inputs.keys() & {"input_ids", "messages"}:
        raise InvalidRequestError("audio can go with text_input, but not with ids or messages")
    return audio.take_audio(inputs["audio"], inputs.get("text_input", ""), given)


def _read_prompt(inputs: Inputs) -> str | list[int] | Chat:
    if len(inputs.keys() & _PROMPTS.keys()) != 1:
        raise InvalidRequestError("give exactly one of text_input, input_ids and messages")
    if "messages" in inputs:
        variables = _json_object("chat_template_kwargs", inputs.get("chat_template_kwargs", ""))
        reply = take_reply(variables)
        return Chat(parse_messages(_json("messages", inputs["messages"])), variables, reply)
    if "chat_template_kwargs" in inputs:
        raise InvalidRequestError("chat_template_kwargs needs messages")
    prompt: str | list[int] = inputs.get("text_input", inputs.get("input_ids"))
    return prompt


def fit_to_outputs(request: Request, outputs: Collection[str], scored: Collection[str]) -> Request:
    """Set the request to compute what `outputs` need and no more.

    `scored` names the outputs that need logprobs.
    """
    needs_logprobs = any(name in outputs for name in scored)
    count = (request.options.logprobs or 0) if needs_logprobs else None
    if count != request.options.logprobs:
        request = replace(request, options=replace(request.options, logprobs=count))
    if "prompt_logprobs" in outputs:
        if request.options.prompt_logprobs is None:
            request = replace(request, options=replace(request.options, prompt_logprobs=0))
    elif request.options.prompt_logprobs is not None:
        raise InvalidRequestError(
            "prompt_logprobs needs the output of that name. Either the request does not list it, "
            "an older export's config lacks it, or a model in front has rewritten the prompt"
        )
    return replace(
        request, return_logits="logits" in outputs, return_token_ids="token_ids" in outputs
    )


def _stops(value: object) -> list[object]:
    options.check_count("stop", value)
    return [stop for stop in value if stop != ""] if isinstance(value, list) else [value]


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _json_object(name: str, text: str) -> dict[str, Any]:
    if len(text) > _MAX_PARAMETER_CHARACTERS:
        raise InvalidRequestError(
            f"{name} has {len(text)} characters; the limit is {_MAX_PARAMETER_CHARACTERS}"
        )
    value = _json(name, text or "{}")
    if not isinstance(value, dict | None):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return value or {}


def _json(name: str, text: str) -> Any:
    try:
        # Unlike msgspec, the standard parser reads NaN, so the error can name the option with it.
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}") from None
