"""The tensors of Triton's vLLM backend. A response has an element for each of `n` sequences."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.device.arrays import to_host
from genloop.device.base import Array
from genloop.dialects import inputs, outputs
from genloop.dialects.defaults import NO_DEFAULTS, Defaults
from genloop.dialects.outputs import Call
from genloop.protocol.request import Output
from genloop.protocol.tensor import Signature, Tensor

MAX_BATCH = 0
OUTPUTS: Signature = {
    **outputs.SHARED,
    "cumulative_logprob": Tensor("FP32", (-1,)),
    "num_input_tokens": Tensor("UINT32"),
    "num_output_tokens": Tensor("UINT32", (-1,)),
}
_OPTIONAL = [name for name in OUTPUTS if name != "text_output"]
INPUTS: Signature = inputs.SHARED | {f"return_{name}": inputs.FLAG for name in _OPTIONAL}

_ENCODERS: outputs.Encoders = {
    **outputs.ENCODERS,
    "cumulative_logprob": lambda each: np.array([o.cumulative_logprob for o in each], np.float32),
    "num_input_tokens": lambda each: np.array([each[0].prompt_length], np.uint32),
    "num_output_tokens": lambda each: np.array([len(o.token_ids) for o in each], np.uint32),
}
_NO_IDS = np.empty(0, np.int32)


def decode(
    tensors: Mapping[str, NDArray[Any]],
    parameters: str,
    requested: Collection[str],
    defaults: Defaults = NO_DEFAULTS,
) -> Call:
    """Read a request. `parameters` is the JSON of the parameters that Triton keeps beside it."""
    values = inputs.read_values(INPUTS, tensors)
    asked = [name for name in _OPTIONAL if values.get(f"return_{name}")]
    control = inputs.read_control(values)
    if control:
        return Call(control, _Reply(outputs.wanted(OUTPUTS, asked, requested)))
    reader = inputs.OptionReader(parameters, defaults)
    request = inputs.read_request(values, reader.given(values), reader, echoes=True)
    if request.options.logprobs is not None:
        asked.append("logprobs")
    if request.options.prompt_logprobs is not None:
        asked.append("prompt_logprobs")
    names = outputs.wanted(OUTPUTS, asked, requested)
    request = inputs.fit_to_outputs(request, names, scored=("logprobs", "cumulative_logprob"))
    return Call([request], _Reply(names, request.options.n, request.streaming))


class _Reply:
    """Puts all `n` sequences in each response. Without streaming there is only one response."""

    def __init__(self, names: list[str], n: int = 1, streaming: bool = False) -> None:
        self._names = names
        self._n = n
        self._streaming = streaming
        self._others: dict[int, Output] = {}

    def encode(self, output: Output, is_last: bool) -> dict[str, Array] | None:
        each = [output] if self._n == 1 else self._with_others(output)
        if self._streaming or is_last:
            return {name: _ENCODERS[name](each) for name in outputs.due(self._names, output)}
        return None

    def _with_others(self, output: Output) -> list[Output]:
        """Return an output for every sequence: this one, and what is kept of the others."""
        blank = Output("", _NO_IDS, output.prompt_length, None)
        each = [self._others.get(index, blank) for index in range(self._n)]
        each[output.index] = output
        if self._streaming:
            kept = replace(output, text="", token_ids=_NO_IDS, logprobs=[], logits=[])
            kept.prompt_logprobs, kept.first_prompt_token = [], None
        else:
            kept = replace(output, token_ids=to_host(output.token_ids).copy())
        self._others[output.index] = kept
        return each
