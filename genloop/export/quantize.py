"""Weights in int8, int4 or FP8, as ONNX Runtime's operators take them. It needs no sample data."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.export.builder import CONTRIB, Builder
from genloop.protocol.manifest import Quantization

Matrix = NDArray[Any]

BLOCK = 32
FP8_BLOCK = 128
_FP8_MAX = 448
# On the CPU, activations are rounded to 8 bits too, block by block, which makes it fast.
_INT8_ACTIVATIONS = 4
_ROWS_AT_ONCE = 128


def quantized_product(
    graph: Builder,
    x: ir.Value,
    name: str,
    shape: tuple[int, int],
    read: Callable[[], Matrix],
    kind: Quantization,
) -> ir.Value:
    """`x` times the transpose of the matrix that `read` gives, which is `[out, in]`."""
    rows, width = shape
    if kind == "fp8":
        read_values, read_scales = _readers(read, quantize_fp8)
        values = graph.stored(f"{name}.values", shape, ir.DataType.FLOAT8E4M3FN, read_values)
        blocks = -(-width // FP8_BLOCK)
        scales = graph.stored(f"{name}.scales", (rows, blocks), ir.DataType.FLOAT, read_scales)
        operator = "MatMulBlockQuantizedFp8Weight"
        return graph.op(operator, x, values, scales, domain=CONTRIB, block_size=FP8_BLOCK)

    bits, blocks = int(kind.removeprefix("int")), -(-width // BLOCK)
    read_levels, read_scales = _readers(read, functools.partial(quantize, bits=bits))
    packed_shape = (rows, blocks, BLOCK * bits // 8)
    levels = graph.stored(f"{name}.levels", packed_shape, ir.DataType.UINT8, read_levels)
    scales = graph.weight(f"{name}.scales", (rows, blocks), read_scales)
    sizes = {"K": width, "N": rows, "bits": bits, "block_size": BLOCK}
    on_cpu = {"accuracy_level": _INT8_ACTIVATIONS} if graph.float_type == ir.DataType.FLOAT else {}
    return graph.op("MatMulNBits", x, levels, scales, domain=CONTRIB, **sizes, **on_cpu)


def _readers(
    read: Callable[[], Matrix], quantizer: Callable[[Matrix], tuple[Matrix, Matrix]]
) -> list[Callable[[], Matrix]]:
    """A reader for each of a quantizer's two results. The work is done once, by the first."""
    made: dict[int, Matrix] = {}

    def part(index: int) -> Matrix:
        if index not in made:
            matrix = read()
            pieces = (matrix[i : i + _ROWS_AT_ONCE] for i in range(0, len(matrix), _ROWS_AT_ONCE))
            with ThreadPoolExecutor() as threads:
                results = zip(*threads.map(quantizer, pieces), strict=True)
            made.update(enumerate(map(np.concatenate, results)))
        return made.pop(index)

    return [functools.partial(part, index) for index in range(2)]


def _in_blocks(matrix: Matrix, size: int) -> NDArray[np.float32]:
    padded = np.pad(np.asarray(matrix, np.float32), ((0, 0), (0, -matrix.shape[1] % size)))
    return padded.reshape(len(matrix), -1, size)


def quantize_fp8(matrix: Matrix) -> tuple[Matrix, NDArray[np.float32]]:
    """E4M3 values, and a scale for each block. A weight is `value * scale`."""
    blocks = _in_blocks(matrix, FP8_BLOCK)
    # The kernels multiply in half precision, so a scale is one that bf16 holds exactly.
    largest = np.abs(blocks).max(axis=2, keepdims=True)
    scales = (largest / _FP8_MAX).astype(ml_dtypes.bfloat16).astype(np.float32)
    values = np.clip(blocks / np.where(scales == 0, 1, scales), -_FP8_MAX, _FP8_MAX)
    unpadded = values.reshape(len(matrix), -1)[:, : matrix.shape[1]]
    return unpadded.astype(ml_dtypes.float8_e4m3fn), scales[..., 0]


def quantize(matrix: NDArray[Any], bits: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Packed levels, and a scale for each block. A weight is `(level - 2**(bits - 1)) * scale`."""
    blocks, middle = _in_blocks(matrix, BLOCK), 1 << (bits - 1)
    # There is one more level below zero than above, so the scale's sign gives it to the extreme.
    high, low = blocks.max(axis=2, keepdims=True), blocks.min(axis=2, keepdims=True)
    scales = np.where(high > -low, high, low) / -middle
    steps = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)), -middle, middle - 1)
    # Given these levels, the scale with the least squared error.
    scales = (blocks * steps).sum(axis=2) / np.maximum((steps * steps).sum(axis=2), 1)
    levels = (steps + middle).astype(np.uint8)
    return (levels[..., ::2] | levels[..., 1::2] << 4 if bits == 4 else levels), scales
