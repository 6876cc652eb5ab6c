"""Between Triton's tensors and arrays, without moving either."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from genloop.device.base import Array


def to_arrays(tensors: Iterable[Any]) -> dict[str, Array]:
    """NumPy arrays for tensors on the host, CuPy arrays for those on a GPU.

    The server frees a device tensor with its last reference, whatever is queued on a stream:
    finish reading the array before dropping it.
    """
    return {tensor.name(): _to_array(tensor) for tensor in tensors}


def to_tensors(arrays: Mapping[str, Array]) -> list[Any]:
    """Device arrays must be contiguous and complete, and stay untouched until they are sent."""
    return [_to_tensor(name, array) for name, array in arrays.items()]


def _to_array(tensor: Any) -> Array:
    # Where a tensor lives is the server's choice, call by call.
    if tensor.is_cpu():
        return tensor.as_numpy()
    from genloop.device.cuda import from_capsule

    return from_capsule(tensor.to_dlpack())


def _to_tensor(name: str, array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return pb_utils.Tensor(name, array)  # Through DLPack, a NumPy array kills the stub.
    if not array.size:
        return pb_utils.Tensor(name, np.empty(array.shape, array.dtype))  # No buffer to share.
    if not array.flags.c_contiguous:
        raise ValueError(f"{name} is strided, and Triton would copy it as if it were dense")
    # Given the array and not its capsule, Triton would wait for the GPU while holding the GIL.
    return pb_utils.Tensor.from_dlpack(name, array.__dlpack__(stream=-1))
