"""Matrix products in half precision. CuPy's own `matmul` has no bf16."""

import cupy
import numpy as np
from cupy.cuda import cublas

from genloop.device.base import Array

# CUDA's numbers for the types.
_FP16, _BF16 = 2, 14
_ZERO, _ONE = np.zeros(1, np.float32), np.ones(1, np.float32)


def multiply(
    x: Array,
    weights: Array,
    result: Array,
    shape: tuple[int, int, int],
    accumulate: bool,
    is_bf16: bool,
) -> None:
    """Queue `result = x @ weights.T`, or `+=`. `shape` is the tokens, inputs and outputs.

    The arrays are taken as plain memory in row-major order. The sums are in fp32.
    """
    tokens, inputs, outputs = shape
    half = _BF16 if is_bf16 else _FP16
    # cuBLAS reads matrices by column, so it is asked for the transpose: `weights @ x.T`.
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(),
        *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, outputs, tokens, inputs),
        _ONE.ctypes.data,
        *(weights.data.ptr, half, inputs),
        *(x.data.ptr, half, inputs),
        (_ONE if accumulate else _ZERO).ctypes.data,
        *(result.data.ptr, half, outputs),
        *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
    )
