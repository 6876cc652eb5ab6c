"""The output tensors that both dialects share, and the interface through which they answer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from genloop.device.arrays import to_host, working_on
from genloop.device.base import Array
from genloop.dialects.inputs import IDS, STRINGS, Control
from genloop.protocol.request import Logprob, Output, Request
from genloop.protocol.tensor import Signature, Tensor

MID_STREAM = "None"
"""The finish reason of a sequence that has not ended."""

SHARED: Signature = {
    "text_output": STRINGS,
    "finish_reason": STRINGS,
    "token_ids": IDS,
    "logprobs": STRINGS,
    "logits": Tensor("FP32", (-1, -1)),
    "prompt_logprobs": STRINGS,
    "first_prompt_token": STRINGS,
    "num_cached_tokens": IDS,
    "transcript": STRINGS,
}

Encoders = Mapping[str, Callable[[Sequence[Output]], Array]]


class Reply(Protocol):
    """Encodes the responses to one request."""

    def encode(self, output: Output, is_last: bool) -> dict[str, Array] | None:
        """Return the tensors for `output`, or None if it is held back for a later response."""


class Call(NamedTuple):
    """What a client has asked for, and how to answer."""

    action: list[Request] | Control
    reply: Reply


def wanted(signature: Signature, asked: Collection[str], requested: Collection[str]) -> list[str]:
    """Return the names of the outputs to send.

    `requested` is Triton's list of outputs, which holds all of them if the client listed none. So
    an optional output must also be in `asked`, which comes from the request's flags.

    The result is never empty, because most gRPC clients cannot see a response that has no data.
    """
    # If text_output is not requested, the client has listed its outputs itself, and gets them all.
    names = ("text_output", *asked) if "text_output" in requested else signature
    return [name for name in dict.fromkeys(names) if name in requested]


def due(names: list[str], output: Output) -> list[str]:
    """Those of the wanted outputs that go in the response for `output`.

    Each tensor costs time in every response, so `num_cached_tokens` waits for a sequence's last.
    """
    if output.finish_reason or "num_cached_tokens" not in names:
        return names
    return [name for name in names if name != "num_cached_tokens"] or names


def _strings(texts: Sequence[str | bytes]) -> NDArray[np.object_]:
    return np.array([t.encode() if isinstance(t, str) else t for t in texts], np.object_)


def _token_ids(outputs: Sequence[Output]) -> Array:
    runs = [output.token_ids for output in outputs if len(output.token_ids)]
    if len(runs) == 1:
        return runs[0]
    return np.concatenate([np.empty(0, np.int32), *map(to_host, runs)])


def _logits(outputs: Sequence[Output]) -> Array:
    rows = [row for output in outputs for row in output.logits]
    if not rows:
        return np.empty((0, 0), np.float32)
    with working_on(rows[0]) as xp:
        return rows[0][None] if len(rows) == 1 else xp.stack(rows)


def _logprobs(tokens: Sequence[Logprob | None]) -> bytes:
    """Encode logprobs as vLLM's JSON, in which the chosen token is each position's first key."""
    return msgspec.json.encode([chosen and _position(chosen) for chosen in tokens])


def _position(chosen: Logprob) -> dict[int, object]:
    return {each.token_id: _entry(each) for each in (chosen, *chosen.top)}


def _first_prompt_token(output: Output) -> bytes:
    return _logprobs([output.first_prompt_token] if output.first_prompt_token else [])


def _entry(token: Logprob) -> dict[str, object]:
    entry = {"logprob": token.logprob, "rank": token.rank, "decoded_token": token.text}
    return entry if token.bytes is None else {**entry, "bytes": list(token.bytes)}


ENCODERS: Encoders = {
    "text_output": lambda outputs: _strings([output.text for output in outputs]),
    "finish_reason": lambda outputs: _strings([o.finish_reason or MID_STREAM for o in outputs]),
    "token_ids": _token_ids,
    "logprobs": lambda outputs: _strings([_logprobs(output.logprobs) for output in outputs]),
    "logits": _logits,
    "prompt_logprobs": lambda outputs: _strings([_logprobs(o.prompt_logprobs) for o in outputs]),
    "first_prompt_token": lambda outputs: _strings([*map(_first_prompt_token, outputs)]),
    "transcript": lambda outputs: _strings([msgspec.json.encode(o.transcript) for o in outputs]),
    "num_cached_tokens": lambda outputs: np.array([o.num_cached_tokens for o in outputs], np.int32),
}
