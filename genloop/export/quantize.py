"""Rounds weights to int8, int4 or FP8, for --quantize. It needs no sample data."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir

from genloop.export.builder import Builder
from genloop.export.quantized.matrix import QuantizedMatrix, QuantizedRows, Scheme, pack_nibbles
from genloop.export.quantized.product import matrix_product
from genloop.export.rows import Array, as_fp32, as_rows
from genloop.protocol.manifest import Quantization

BLOCK = 32
WIDE_BLOCK = 128
_FP8_MAX = 448


def quantized_product(
    graph: Builder,
    x: ir.Value,
    name: str,
    shape: tuple[int, int],
    read: Callable[[], Array],
    kind: Quantization,
) -> ir.Value:
    """`x` times the transpose of the matrix that `read` gives, which is `[out, in]`."""
    on_cpu = graph.float_type == ir.DataType.FLOAT
    # A GPU's step is as long as its reads, and 8 bits lose next to nothing by having fewer scales.
    has_wide_blocks = kind == "fp8" or (
        kind == "int8" and not on_cpu and shape[1] % WIDE_BLOCK == 0
    )
    block = WIDE_BLOCK if has_wide_blocks else BLOCK
    scheme = Scheme(kind, block)

    def rounded(rows: Array) -> QuantizedRows:
        if kind == "fp8":
            return QuantizedRows(*quantize_fp8(rows))
        return QuantizedRows(*quantize(rows, scheme.bits, block))

    matrix = QuantizedMatrix(shape, scheme, as_rows(read, shape).map(rounded))
    # On the CPU, activations are rounded to 8 bits too, block by block, which makes it fast.
    return matrix_product(graph, x, name, matrix, int8_activations=on_cpu)


def quantize_fp8(matrix: Array) -> tuple[Array, Array]:
    """E4M3 values, and a scale for each block. A weight is `value * scale`."""
    blocks = _in_blocks(matrix, WIDE_BLOCK)
    # The kernels multiply in half precision, so a scale is one that bf16 holds exactly.
    scaled = np.abs(blocks)
    largest = scaled.max(axis=2, keepdims=True)
    scales = (largest / _FP8_MAX).astype(ml_dtypes.bfloat16).astype(np.float32)
    values = _to_fp8(np.divide(blocks, np.where(scales == 0, 1, scales), out=scaled))
    return values.reshape(len(matrix), -1)[:, : matrix.shape[1]], scales[..., 0]


def quantize(matrix: Array, bits: int, block: int = BLOCK) -> tuple[Array, Array]:
    """Packed levels, and a scale for each block. A weight is `(level - 2**(bits - 1)) * scale`."""
    # A block's weights are put on the middle axis, since NumPy is slow along a short last one.
    blocks = _in_blocks(matrix, block).transpose(0, 2, 1).copy()
    middle = 1 << (bits - 1)
    # There is one more level below zero than above, so the scale's sign gives it to the extreme.
    high, low = blocks.max(axis=1, keepdims=True), blocks.min(axis=1, keepdims=True)
    scales = np.where(high > -low, high, low) / -middle
    steps = blocks / np.where(scales == 0, 1, scales)
    np.clip(np.rint(steps, out=steps), -middle, middle - 1, out=steps)
    # Given these levels, the scale with the least squared error.
    squares = np.einsum("rwb,rwb->rb", steps, steps)
    scales = np.einsum("rwb,rwb->rb", blocks, steps) / np.maximum(squares, 1)
    steps += middle
    levels = steps.astype(np.uint8).transpose(0, 2, 1).reshape(len(matrix), -1)
    packed = pack_nibbles(levels) if bits == 4 else levels
    return packed.reshape(*scales.shape, -1), scales


def _in_blocks(matrix: Array, size: int) -> Array:
    values, padding = as_fp32(matrix), -matrix.shape[1] % size
    if padding:
        values = np.pad(values, [(0, 0), (0, padding)])
    return values.reshape(len(matrix), -1, size)


def _to_fp8(values: Array) -> Array:
    """The nearest E4M3 values, by a table, which is several times faster than `astype`."""
    halves = values.view("<u2")
    # The lower half matters only in whether it is zero, which tells a tie from a value above it.
    upper_halves = halves[..., 1::2] | (halves[..., ::2] != 0)
    nearest: Array = _fp8_by_upper_half().take(upper_halves, mode="wrap")
    return nearest


@functools.cache
def _fp8_by_upper_half() -> Array:
    floats = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.clip(floats, -_FP8_MAX, _FP8_MAX), ml_dtypes.float8_e4m3fn)
