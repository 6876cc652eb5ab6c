"""Matrix products in half precision.

CuPy's `matmul` has no bf16, and its bindings of cuBLAS refuse to be captured in a CUDA graph. So
this calls the library itself.
"""

import ctypes
import weakref
from ctypes import c_size_t, c_void_p

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from genloop.device.base import Array
from genloop.device.cuda import CudaDevice

# The library's numbers for its options.
_FP16, _BF16 = 2, 14
_AS_IT_IS, _TRANSPOSED = 0, 1
_SUMS_IN_FP32 = 68
_DEFAULT_ALGORITHM = -1

_WORKSPACE_BYTES = 32 << 20
"""What NVIDIA advises for Hopper. Without one of its own, a captured product would allocate it."""
_ZERO, _ONE = ctypes.c_float(0), ctypes.c_float(1)


class Cublas:
    """Queues products on the device's stream."""

    def __init__(self, device: CudaDevice, is_bf16: bool) -> None:
        self._half = _BF16 if is_bf16 else _FP16
        self._library = library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = handle = c_void_p()
        self._workspace = device.empty((_WORKSPACE_BYTES,), np.uint8)
        _check(library.cublasCreate_v2(ctypes.byref(handle)))
        weakref.finalize(self, library.cublasDestroy_v2, handle).atexit = False
        _check(library.cublasSetStream_v2(handle, c_void_p(device.stream.ptr)))
        workspace = _address(self._workspace), c_size_t(_WORKSPACE_BYTES)
        _check(library.cublasSetWorkspace_v2(handle, *workspace))

    def multiply(
        self, x: Array, weights: Array, result: Array, shape: tuple[int, int, int], accumulate: bool
    ) -> None:
        """Queue `result = x @ weights.T`, or `+=`. `shape` is the tokens, inputs and outputs.

        The arrays are taken as plain memory in row-major order.
        """
        tokens, inputs, outputs = map(int, shape)
        # cuBLAS reads matrices by column, so it is asked for the transpose: `weights @ x.T`.
        status = self._library.cublasGemmEx(
            *(self._handle, _TRANSPOSED, _AS_IT_IS, outputs, tokens, inputs),
            ctypes.byref(_ONE),
            *(_address(weights), self._half, inputs),
            *(_address(x), self._half, inputs),
            ctypes.byref(_ONE if accumulate else _ZERO),
            *(_address(result), self._half, outputs),
            *(_SUMS_IN_FP32, _DEFAULT_ALGORITHM),
        )
        _check(status)


def _address(array: Array) -> c_void_p:
    return c_void_p(array.data.ptr)


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"A cuBLAS call failed with the status {status}")
