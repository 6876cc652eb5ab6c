"""Weights in 8 or 4 bits, as ONNX Runtime's MatMulNBits takes them. It needs no sample data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.export.builder import CONTRIB, Builder

BLOCK = 32
# On the CPU, activations are rounded to 8 bits too, block by block, which makes it fast.
_INT8_ACTIVATIONS = 4
_ROWS_AT_ONCE = 1024


def quantized_product(
    graph: Builder,
    x: ir.Value,
    name: str,
    shape: tuple[int, int],
    read: Callable[[], NDArray[Any]],
    bits: int,
) -> ir.Value:
    """`x` times the transpose of the matrix that `read` gives, which is `[out, in]`."""
    rows, width = shape
    blocks = -(-width // BLOCK)
    made: dict[str, NDArray[Any]] = {}

    def part(kind: str) -> NDArray[Any]:
        if kind not in made:
            matrix = read()
            pieces = (matrix[i : i + _ROWS_AT_ONCE] for i in range(0, rows, _ROWS_AT_ONCE))
            results = zip(*(quantize(piece, bits) for piece in pieces), strict=True)
            made.update(zip(("levels", "scales"), map(np.concatenate, results), strict=True))
        return made.pop(kind)

    levels = graph.bytes(
        f"{name}.levels", (rows, blocks, BLOCK * bits // 8), lambda: part("levels")
    )
    scales = graph.weight(f"{name}.scales", (rows, blocks), lambda: part("scales"))
    on_cpu = {"accuracy_level": _INT8_ACTIVATIONS} if graph.float_type == ir.DataType.FLOAT else {}
    sizes = {"K": width, "N": rows, "bits": bits, "block_size": BLOCK}
    return graph.op("MatMulNBits", x, levels, scales, domain=CONTRIB, **sizes, **on_cpu)


def quantize(matrix: NDArray[Any], bits: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Packed levels, and a scale for each block. A weight is `(level - 2**(bits - 1)) * scale`."""
    padded = np.pad(np.asarray(matrix, np.float32), ((0, 0), (0, -matrix.shape[1] % BLOCK)))
    blocks, middle = padded.reshape(len(matrix), -1, BLOCK), 1 << (bits - 1)
    # There is one more level below zero than above, so the scale's sign gives it to the extreme.
    high, low = blocks.max(axis=2, keepdims=True), blocks.min(axis=2, keepdims=True)
    scales = np.where(high > -low, high, low) / -middle
    steps = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)), -middle, middle - 1)
    # Given these levels, the scale with the least squared error.
    scales = (blocks * steps).sum(axis=2) / np.maximum((steps * steps).sum(axis=2), 1)
    levels = (steps + middle).astype(np.uint8)
    return (levels[..., ::2] | levels[..., 1::2] << 4 if bits == 4 else levels), scales
