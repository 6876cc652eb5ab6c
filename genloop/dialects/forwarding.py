"""Reads and rewrites the tensors of either dialect, for a model that stands in front of another."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.device.arrays import to_host
from genloop.device.base import Array
from genloop.dialects import inputs, trtllm, vllm
from genloop.dialects.messages import parse_messages
from genloop.dialects.outputs import MID_STREAM
from genloop.dialects.tools import REPLY_KEY
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import FinishReason
from genloop.protocol.tensor import NUMPY_TYPES, Signature

Tensors = Mapping[str, Array]

PROMPTS = ("text_input", "input_ids", "messages")
INDICES = ("batch_index", "sequence_index")

# The inputs that both dialects have are of the same type in both.
_INPUTS: Signature = vllm.INPUTS | trtllm.INPUTS
_JSON_INPUTS = ("messages", "chat_template_kwargs", "sampling_parameters")
_CONTROLS = ("probe", "describe", "cancel")


def rows(tensors: Tensors, names: Collection[str]) -> list[inputs.Inputs]:
    """These inputs as Python values, for each row of the batch. The vllm dialect has one row."""
    arrays = {name: np.atleast_2d(to_host(tensors[name])) for name in names if name in tensors}
    inputs.check_batch(arrays)
    size = min(map(len, arrays.values()), default=1)
    if not size:
        raise InvalidRequestError("the batch is empty")
    return [
        inputs.read_values(_INPUTS, {name: array[row] for name, array in arrays.items()})
        for row in range(size)
    ]


def read_control(tensors: Tensors) -> inputs.Control | None:
    if tensors.keys().isdisjoint(_CONTROLS):
        return None
    return inputs.read_control(rows(tensors, (*_CONTROLS, *PROMPTS))[0])


def read_prompts(tensors: Tensors) -> list[str | list[int] | list[dict[str, Any]]]:
    """Each row's text, ids or messages."""
    given = [name for name in PROMPTS if name in tensors]
    if not given and "audio" in tensors:
        return [""]
    if len(given) != 1:
        raise InvalidRequestError("give exactly one of text_input, input_ids and messages")
    prompts = [row[given[0]] for row in rows(tensors, given)]
    if given != ["messages"]:
        return prompts
    try:
        return [parse_messages(json.loads(text)) for text in prompts]
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"messages is not valid JSON: {error}") from None


def asks_for_tags(tensors: Tensors) -> bool:
    """Whether the client reads the text as a chat's reply in parts."""
    name = "chat_template_kwargs"
    return name in tensors and any(REPLY_KEY in row[name] for row in rows(tensors, [name]))


def batch_size(tensors: Tensors) -> int | None:
    """This is None if the request has no batch dimension, as in the vllm dialect."""
    known = (array for name, array in tensors.items() if name in _INPUTS)
    return next((len(array) for array in known if array.ndim == 2), None)


def with_replacements(tensors: Tensors, replacements: Mapping[str, object]) -> dict[str, Any]:
    """Replace some inputs, and leave out those that are given as None.

    A Python value for one of the dialect's inputs gets that input's type and shape. A new prompt
    takes the place of the old one, whichever input that came in.
    """
    result: dict[str, Any] = dict(tensors)
    size = batch_size(tensors)
    if _replaces_prompt(replacements):
        for name in PROMPTS:
            result.pop(name, None)
        if replacements.get("messages") is None:
            result.pop("chat_template_kwargs", None)
    for name, value in replacements.items():
        if value is None:
            result.pop(name, None)
        elif name in _INPUTS and not hasattr(value, "shape"):
            result[name] = _as_input(name, value, size)
        else:
            result[name] = value
    return result


def outputs_to_forward(
    requested: Collection[str], replacements: Mapping[str, object]
) -> Collection[str]:
    """The scores of a rewritten prompt are not the client's, and would show it what was added."""
    if not _replaces_prompt(replacements):
        return requested
    # An empty list would ask for every output.
    return {*requested} - {"prompt_logprobs", "first_prompt_token"} or {"text_output"}


def _replaces_prompt(replacements: Mapping[str, object]) -> bool:
    return any(replacements.get(name) is not None for name in PROMPTS)


def _as_input(name: str, value: object, size: int | None) -> NDArray[Any]:
    if name in _JSON_INPUTS and not isinstance(value, str | bytes):
        value = json.dumps(value)
    array = np.array(value, NUMPY_TYPES[_INPUTS[name].dtype], ndmin=1)
    if size is None or array.ndim > 1:
        return array
    if name in PROMPTS and size > 1:
        raise InvalidRequestError(f"this model takes one prompt at a time, not a batch of {size}")
    return np.tile(array, (size, 1))


def read_texts(outputs: Tensors) -> dict[tuple[int, ...], str]:
    """The new text of each sequence in a response, by a key that tells the sequences apart."""
    index = [int(outputs[name].item()) for name in INDICES if name in outputs]
    texts = enumerate(outputs["text_output"].flat)
    return {(*index, column): text.decode(errors="replace") for column, text in texts}


def ended_columns(outputs: Tensors) -> set[int]:
    """Which sequences of a response have ended, as far as its outputs show that."""
    reasons = outputs["finish_reason"].flat if "finish_reason" in outputs else ()
    return {column for column, reason in enumerate(reasons) if reason != MID_STREAM.encode()}


def as_cut(outputs: Tensors, text: str, whole_columns: Collection[int]) -> dict[str, Array]:
    """A response that ends its sequences, with `text` in place of what they had generated.

    The sequences in `whole_columns` have reached the client in full, and keep their finish reason.
    """
    cut = {name: to_host(array).copy() for name, array in outputs.items()}
    strings = {"text_output": text, "finish_reason": str(FinishReason.STOP)}
    strings |= dict.fromkeys(("logprobs", "prompt_logprobs", "first_prompt_token"), "[]")
    strings["transcript"] = '{"language":null,"segments":[]}'
    for name in cut.keys() & strings.keys():
        for column in range(cut[name].size):
            if column not in whole_columns:
                cut[name].flat[column] = strings[name].encode()
    for name in cut.keys() & {"token_ids", "logits", "output_log_probs"}:
        cut[name] = cut[name][..., :0] if name != "logits" else cut[name][:0]
    # Beside the ids, the counts say which ids are whose. Without them, they are only the usage.
    if "num_output_tokens" in cut and "token_ids" in cut:
        cut["num_output_tokens"].fill(0)
    return cut
