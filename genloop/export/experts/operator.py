"""The node that runs each token's chosen experts: `MoE` for floats, and `QMoE` for the rest."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.export.builder import CONTRIB, Constant
from genloop.export.experts.layouts import MXFP4_BLOCK, FloatStack, Mxfp4Stack, Stack
from genloop.export.network import Network
from genloop.export.quantize import BLOCK, quantize
from genloop.export.rows import Array, Piece, Rows
from genloop.protocol.errors import SetupError

_INT8_ACTIVATIONS = 4
# QMoE's inputs between the down projection's bias and `router_weights`.
_UNUSED = (None,) * 6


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
    is_mxfp4 = isinstance(stacks[0], Mxfp4Stack)
    is_quantized = is_mxfp4 or bool(net.target.quantization)
    _check_sizes(stacks[0], is_quantized, on_cpu)
    # No operator takes experts in FP8, and int8 is as small.
    bits = 4 if net.target.quantization == "int4" else 8
    inputs: list[ir.Value | None] = [x, logits]
    for stack, bias in zip(stacks, biases, strict=True):
        if isinstance(stack, Mxfp4Stack):
            inputs += [*_mxfp4_constants(net, stack), bias]
        elif is_quantized:
            inputs += [*_integer_constants(net, stack, bits), bias]
        else:
            inputs += [graph.weight(stack.name, stack.shape, stack.rows), bias]

    if is_mxfp4:
        # The operator also wants a scale for each expert, which MXFP4 does not have.
        count = stacks[0].shape[0]
        ones = graph.stored(
            f"ones[{count}]", (count,), ir.DataType.FLOAT, partial(np.ones, count, np.float32)
        )
        inputs += [*_UNUSED, None, ones, ones]
        attributes |= {"quant_type": "fp4", "expert_weight_bits": 4, "block_size": MXFP4_BLOCK}
        attributes["weights_prepacked"] = int(on_cpu)
    elif is_quantized:
        attributes |= {"expert_weight_bits": bits, "block_size": BLOCK, "weights_prepacked": 0}
        if on_cpu:
            attributes["accuracy_level"] = _INT8_ACTIVATIONS
        if on_cpu and not attributes["normalize_routing_weights"]:
            # The CPU's kernel always renormalizes, unless it is given the probabilities.
            inputs += [*_UNUSED, graph.op("Softmax", logits)]
    return graph.op("QMoE" if is_quantized else "MoE", *inputs, domain=CONTRIB, **attributes)


def _check_sizes(gate_up: Stack, is_quantized: bool, on_cpu: bool) -> None:
    """ONNX Runtime would refuse these sizes only in the first step."""
    hidden, size = gate_up.shape[2], gate_up.shape[1] // 2
    quantized_multiple, float_multiple = (32, 1) if on_cpu else (64, 16)
    multiple = quantized_multiple if is_quantized else float_multiple
    if hidden % multiple or size % multiple:
        raise SetupError(
            f"The hidden size is {hidden} and an expert's inner size is {size}. On this device, "
            f"{'quantized experts' if is_quantized else 'experts'} need multiples of {multiple}."
        )


def _integer_constants(net: Network, stack: FloatStack, bits: int) -> list[ir.Value]:
    graph, (count, rows, width) = net.graph, stack.shape
    constants = [
        Constant(f"{stack.name}.levels", (count, rows, width * bits // 8), ir.DataType.UINT8),
        Constant(f"{stack.name}.scales", (count, rows, width // BLOCK), graph.float_type),
    ]

    def rounded(matrix: Array) -> Sequence[Array]:
        levels, scales = quantize(matrix, bits)
        return levels, graph.to_float_type(stack.name, scales)

    return graph.stored_together(constants, stack.rows.map(rounded))


def _mxfp4_constants(net: Network, stack: Mxfp4Stack) -> list[ir.Value]:
    """The CPU takes the values as the checkpoint has them. CUDA takes them `[in, out]`."""
    graph, (count, rows, width) = net.graph, stack.shape
    shape = (count, width, rows // 2) if net.paged else (count, rows, width // 2)
    memory = 4 * math.prod(shape[1:])
    values = Rows(tuple(Piece(1, memory, partial(stack.values, index)) for index in range(count)))
    if net.paged:
        values = values.map(transpose_nibbles)
    scales_shape = (count, rows, width // MXFP4_BLOCK)
    return [
        graph.stored(f"{stack.name}.values", shape, ir.DataType.UINT8, values),
        graph.stored(f"{stack.name}.scales", scales_shape, ir.DataType.FLOAT8E8M0, stack.exponents),
    ]


def transpose_nibbles(packed: Array) -> Array:
    """Transpose a matrix of 4-bit values, which has two of a row in each byte."""
    even_rows, odd_rows = packed[::2], packed[1::2]
    result = np.empty((2 * packed.shape[1], len(even_rows)), np.uint8)
    result[::2] = (even_rows & 0x0F | odd_rows << 4).T
    result[1::2] = (even_rows >> 4 | odd_rows & 0xF0).T
    return result
