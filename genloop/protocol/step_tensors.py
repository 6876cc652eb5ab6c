"""The tensors of genloop's step model. docs/architecture.md describes them.

It answers two kinds of call. A `plan` is for the worker inside it, which samples. `input_ids` and
`spans` ask for logits, for a caller that samples for itself.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from genloop.protocol import adapters
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.manifest import DeviceKind
from genloop.protocol.step import StepPlan, StepReply
from genloop.protocol.tensor import Signature, Tensor

_BYTES = Tensor("UINT8", (-1,))

INPUTS: Signature = {
    "input_ids": Tensor("INT32", (-1,)),
    "spans": Tensor("INT32", (-1, -1)),
    "copies": Tensor("INT32", (-1, 3)),
    "describe": Tensor("BOOL"),
}
ADAPTER_INPUTS: Signature = {adapters.INPUT: Tensor("INT32", (-1,))}
RECURRENT_INPUTS: Signature = {"slots": Tensor("INT32", (-1,))}
WORKER_INPUTS: Signature = {"plan": _BYTES}
REPLY_OUTPUTS: Signature = {
    "reply": _BYTES,
    "token_ids": Tensor("INT32", (-1, -1)),
    "sampled_logits": Tensor("FP32", (-1, -1)),
}
WORKER_OUTPUTS: Signature = {**REPLY_OUTPUTS, "worker": Tensor("STRING")}

_plan_decoder = msgspec.msgpack.Decoder(StepPlan)
_reply_decoder = msgspec.msgpack.Decoder(StepReply)


def outputs(device: DeviceKind, vocabulary: int) -> Signature:
    return {
        "logits": Tensor("FP16" if device == "cuda" else "FP32", (-1, vocabulary)),
        "capacity": Tensor("STRING"),
        "seconds": Tensor("FP64"),
    }


def encode_json(value: object) -> NDArray[np.object_]:
    return np.array([msgspec.json.encode(value)], np.object_)


def encode_plan(plan: StepPlan) -> dict[str, Any]:
    return {"plan": _packed(plan)}


def decode_plan(array: NDArray[np.uint8]) -> StepPlan:
    try:
        return _plan_decoder.decode(array.data)
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"plan cannot be read: {error}") from None


def encode_reply(reply: StepReply) -> dict[str, Any]:
    """The result's arrays become tensors of their own, so that they stay on their device."""
    if not (result := reply.result):
        return {"reply": _packed(reply)}
    arrays = {"token_ids": result.device_ids, "sampled_logits": result.logits}
    plain_result = msgspec.structs.replace(result, device_ids=None, logits=None)
    plain_reply = msgspec.structs.replace(reply, result=plain_result)
    present = {name: array for name, array in arrays.items() if array is not None}
    return {"reply": _packed(plain_reply), **present}


def decode_reply(tensors: Mapping[str, Any]) -> StepReply:
    reply = _reply_decoder.decode(tensors["reply"].data)
    if reply.result:
        reply.result.device_ids = tensors.get("token_ids")
        reply.result.logits = tensors.get("sampled_logits")
    return reply


def _packed(message: object) -> NDArray[np.uint8]:
    return np.frombuffer(msgspec.msgpack.encode(message), np.uint8)
