"""AWQ and GPTQ, which store a column for each output, with several levels in an int32.

| Tensor | AWQ | GPTQ |
|---|---|---|
| qweight | [inputs, outputs / 8] | [inputs * bits / 32, outputs] |
| qzeros | [groups, outputs / 8] | [groups, outputs * bits / 32] |
| scales | [groups, outputs] | [groups, outputs] |

GPTQ fills an int32 in order, from its lowest bits. AWQ puts the even outputs before the odd ones.
"""

from collections.abc import Callable

import numpy as np

from genloop.export.quantized.config import StoredFormat
from genloop.export.quantized.matrix import QuantizedMatrix, QuantizedRows, Scheme, unpack_nibbles
from genloop.export.quantized.module import StoredModule, reordered
from genloop.export.rows import Array, Piece, Rows

# Which of eight outputs each nibble of AWQ's int32 holds.
_AWQ_OUTPUTS = np.array([0, 2, 4, 6, 1, 3, 5, 7])
_LOW_NIBBLES = np.uint32(0x0F0F0F0F)
# How many times its stored size a matrix takes while it is transposed.
_WORKING_COPIES = 4


def read_awq(module: StoredModule, stored: StoredFormat) -> QuantizedMatrix:
    weights, words = module.weights, module.rows // 8
    group, groups = _groups(module, stored)
    levels = module.claim_matrix("qweight", (module.width, words), "I32")
    zeros = module.claim("qzeros", (groups, words), ("I32",))

    def zero_points() -> Array:
        nibbles = unpack_nibbles(weights.read(zeros).view(np.uint8)).reshape(groups, words, 8)
        return nibbles[..., np.argsort(_AWQ_OUTPUTS)].reshape(groups, -1)

    return _matrix(module, 4, group, lambda: _awq_rows(weights.read(levels)), zero_points)


def read_gptq(module: StoredModule, stored: StoredFormat) -> QuantizedMatrix:
    weights, bits = module.weights, module.packed_bits("qweight", axis=0)
    group, groups = _groups(module, stored)
    levels = module.claim_matrix("qweight", (module.width * bits // 32, module.rows), "I32")
    zeros = module.claim("qzeros", (groups, module.rows * bits // 32), ("I32",))
    # AutoGPTQ saves a bias of zeros for a layer that has none.
    if module.has("bias") and not weights.read(module.tensor("bias")).any():
        weights.leave_out(module.tensor("bias"))

    def zero_points() -> Array:
        words = weights.read(zeros).view(np.uint32)
        if stored.zero_points_less_one:
            # The ones are added to the whole word, as GPTQModel subtracts them. A zero point of 0
            # has borrowed from its neighbour, and the carry gives that back.
            words += np.uint32(0x11111111 if bits == 4 else 0x01010101)
        return unpack_nibbles(words.view(np.uint8)) if bits == 4 else words.view(np.uint8)

    def values() -> Array:
        return np.ascontiguousarray(weights.read(levels).T).view(np.uint8)

    return _matrix(module, bits, group, values, zero_points)


def _groups(module: StoredModule, stored: StoredFormat) -> tuple[int, int]:
    """The size of a group, and how many a row has. A layer may differ from the config in them."""
    count = max([1, *module.shape("scales")[:1]])
    if stored.group > 0 and -(-module.width // stored.group) == count:
        return stored.group, count
    if module.width % count:
        module.refuse(f"its {count} groups do not divide a row of {module.width}")
    return module.width // count, count


def _matrix(
    module: StoredModule,
    bits: int,
    group: int,
    values: Callable[[], Array],
    zero_points: Callable[[], Array],
) -> QuantizedMatrix:
    """`values` gives a row for each output, and `zero_points` a row for each group."""
    scales = module.claim("scales", (-(-module.width // group), module.rows))
    order = module.column_order("g_idx", group)
    # Symmetric ones are left out, which the fused kernels need for 8 bits.
    has_zero_points = bool(np.any(zero_points() != 1 << (bits - 1)))
    scheme = Scheme(
        "int4" if bits == 4 else "int8",
        module.block_within(group),
        has_zero_points,
        None if order is None else tuple(order.tolist()),
    )

    def read() -> QuantizedRows:
        return QuantizedRows(
            reordered(values(), bits, order),
            module.by_block(module.weights.read(scales).T, group),
            module.by_block(zero_points().T, group) if has_zero_points else None,
        )

    # Any range of outputs is spread over the whole tensor, so the matrix is one piece.
    memory = _WORKING_COPIES * module.rows * module.width * bits // 8
    rows = Rows((Piece(module.rows, memory, read),))
    return QuantizedMatrix((module.rows, module.width), scheme, rows)


def _awq_rows(qweight: Array) -> Array:
    """A row of bytes for each output. A byte has the levels of an even input and of the next."""
    even, odd = qweight.view(np.uint32)[::2], qweight.view(np.uint32)[1::2]
    pairs, words = even.shape
    rows = np.empty((words, 8, pairs), np.uint8)
    for half in range(2):
        # Each byte of this word pairs the two inputs' nibbles from that half of the same byte.
        paired = even >> 4 * half & _LOW_NIBBLES | (odd >> 4 * half & _LOW_NIBBLES) << 4
        by_byte = np.ascontiguousarray(paired.T).view(np.uint8).reshape(words, pairs, 4)
        for byte, output in enumerate(_AWQ_OUTPUTS[half::2]):
            rows[:, output] = by_byte[..., byte]
    return rows.reshape(8 * words, pairs)
