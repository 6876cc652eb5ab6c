"""Finds the experts' matrices, in each of the layouts that checkpoints store them in.

ONNX Runtime wants two matrices for an expert, both `[out, in]`. The first has the rows of the gate
and of the up projection in turn, and the second is the down projection.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from genloop.export.network import Network
from genloop.export.rows import Array, Piece, Rows, as_rows, stacked

MXFP4_BLOCK = 32

Shape = tuple[int, int, int]
"""Experts, outputs and inputs."""


@dataclass(frozen=True)
class FloatStack:
    """One matrix of every expert."""

    name: str
    shape: Shape
    rows: Rows[Array]
    """The first expert's rows, then the second's, and so on."""


@dataclass(frozen=True)
class Mxfp4Stack:
    """A weight is a 4-bit float, times a power of two that is shared by a block of its row."""

    name: str
    shape: Shape
    values: Callable[[int], Array]
    """Gives one expert's matrix. Of the two values in a byte, the first is the low half."""
    exponents: Rows[Array]


Stack = FloatStack | Mxfp4Stack


def find_experts(net: Network, module: str, count: int, size: int) -> tuple[Stack, Stack]:
    """They are stored as a module for each expert, or in two tensors that stack them all."""
    hidden = net.decoder.hidden
    gate_up_shape, down_shape = (count, 2 * size, hidden), (count, hidden, size)
    gate_up_name, down_name = f"{module}.gate_up_proj", f"{module}.down_proj"
    if net.stored(gate_up_name) in net.weights:
        # Each expert's gate comes before its up projection.
        halves = _split(net, gate_up_name, gate_up_shape, size)
        gate, up = stacked(halves[::2]), stacked(halves[1::2])
        down = stacked(_split(net, down_name, down_shape, hidden))
    else:
        is_mixtral = net.stored(f"{module}.0.w1.weight") in net.weights
        parts = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
        gate, up = (_gather(net, module, part, (count, size, hidden)) for part in parts[:2])
        down = _gather(net, module, parts[2], down_shape)
    return (
        FloatStack(gate_up_name, gate_up_shape, _interleaved(gate, up)),
        FloatStack(down_name, down_shape, down),
    )


def find_gpt_oss_experts(net: Network, module: str, count: int, size: int) -> tuple[Stack, Stack]:
    """gpt-oss stacks its experts, with the gate and the up projection already interleaved."""
    is_mxfp4 = net.stored(f"{module}.gate_up_proj_blocks") in net.weights
    find, hidden = _mxfp4 if is_mxfp4 else _transposed, net.decoder.hidden
    return (
        find(net, f"{module}.gate_up_proj", (count, 2 * size, hidden)),
        find(net, f"{module}.down_proj", (count, hidden, size)),
    )


def _split(net: Network, name: str, shape: Shape, rows: int) -> list[Rows[Array]]:
    """A stacked tensor as consecutive matrices, each of this many rows."""
    name = net.stored(name)
    net.weights.claim(name, shape)
    starts = range(0, shape[0] * shape[1], rows)
    return [net.weights.stacked_rows(name, start, rows) for start in starts]


def _gather(net: Network, module: str, part: str, shape: Shape) -> Rows[Array]:
    names = [net.stored(f"{module}.{expert}.{part}.weight") for expert in range(shape[0])]
    for name in names:
        net.weights.claim(name, shape[1:])
    return stacked(map(net.weights.rows, names))


def _interleaved(gate: Rows[Array], up: Rows[Array]) -> Rows[Array]:
    def read(first: Piece[Array], second: Piece[Array]) -> Array:
        return np.stack([first.read(), second.read()], axis=1).reshape(2 * first.rows, -1)

    pairs = zip(gate.pieces, up.pieces, strict=True)
    return Rows(tuple(Piece(2 * a.rows, 2 * a.memory, partial(read, a, b)) for a, b in pairs))


def _transposed(net: Network, name: str, shape: Shape) -> Stack:
    """Each expert's matrix is stored `[in, out]`."""
    count, rows, width = shape
    matrices = _split(net, name, (count, width, rows), width)
    whole = (as_rows(partial(lambda read: read().T, it), (rows, width)) for it in matrices)
    return FloatStack(name, shape, stacked(whole))


def _mxfp4(net: Network, name: str, shape: Shape) -> Stack:
    count, rows, width = shape
    weights, blocks = net.weights, -(-width // MXFP4_BLOCK)
    values, exponents = net.stored(f"{name}_blocks"), net.stored(f"{name}_scales")
    weights.claim_packed(
        values, (count, rows, blocks, MXFP4_BLOCK // 2), "U8", count * rows * width
    )
    weights.claim_packed(exponents, (count, rows, blocks), "U8", 0)

    def read(expert: int) -> Array:
        return weights.stacked_rows(values, expert * rows, rows)().reshape(rows, -1)

    return Mxfp4Stack(name, shape, read, weights.rows(exponents))
