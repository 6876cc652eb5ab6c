"""Finds the experts' matrices, in each of the layouts that checkpoints store them in.

ONNX Runtime wants two matrices for an expert, both `[out, in]`. The first has the rows of the gate
and of the up projection in turn, and the second is the down projection.
"""

import numpy as np

from genloop.export.experts.stacks import (
    MXFP4_BLOCK,
    FloatStack,
    Mxfp4Stack,
    QuantizedStack,
    Shape,
    Stack,
    in_scheme,
    interleaved,
    interleaved_levels,
    shared_scheme,
)
from genloop.export.network import Network
from genloop.export.rows import Array, Rows, as_rows, stacked


def find_experts(
    net: Network, module: str, count: int, size: int, parts: tuple[str, str, str]
) -> tuple[Stack, Stack]:
    """They are stored in two tensors that stack them all, or each as modules named `parts`."""
    hidden = net.decoder.hidden
    gate_up = f"{module}.gate_up_proj", (count, 2 * size, hidden)
    down = f"{module}.down_proj", (count, hidden, size)
    if net.stored(gate_up[0]) in net.weights:
        # Each expert's gate comes before its up projection.
        halves = _split(net, *gate_up, size)
        return (
            FloatStack(*gate_up, interleaved(stacked(halves[::2]), stacked(halves[1::2]))),
            FloatStack(*down, stacked(_split(net, *down, hidden))),
        )

    modules = [[f"{module}.{expert}.{part}" for expert in range(count)] for part in parts]
    by_part = list(zip(modules, [(size, hidden), (size, hidden), (hidden, size)], strict=True))
    quantized = [[net.quantized(name, shape) for name in names] for names, shape in by_part]
    if not any(map(any, quantized)):
        gates, ups, downs = (_gather(net, names, shape) for names, shape in by_part)
        return FloatStack(*gate_up, interleaved(gates, ups)), FloatStack(*down, downs)

    scheme = shared_scheme(module, [matrix for part in quantized for matrix in part])
    levels = [stacked(in_scheme(matrix, scheme) for matrix in part if matrix) for part in quantized]
    return (
        QuantizedStack(*gate_up, scheme, interleaved_levels(levels[0], levels[1])),
        QuantizedStack(*down, scheme, levels[2]),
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


def _gather(net: Network, modules: list[str], shape: tuple[int, int]) -> Rows[Array]:
    names = [net.stored(f"{module}.weight") for module in modules]
    for name in names:
        net.weights.claim(name, shape)
    return stacked(map(net.weights.rows, names))


def _transposed(net: Network, name: str, shape: Shape) -> Stack:
    """Each expert's matrix is stored `[in, out]`."""
    count, rows, width = shape
    matrices = _split(net, name, (count, width, rows), width)
    # A row of the result is spread over the whole matrix, so an expert is one piece.
    whole = stacked(as_rows(matrix.__call__, (rows, width)) for matrix in matrices)
    return FloatStack(name, shape, whole.map(np.transpose))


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
