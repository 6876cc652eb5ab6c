"""Triton's gRPC request, from Python values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from genloop.wire.tensor import NUMPY_TYPES, Signature


def infer_request(
    model: str, signature: Signature, inputs: Mapping[str, list[Any]], outputs: Iterable[str]
) -> Any:
    """A batch of one, where the signature has a batch dimension."""
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, values in inputs.items():
        dtype, dims = signature[name]
        array = np.array(values, NUMPY_TYPES[dtype])
        shape = [*[1] * (len(dims) - 1), len(values)]
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=shape)
        is_text = array.dtype == np.object_
        data = serialize_byte_tensor(array).item() if is_text else array.tobytes()
        request.raw_input_contents.append(data)
    for name in outputs:
        request.outputs.add(name=name)
    return request
