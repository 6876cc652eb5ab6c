"""The node that runs each token's chosen experts: `MoE` for floats, and `QMoE` for the rest."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.export.builder import CONTRIB, Constant
from genloop.export.experts.stacks import MXFP4_BLOCK, FloatStack, Mxfp4Stack, QuantizedStack, Stack
from genloop.export.network import Network
from genloop.export.quantized.matrix import QuantizedRows, pack_nibbles
from genloop.export.rows import Array, Piece, Rows
from genloop.protocol.errors import SetupError

_INT8_ACTIVATIONS = 4
# QMoE's later inputs, by their places. Those of the down projection follow at once.
_ZERO_POINTS, _ROUTER_WEIGHTS, _GLOBAL_SCALES = 11, 14, 15


def experts_node(
    net: Network,
    x: ir.Value,
    logits: ir.Value,
    stacks: Sequence[Stack],
    biases: Sequence[ir.Value | None],
    **attributes: Any,
) -> ir.Value:
    """`stacks` and `biases` are those of the gate and up projections, then of the down one."""
    graph, on_cpu = net.graph, not net.paged
    stacks = [_for_target(net, stack) for stack in stacks]
    first = stacks[0]
    _check_sizes(first, on_cpu)
    inputs: list[ir.Value | None] = [x, logits]
    later: dict[int, ir.Value] = {}
    for index, (stack, bias) in enumerate(zip(stacks, biases, strict=True)):
        if isinstance(stack, FloatStack):
            inputs += [graph.weight(stack.name, stack.shape, stack.rows), bias]
        elif isinstance(stack, Mxfp4Stack):
            values, scales, later[_GLOBAL_SCALES + index] = _mxfp4_constants(net, stack)
            inputs += [values, scales, bias]
        else:
            levels, scales, *zero_points = _integer_constants(net, stack)
            inputs += [levels, scales, bias]
            if zero_points:
                later[_ZERO_POINTS + index] = zero_points[0]

    if isinstance(first, Mxfp4Stack):
        attributes |= {"quant_type": "fp4", "expert_weight_bits": 4, "block_size": MXFP4_BLOCK}
        attributes["weights_prepacked"] = int(on_cpu)
    elif isinstance(first, QuantizedStack):
        attributes |= {"expert_weight_bits": first.scheme.bits, "block_size": first.scheme.block}
        attributes["weights_prepacked"] = 0
        if on_cpu and net.target.quantization:
            attributes["accuracy_level"] = _INT8_ACTIVATIONS
        if on_cpu and not attributes["normalize_routing_weights"]:
            # The CPU's kernel always renormalizes, unless it is given the probabilities.
            later[_ROUTER_WEIGHTS] = graph.op("Softmax", logits)
    inputs += [later.get(place) for place in range(len(inputs), max(later, default=0) + 1)]
    kind = "MoE" if isinstance(first, FloatStack) else "QMoE"
    return graph.op(kind, *inputs, domain=CONTRIB, **attributes)


def _for_target(net: Network, stack: Stack) -> Stack:
    """The stack in a form that the device runs. Neither takes FP8, and int8 is as small."""
    if isinstance(stack, FloatStack) and net.target.quantization:
        return stack.rounded("int4" if net.target.quantization == "int4" else "int8")
    if isinstance(stack, QuantizedStack) and stack.scheme.bits == 8 and not net.paged:
        # The CPU's 8-bit kernel would round the activations, which nobody has asked for.
        return stack.expanded()
    if isinstance(stack, QuantizedStack) and stack.scheme.kind == "fp8":
        return stack.expanded().rounded("int8")
    return stack


def _check_sizes(gate_up: Stack, on_cpu: bool) -> None:
    """ONNX Runtime would refuse these sizes only in the first step."""
    hidden, size = gate_up.shape[2], gate_up.shape[1] // 2
    if isinstance(gate_up, FloatStack):
        kind, multiple = "experts", 1 if on_cpu else 16
    else:
        kind, multiple = "quantized experts", 32 if on_cpu else 64
    if hidden % multiple or size % multiple:
        raise SetupError(
            f"The hidden size is {hidden} and an expert's inner size is {size}. On this device, "
            f"{kind} need multiples of {multiple}."
        )


def _integer_constants(net: Network, stack: QuantizedStack) -> list[ir.Value]:
    """The levels, the scales, and the zero points if there are any."""
    graph, (count, rows, width) = net.graph, stack.shape
    bits, blocks = stack.scheme.bits, width // stack.scheme.block
    constants = [
        Constant(f"{stack.name}.levels", (count, rows, width * bits // 8), ir.DataType.UINT8),
        Constant(f"{stack.name}.scales", (count, rows, blocks), graph.float_type),
    ]
    if stack.scheme.has_zero_points:
        shape = (count, rows, -(-blocks * bits // 8))
        constants.append(Constant(f"{stack.name}.zero_points", shape, ir.DataType.UINT8))

    def as_stored(part: QuantizedRows) -> Sequence[Array]:
        arrays = [part.values, graph.to_float_type(stack.name, part.scales)]
        if part.zero_points is not None:
            arrays.append(pack_nibbles(part.zero_points) if bits == 4 else part.zero_points)
        return arrays

    return graph.stored_together(constants, stack.rows.map(as_stored))


def _mxfp4_constants(net: Network, stack: Mxfp4Stack) -> list[ir.Value]:
    """The CPU takes the values as the checkpoint has them. CUDA takes them `[in, out]`."""
    graph, (count, rows, width) = net.graph, stack.shape
    shape = (count, width, rows // 2) if net.paged else (count, rows, width // 2)
    memory = 4 * math.prod(shape[1:])
    values = Rows(tuple(Piece(1, memory, partial(stack.values, index)) for index in range(count)))
    if net.paged:
        values = values.map(transpose_nibbles)
    scales_shape = (count, rows, width // MXFP4_BLOCK)
    # The operator also wants a scale for each expert, which MXFP4 does not have.
    ones = np.ones(count, np.float32)
    return [
        graph.stored(f"{stack.name}.values", shape, ir.DataType.UINT8, values),
        graph.stored(f"{stack.name}.scales", scales_shape, ir.DataType.FLOAT8E8M0, stack.exponents),
        graph.stored(f"{stack.name}.ones", (count,), ir.DataType.FLOAT, lambda: ones),
    ]


def transpose_nibbles(packed: Array) -> Array:
    """Transpose a matrix of 4-bit values, which has two of a row in each byte."""
    even_rows, odd_rows = packed[::2], packed[1::2]
    result = np.empty((2 * packed.shape[1], len(even_rows)), np.uint8)
    result[::2] = (even_rows & 0x0F | odd_rows << 4).T
    result[1::2] = (even_rows >> 4 | odd_rows & 0xF0).T
    return result
