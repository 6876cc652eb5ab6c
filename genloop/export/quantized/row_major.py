"""FP8 and compressed-tensors, which store a row for each output.

The weights are E4M3 or int8 in `weight`, or unsigned levels that fill the int32s of `weight_packed`
from their lowest bits. A scale is for the whole matrix, a row, a group in a row, or a block.
"""

import math

import numpy as np

from genloop.export.quantized.config import StoredFormat
from genloop.export.quantized.matrix import QuantizedMatrix, QuantizedRows, Scheme
from genloop.export.quantized.module import StoredModule, reordered
from genloop.export.rows import Array, in_ranges
from genloop.export.weights import FLOATS
from genloop.protocol.manifest import Quantization

_ZERO_POINTS = "weight_zero_point"


def read_row_major(module: StoredModule, stored: StoredFormat) -> QuantizedMatrix:
    weights = module.weights
    kind, values = _claim_values(module)
    bits = 4 if kind == "int4" else 8
    # Despite its name, weight_scale_inv is what the weights are multiplied by.
    part = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    height, group = _area_of_a_scale(module, part, stored)
    scales = module.claim(part, module.shape(part), (*FLOATS, "F8_E8M0"))
    zero_points = _claim_zero_points(module, kind, module.shape(part))
    order = module.column_order("weight_g_idx", group)
    columns = None if order is None else tuple(order.tolist())
    scheme = Scheme(kind, module.block_within(group), bool(zero_points), columns)

    def grid_rows(name: str, rows: Array) -> Array:
        """These rows of a tensor of scales or zero points, which may have fewer than two axes."""
        if len(weights.shape(name)) < 2:
            return weights.read(name).reshape(-1, 1).take(rows, axis=0)
        first, last = int(rows[0]), int(rows[-1])
        return weights.read_rows(name, first, last + 1).take(rows - first, axis=0)

    def unsigned_zero_points(name: str, rows: Array) -> Array:
        if weights.dtype(name) == "I8":
            return (grid_rows(name, rows).astype(np.int16) + (1 << (bits - 1))).astype(np.uint8)
        # Consecutive rows share an int32.
        words, places = np.divmod(rows, 32 // bits)
        packed = grid_rows(name, words).view(np.uint32)
        shifted = packed >> (places[:, None] * bits)
        return np.asarray(shifted & ((1 << bits) - 1), np.uint8)

    def read(start: int, stop: int) -> QuantizedRows:
        levels = weights.read_rows(values, start, stop)
        if levels.dtype == np.int8:
            levels = levels.view(np.uint8) ^ 0x80  # This adds the middle level.
        elif levels.dtype == np.int32:
            levels = levels.view(np.uint8)
        rows = np.arange(start, stop) // height
        result = QuantizedRows(
            reordered(levels, bits, order),
            module.by_block(grid_rows(scales, rows).astype(np.float32), group),
        )
        if not zero_points:
            return result
        by_group = unsigned_zero_points(zero_points, rows)
        return result._replace(zero_points=module.by_block(by_group, group))

    shape = (module.rows, module.width)
    return QuantizedMatrix(shape, scheme, in_ranges(*shape, read))


def _claim_values(module: StoredModule) -> tuple[Quantization, str]:
    if module.has("weight_packed"):
        bits = module.packed_bits("weight_packed", axis=1)
        module.weights.leave_out(module.tensor("weight_shape"))
        shape = (module.rows, module.width * bits // 32)
        return "int4" if bits == 4 else "int8", module.claim_matrix("weight_packed", shape, "I32")
    dtype = module.weights.dtype(module.tensor("weight"))
    if dtype not in ("I8", "F8_E4M3"):
        module.refuse(f"its weights are {dtype}, and not I8 or F8_E4M3")
    name = module.claim_matrix("weight", (module.rows, module.width), dtype)
    return "int8" if dtype == "I8" else "fp8", name


def _area_of_a_scale(module: StoredModule, part: str, stored: StoredFormat) -> tuple[int, int]:
    """How many rows and columns share a scale."""
    shape, rows, width = module.shape(part), module.rows, module.width
    if math.prod(shape) == 1:
        return rows, width
    if stored.block and min(stored.block) > 0:
        height, group = stored.block
        if shape == (-(-rows // height), -(-width // group)):
            return height, group
    if shape == (rows,):
        return 1, width
    if len(shape) == 2 and shape[0] == rows and shape[1] and width % shape[1] == 0:
        return 1, width // shape[1]
    module.refuse(f"{part} has shape {shape}, which does not fit a matrix of {(rows, width)}")


def _claim_zero_points(
    module: StoredModule, kind: Quantization, grid: tuple[int, ...]
) -> str | None:
    """The name of the zero points, unless they are symmetric. `grid` is the scales' shape."""
    if not module.has(_ZERO_POINTS):
        return None
    name, weights = module.tensor(_ZERO_POINTS), module.weights
    if kind != "fp8" and weights.dtype(name) == "I32" and len(grid) == 2:
        per_word = 8 if kind == "int4" else 4
        return module.claim(_ZERO_POINTS, (-(-grid[0] // per_word), grid[1]), ("I32",))
    module.claim(_ZERO_POINTS, grid, (*FLOATS, "I8", "F8_E4M3"))
    if not weights.read(name).any():
        return None
    if kind == "fp8" or weights.dtype(name) != "I8":
        module.refuse("its zero points are floats, which no kernel takes")
    return name
