"""The operators that multiply by a quantized matrix without expanding it in memory."""

import numpy as np
import onnx_ir as ir

from genloop.export.builder import CONTRIB, Builder, Constant
from genloop.export.quantized.matrix import QuantizedMatrix, QuantizedRows, pack_nibbles
from genloop.export.rows import Array
from genloop.protocol.manifest import Target

_INT8_ACTIVATIONS = 4


def is_expanded(bits: int, target: Target) -> bool:
    """Whether a checkpoint's weights of this many bits are exported as floats.

    The standard graph has no quantized operators. The CPU has none for FP8, and for int8 one that
    is several times slower than floats unless it may round the activations.
    """
    return target.standard or (target.device == "cpu" and bits == 8)


def matrix_product(
    graph: Builder, x: ir.Value, name: str, matrix: QuantizedMatrix, int8_activations: bool = False
) -> ir.Value:
    """`x` times the transpose of `matrix`. Only the CPU has `int8_activations`."""
    if matrix.scheme.column_order:
        order = np.array(matrix.scheme.column_order, np.int32)
        indices = graph.stored(f"{name}.order", order.shape, ir.DataType.INT32, lambda: order)
        x = graph.op("Gather", x, indices, axis=-1)
    if matrix.scheme.kind == "fp8":
        return _fp8_product(graph, x, name, matrix)
    return _integer_product(graph, x, name, matrix, int8_activations)


def _fp8_product(graph: Builder, x: ir.Value, name: str, matrix: QuantizedMatrix) -> ir.Value:
    (rows, width), block = matrix.shape, matrix.scheme.block
    constants = [
        Constant(f"{name}.values", (rows, width), ir.DataType.FLOAT8E4M3FN),
        Constant(f"{name}.scales", (rows, -(-width // block)), ir.DataType.FLOAT),
    ]
    inputs = graph.stored_together(constants, matrix.rows.map(lambda part: part[:2]))
    return graph.op("MatMulBlockQuantizedFp8Weight", x, *inputs, domain=CONTRIB, block_size=block)


def _integer_product(
    graph: Builder, x: ir.Value, name: str, matrix: QuantizedMatrix, int8_activations: bool
) -> ir.Value:
    (rows, width), block, bits = matrix.shape, matrix.scheme.block, matrix.scheme.bits
    blocks = -(-width // block)
    constants = [
        Constant(f"{name}.levels", (rows, blocks, block * bits // 8), ir.DataType.UINT8),
        Constant(f"{name}.scales", (rows, blocks), graph.float_type),
    ]
    if matrix.scheme.has_zero_points:
        shape = (rows, -(-blocks * bits // 8))
        constants.append(Constant(f"{name}.zero_points", shape, ir.DataType.UINT8))

    def as_stored(part: QuantizedRows) -> list[Array]:
        arrays = [part.values, graph.to_float_type(f"{name}.scales", part.scales)]
        if part.zero_points is not None:
            arrays.append(pack_nibbles(part.zero_points) if bits == 4 else part.zero_points)
        return arrays

    inputs = graph.stored_together(constants, matrix.rows.map(as_stored))
    attributes = {"K": width, "N": rows, "bits": bits, "block_size": block}
    if int8_activations:
        attributes["accuracy_level"] = _INT8_ACTIVATIONS
    return graph.op("MatMulNBits", x, *inputs, domain=CONTRIB, **attributes)
