"""Gemma 4's experts, which are gated by GELU and each have a scale for their output."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import onnx_ir as ir

from genloop.export.experts.layouts import find_experts
from genloop.export.experts.operator import experts_node
from genloop.export.experts.stacks import FloatStack, QuantizedStack, Stack
from genloop.export.layers.experts import ExpertsSpec
from genloop.export.network import Network
from genloop.export.quantized.matrix import QuantizedRows
from genloop.export.rows import Array, Piece, Rows, as_fp32, stacked
from genloop.export.standard_attention import refuse_standard_graph

T = TypeVar("T")


def gelu_experts(
    net: Network, x: ir.Value, logits: ir.Value, module: str, spec: ExpertsSpec, scales: Array
) -> ir.Value:
    """The weighted sum of each token's chosen experts. `logits` are the router's."""
    if net.target.standard:
        refuse_standard_graph("experts")
    gate_up, down = find_experts(net, module, spec.count, spec.size, spec.parts)
    down = _scaled(down, scales)
    net.weights.count_as_idle((spec.count - spec.chosen) * 3 * spec.size * net.decoder.hidden)
    if not net.paged:
        return _expert_by_expert(net, x, logits, spec, gate_up, down)
    return experts_node(
        net,
        x,
        logits,
        (gate_up, down),
        (None, None),
        k=spec.chosen,
        normalize_routing_weights=1,
        activation_type="geglu",
        swiglu_fusion=1,  # The gate's and the up projection's rows are interleaved.
    )


def _expert_by_expert(
    net: Network, x: ir.Value, logits: ir.Value, spec: ExpertsSpec, gate_up: Stack, down: Stack
) -> ir.Value:
    """The CPU's operator has no gated GELU, so each expert gathers the tokens that chose it."""
    graph, op = net.graph, net.graph.op
    first, second = (graph.scalar(index, ir.DataType.INT64) for index in (0, 1))
    best, chosen = graph.ops(2, "TopK", logits, graph.integers(spec.chosen))
    shares = op("Unsqueeze", op("Softmax", best), graph.integers(2))
    total = op("ConstantOfShape", op("Shape", x))
    matrices = zip(_matrices(net, gate_up), _matrices(net, down), strict=True)
    for expert, (gate_up_matrix, down_matrix) in enumerate(matrices):
        is_chosen = op("Equal", chosen, graph.scalar(expert, ir.DataType.INT64))
        places = op("Transpose", op("NonZero", is_chosen))
        tokens = op("Gather", places, graph.integers(0), axis=1)
        both = op("Gemm", op("GatherND", x, tokens), gate_up_matrix, transB=1)
        pairs = op("Reshape", both, graph.integers(0, spec.size, 2))
        gate, value = (op("Gather", pairs, index, axis=2) for index in (first, second))
        out = op("Gemm", op("Mul", net.operators.activate(gate), value), down_matrix, transB=1)
        out = op("Mul", out, op("GatherND", shares, places))
        total = op("ScatterND", total, tokens, out, reduction="add")
    return total


def _matrices(net: Network, stack: Stack) -> list[ir.Value]:
    floats = stack.expanded() if isinstance(stack, QuantizedStack) else stack
    assert isinstance(floats, FloatStack)
    return [
        net.graph.weight(f"{stack.name}.{expert}", stack.shape[1:], rows)
        for expert, rows in enumerate(_by_expert(floats.rows, stack.shape[1]))
    ]


def _scaled(stack: Stack, scales: Array) -> Stack:
    """Each expert's matrix times its scale."""

    def scale_floats(scale: float, rows: Array) -> Array:
        return as_fp32(rows) * scale

    def scale_levels(scale: float, rows: QuantizedRows) -> QuantizedRows:
        return rows._replace(scales=as_fp32(rows.scales) * scale)

    factors, size = as_fp32(scales).tolist(), stack.shape[1]
    if isinstance(stack, QuantizedStack):
        levels = zip(factors, _by_expert(stack.rows, size), strict=True)
        return replace(stack, rows=stacked(own.map(partial(scale_levels, k)) for k, own in levels))
    assert isinstance(stack, FloatStack)
    floats = zip(factors, _by_expert(stack.rows, size), strict=True)
    return replace(stack, rows=stacked(own.map(partial(scale_floats, k)) for k, own in floats))


def _by_expert(rows: Rows[T], rows_each: int) -> list[Rows[T]]:
    """No piece of a stack has rows of two experts."""
    pieces: dict[int, list[Piece[T]]] = {}
    start = 0
    for piece in rows.pieces:
        pieces.setdefault(start // rows_each, []).append(piece)
        start += piece.rows
    return [Rows(tuple(own)) for own in pieces.values()]
