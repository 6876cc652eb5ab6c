"""Triton's gRPC requests and responses, from and to Python values."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from genloop.protocol.tensor import NUMPY_TYPES, Signature

_LENGTH = struct.Struct("<I")
# The numbers that the clients ask for, all of four bytes.
_FORMATS = {"INT32": "i", "UINT32": "I"}


def infer_request(
    model: str, signature: Signature, inputs: Mapping[str, Any], outputs: Iterable[str]
) -> Any:
    """A batch of one, where the signature has a batch dimension."""
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, values in inputs.items():
        dtype, dims = signature[name]
        array = np.asarray(values, NUMPY_TYPES[dtype])
        shape = [*[1] * (len(dims) - 1), len(values)]
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=shape)
        is_text = array.dtype == np.object_
        data = serialize_byte_tensor(array).item() if is_text else array.tobytes()
        request.raw_input_contents.append(data)
    for name in outputs:
        request.outputs.add(name=name)
    return request


def output_values(response: Any) -> dict[str, Any]:
    """Each output of a response as a flat sequence, by name.

    This runs for every chunk, and is several times as fast as tritonclient's `as_numpy`.
    """
    values: dict[str, Any] = {}
    for output, data in zip(response.outputs, response.raw_output_contents, strict=True):
        datatype = output.datatype
        if datatype == "BYTES":
            values[output.name] = _strings(data)
        else:
            values[output.name] = struct.unpack(f"<{len(data) // 4}{_FORMATS[datatype]}", data)
    return values


def _strings(data: bytes) -> list[bytes]:
    """The elements of a BYTES tensor, each of which follows its length."""
    if int.from_bytes(data[:4], "little") == len(data) - 4:
        return [data[4:]]  # Nearly every tensor has one element.
    strings = []
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(data[start:end])
    return strings
