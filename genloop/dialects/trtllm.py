"""The tensors of TensorRT-LLM's older ensemble and BLS models.

A request may be a batch of prompts, and a response belongs to one sequence.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.device.base import Array
from genloop.dialects import inputs, outputs
from genloop.dialects.defaults import NO_DEFAULTS, Defaults
from genloop.dialects.outputs import Call
from genloop.dialects.structure import from_guide
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import Output, Request
from genloop.protocol.tensor import Signature, Tensor

MAX_BATCH = 128
_INT = Tensor("INT32")
_FLOAT = Tensor("FP32")
_SEED = Tensor("UINT64")
_INDICES = ("batch_index", "sequence_index")
OUTPUTS: Signature = {
    **outputs.SHARED,
    "cum_log_probs": Tensor("FP32", (-1,)),
    "output_log_probs": Tensor("FP32", (-1, -1)),
    **dict.fromkeys((*_INDICES, "num_input_tokens", "num_output_tokens"), inputs.IDS),
}
# The outputs that each flag asks for.
_FLAGS = {
    **{
        f"return_{name}": (name,)
        for name in (*outputs.SHARED, "num_input_tokens", "num_output_tokens")
        if name != "text_output"
    },
    "return_log_probs": ("cum_log_probs", "output_log_probs"),
}
# For each of these inputs, the option that it sets and its type.
_OPTIONS = {
    "top_k": ("top_k", _INT),
    "top_p": ("top_p", _FLOAT),
    "temperature": ("temperature", _FLOAT),
    "repetition_penalty": ("repetition_penalty", _FLOAT),
    "presence_penalty": ("presence_penalty", _FLOAT),
    "frequency_penalty": ("frequency_penalty", _FLOAT),
    "num_return_sequences": ("n", _INT),
    "beam_width": ("num_beams", _INT),
    "length_penalty": ("length_penalty", _FLOAT),
    # Each older name comes before the newer one, so the newer wins if both are given.
    "min_length": ("min_tokens", _INT),
    "min_tokens": ("min_tokens", _INT),
    "random_seed": ("seed", _SEED),
    "seed": ("seed", _SEED),
}
# The inputs that genloop lacks. Each is accepted only with a value that turns it off.
_UNSUPPORTED: dict[str, tuple[Tensor, tuple[object, ...]]] = {
    "return_context_logits": (inputs.FLAG, (False,)),
    "return_generation_logits": (inputs.FLAG, (False,)),
}
_GUIDE = ("guided_decoding_guide_type", "guided_decoding_guide")
INPUTS: Signature = {
    **inputs.SHARED,
    **dict.fromkeys(_FLAGS, inputs.FLAG),
    **{name: tensor for name, (_, tensor) in _OPTIONS.items()},
    "end_id": _INT,
    "pad_id": _INT,
    **{name: tensor for name, (tensor, _) in _UNSUPPORTED.items()},
    **dict.fromkeys(_GUIDE, inputs.TEXT),
}


def decode(
    tensors: Mapping[str, NDArray[Any]],
    parameters: str,
    requested: Collection[str],
    defaults: Defaults = NO_DEFAULTS,
) -> Call:
    size = min(map(len, tensors.values()), default=1)
    if not size:
        raise InvalidRequestError("the batch is empty")
    inputs.check_batch(tensors)
    rows = [
        inputs.read_values(INPUTS, {name: array[row] for name, array in tensors.items()})
        for row in range(size)
    ]
    asked: list[str] = []
    for flag, flag_outputs in _FLAGS.items():
        if any(row.get(flag) for row in rows):
            asked += flag_outputs
    control = inputs.read_control(rows[0])
    if control:
        return Call(control, _Reply(outputs.wanted(OUTPUTS, asked, requested), [(0, 0)]))
    reader = inputs.OptionReader(parameters, defaults)
    requests = [_request(row, reader) for row in rows]
    if any(request.options.logprobs is not None for request in requests):
        asked.append("logprobs")
    if any(request.options.prompt_logprobs is not None for request in requests):
        asked.append("prompt_logprobs")
    names = outputs.wanted(OUTPUTS, [*asked, *_INDICES], requested)
    scored = ("logprobs", *_FLAGS["return_log_probs"])
    indices = [(row, i) for row, request in enumerate(requests) for i in range(request.options.n)]
    requests = [inputs.fit_to_outputs(request, names, scored) for request in requests]
    return Call(requests, _Reply(names, indices))


def _request(values: inputs.Inputs, reader: inputs.OptionReader) -> Request:
    for name, (_, harmless) in _UNSUPPORTED.items():
        if name in values and values[name] not in harmless:
            raise InvalidRequestError(f"{name} = {values[name]!r:.60} is not supported")
    given = reader.given(values)
    if values.get("top_p") == 0 and "sampling_parameters" in values:
        # In this tensor 0 means unset, whereas the option of the same name would be greedy at 0.
        values = {name: value for name, value in values.items() if name != "top_p"}
    given |= {option: values[name] for name, (option, _) in _OPTIONS.items() if name in values}
    guide = [values.get(name, "") for name in _GUIDE]
    if any(guide):
        given["structured_outputs"] = from_guide(*guide)
    # TensorRT-LLM's defaults apply unless the client uses genloop's own options.
    if "sampling_parameters" not in values:
        given.setdefault("include_stop_str_in_output", True)
        given = _with_top_p(given, reader.defaults)
    request = inputs.read_request(values, given, reader, echoes=False)
    if request.options.top_k == 1:  # In TensorRT-LLM this means greedy, even among tied tokens.
        request = replace(request, options=replace(request.options, temperature=0))
    end = values.get("end_id")
    if end is not None:
        request = replace(request, end_ids=() if end == -1 else (end,))
    return request


def _with_top_p(given: dict[str, Any], defaults: Defaults) -> dict[str, Any]:
    """To TensorRT-LLM a top_p of 0 is unset, and a request without it or a top_k is greedy."""
    if given.get("top_p"):
        return given
    # The checkpoint's way of sampling replaces that default, unless the request has spelled it out.
    is_left_open = given.keys().isdisjoint(("top_k", "top_p"))
    samples_by_default = not defaults.keys().isdisjoint(("temperature", "top_k", "top_p"))
    if given.get("top_k") or (is_left_open and samples_by_default):
        return given | {"top_p": defaults.get("top_p", 1)}
    return given | {"top_p": 1, "top_k": 1}


class _Reply:
    """Sends each output as a response of its own."""

    def __init__(self, names: list[str], indices: list[tuple[int, int]]) -> None:
        self._names = names
        self._indices = indices
        """Each sequence's batch_index and sequence_index."""

    def encode(self, output: Output, is_last: bool) -> dict[str, Array]:
        return {name: self._tensor(name, output) for name in outputs.due(self._names, output)}

    def _tensor(self, name: str, output: Output) -> Array:
        # The shared outputs have no batch dimension, which is what clients expect of text_output.
        if name in outputs.ENCODERS:
            return outputs.ENCODERS[name]([output])
        if name == "output_log_probs":
            return np.array([[[token.logprob for token in output.logprobs]]], np.float32)
        if name == "cum_log_probs":
            return np.array([[output.cumulative_logprob]], np.float32)
        counts = dict(zip(_INDICES, self._indices[output.index], strict=True))
        counts |= {"num_input_tokens": output.prompt_length}
        return np.array([[counts.get(name, len(output.token_ids))]], np.int32)
