"""The generation model's tensors: those of Triton's vLLM backend, plus token ids and cancel."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.device.base import Array
from genloop.errors import InvalidRequestError
from genloop.request import Output, Request
from genloop.wire import options
from genloop.wire.tensor import Signature, Tensor

DEFAULT_NAME = "genloop"
MID_STREAM = "None"
"""The finish reason of a response that is not the last."""

_FLAG = Tensor("BOOL")
_STRINGS = Tensor("STRING", (-1,))
_IDS = Tensor("INT32", (-1,))
# Triton's HTTP routes can only pass a list to a declared tensor, and some clients send these so.
_OPTION_INPUTS: Signature = {
    "max_tokens": Tensor("INT32"),
    "ignore_eos": _FLAG,
    "stop": _STRINGS,
    "stop_words": _STRINGS,
    "bad_words": _STRINGS,
    "stop_token_ids": _IDS,
}
_OPTIONAL_OUTPUTS: Signature = {
    "finish_reason": _STRINGS,
    "num_input_tokens": Tensor("UINT32"),
    "num_output_tokens": Tensor("UINT32", (-1,)),
    "token_ids": _IDS,
}
_UNSUPPORTED_FLAGS = ("return_logprobs", "return_cumulative_logprob")

OUTPUTS: Signature = {"text_output": _STRINGS, **_OPTIONAL_OUTPUTS}
INPUTS: Signature = {
    "text_input": Tensor("STRING"),
    "input_ids": _IDS,
    "stream": _FLAG,
    "sampling_parameters": Tensor("STRING"),
    "exclude_input_in_output": _FLAG,
    **{f"return_{name}": _FLAG for name in _OPTIONAL_OUTPUTS},
    **dict.fromkeys(_UNSUPPORTED_FLAGS, _FLAG),
    **_OPTION_INPUTS,
    "cancel_key": Tensor("STRING"),
    "cancel": Tensor("STRING"),
    "describe": _FLAG,
}

_CANCEL_KEY_LENGTHS = range(16, 257)
_MOST_PARAMETER_CHARACTERS = 1 << 20


@dataclass(frozen=True, slots=True)
class Cancel:
    key: str


class Describe:
    """Asks for a `wire.report.Report`."""


def decode_request(
    tensors: Mapping[str, NDArray[Any]], parameters: str
) -> Request | Cancel | Describe:
    """`parameters` is the JSON of the request's own parameters, which Triton keeps apart."""
    inputs = {name: _value(name, array) for name, array in tensors.items() if name in INPUTS}
    if inputs.get("describe"):
        return Describe()
    if "cancel" in inputs:
        if inputs.keys() & {"text_input", "input_ids"}:
            raise InvalidRequestError("cancel goes in a request of its own, without a prompt")
        return Cancel(inputs["cancel"])
    if ("text_input" in inputs) == ("input_ids" in inputs):
        raise InvalidRequestError("give exactly one of text_input and input_ids")
    for flag in _UNSUPPORTED_FLAGS:
        if inputs.get(flag):
            raise InvalidRequestError(f"{flag} is not supported")
    key = inputs.get("cancel_key")
    if key is not None and len(key) not in _CANCEL_KEY_LENGTHS:
        raise InvalidRequestError("cancel_key must have 16 to 256 characters, and be random")

    given = _given_options(inputs, parameters)
    streaming = options.convert("stream", given.pop("stream", None) or False, bool)
    streaming = inputs.get("stream", streaming)
    return Request(
        prompt=inputs["text_input"] if "text_input" in inputs else inputs["input_ids"],
        options=options.parse_options(given),
        streaming=streaming,
        echo_prompt=not inputs.get("exclude_input_in_output", streaming),
        cancel_key=key,
    )


def wanted_outputs(tensors: Mapping[str, NDArray[Any]], requested: Collection[str]) -> list[str]:
    """A client that lists no outputs has requested them all, so the optional ones need a flag.

    The result is never empty: most gRPC clients cannot see a response that has no data.
    """
    flagged = [name for name in _OPTIONAL_OUTPUTS if any(tensors.get(f"return_{name}", ()))]
    wanted = [name for name in ("text_output", *flagged) if name in requested]
    # Without text_output among them, the client has listed its outputs itself.
    return wanted if "text_output" in requested else [name for name in OUTPUTS if name in requested]


def encode_output(output: Output, names: Collection[str]) -> dict[str, Array]:
    return {name: _ENCODERS[name](output) for name in names}


def _strings(text: str) -> NDArray[np.object_]:
    return np.array([text.encode()], np.object_)


_ENCODERS: dict[str, Callable[[Output], Array]] = {
    "text_output": lambda output: _strings(output.text),
    "finish_reason": lambda output: _strings(output.finish_reason or MID_STREAM),
    "num_input_tokens": lambda output: np.array([output.prompt_length], np.uint32),
    "num_output_tokens": lambda output: np.array([len(output.token_ids)], np.uint32),
    "token_ids": lambda output: output.token_ids,
}


def _value(name: str, array: NDArray[Any]) -> Any:
    values = array.tolist()
    if INPUTS[name].dtype == "STRING":
        try:
            values = [value.decode() for value in values]
        except UnicodeDecodeError as error:
            raise InvalidRequestError(f"{name} is not valid UTF-8 at byte {error.start}") from None
    return values[0] if INPUTS[name].dims == (1,) else values


def _given_options(inputs: Mapping[str, Any], parameters: str) -> dict[str, Any]:
    """The request's parameters, overridden by sampling_parameters, overridden by tensors."""
    given = _json_object("the request's parameters", parameters)
    if "sampling_parameters" in inputs:
        # Beside that tensor, parameters may be anything, such as forwarded HTTP headers.
        known = options.TYPES.keys() | options.UNSUPPORTED.keys()
        given = {name: value for name, value in given.items() if name in known}
        given |= _json_object("sampling_parameters", inputs["sampling_parameters"])
    given |= {name: inputs[name] for name in _OPTION_INPUTS if name in inputs}
    lists = (given.pop(name, None) for name in ("stop", "stop_words"))
    given["stop"] = [
        stop
        for value in lists
        if value is not None
        for stop in (value if isinstance(value, list) else [value])
    ]
    return given


def _json_object(name: str, text: str) -> dict[str, Any]:
    if len(text) > _MOST_PARAMETER_CHARACTERS:
        raise InvalidRequestError(
            f"{name} has {len(text)} characters; the limit is {_MOST_PARAMETER_CHARACTERS}"
        )
    try:
        # The standard parser, because it reads NaN, whose option can then be named in the refusal.
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict | None):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return value or {}
