"""Reads a layer's attention: GroupQueryAttention, ONNX's Attention, or one that is spelled out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from genloop.convert import masks
from genloop.convert.blocks import Linear, Norm, is_linear, read_linear, read_norm
from genloop.convert.graph import Graph, attribute, input_of, refuse
from genloop.convert.rotary import Rotary, from_tables, read_rotation

Cache = tuple[ir.Value | None, ir.Value | None]
"""A past and the present that extends it."""


@dataclass(frozen=True)
class Projection:
    """How the queries, the keys or the values are made."""

    linear: Linear
    norm: Norm | None = None
    rotary: Rotary | None = None


@dataclass(frozen=True, kw_only=True)
class Attention:
    query: Projection
    key: Projection
    value: Linear
    head_size: int
    window: int | None
    caches: Sequence[Cache]
    """That of the keys and that of the values. A file without a past has neither."""
    empty_past: int = 0
    """The past's length before the first token. A cache that slides is always a window long."""


def read_attention(graph: Graph, value: ir.Value | None) -> Attention:
    node = graph.need(value, "GroupQueryAttention", "Attention", "MatMul")
    if node.op_type == "GroupQueryAttention":
        return _group_query(graph, node)
    if node.op_type == "MatMul":
        return _spelled_out(graph, node)
    return _standard(graph, node)


def _group_query(graph: Graph, node: ir.Node) -> Attention:
    heads, kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    if node.inputs[1] is None:
        packed = read_linear(graph, node.inputs[0])
        size = packed.width // (heads + 2 * kv_heads)
        q, k, value = packed.split([heads * size, kv_heads * size, kv_heads * size])
        parts = [Projection(q), Projection(k)]
    else:
        parts = [_projection(graph, part) for part in node.inputs[:2]]
        value = read_linear(graph, node.inputs[2])
        size = parts[0].linear.width // heads

    # The operator can apply the norms, and then the rotation, by itself.
    for index, gain in enumerate((input_of(node, 14), input_of(node, 15))):
        if gain is not None:
            if parts[index].norm or parts[index].rotary:
                refuse(node, "has a norm that follows another norm or a rotation")
            epsilon = attribute(node, "qk_norm_epsilon", 1e-6)
            parts[index] = replace(parts[index], norm=Norm(graph.weight(gain, 1), None, epsilon))
    if attribute(node, "do_rotary"):
        if any(part.rotary for part in parts):
            refuse(node, "rotates a second time")
        rotary = from_tables(graph, input_of(node, 7), input_of(node, 8))
        parts = [replace(part, rotary=rotary) for part in parts]

    masks.check_lengths(graph, node.inputs[5], node.inputs[6])
    graph.check_number(node, attribute(node, "scale") or size**-0.5, size**-0.5)
    window = attribute(node, "local_window_size", -1)
    return Attention(
        query=parts[0],
        key=parts[1],
        value=value,
        head_size=size,
        window=None if window == -1 else window,
        caches=_fused_caches(node, first_past=3),
        empty_past=window if attribute(node, "sliding_window_cache") else 0,
    )


def _standard(graph: Graph, node: ir.Node) -> Attention:
    if node.domain or not attribute(node, "is_causal") or not attribute(node, "q_num_heads"):
        refuse(node, "is not causal attention over a given number of heads")
    if input_of(node, 3) is not None:
        masks.check_padding_mask(graph, node.inputs[3])
    query = _projection(graph, node.inputs[0])
    size = query.linear.width // attribute(node, "q_num_heads")
    graph.check_number(node, attribute(node, "scale", size**-0.5), size**-0.5)
    return Attention(
        query=query,
        key=_projection(graph, node.inputs[1]),
        value=read_linear(graph, node.inputs[2]),
        head_size=size,
        window=None,
        caches=_fused_caches(node, first_past=4),
    )


def _fused_caches(node: ir.Node, first_past: int) -> list[Cache]:
    pasts = [past for past in node.inputs[first_past : first_past + 2] if past is not None]
    return list(zip(pasts, node.outputs[1:], strict=False))


def _spelled_out(graph: Graph, product: ir.Node) -> Attention:
    """softmax((queries * scale) @ (keys * scale) + mask) @ values, as torch exports it."""
    weights, values = product.inputs
    guard = graph.find(weights, "Where")
    if guard is not None:
        # A row that attends to nothing gets zeros in place of NaNs.
        is_nan, zero, weights = guard.inputs
        graph.check_same(graph.need(is_nan, "IsNaN").inputs[0], weights)
        graph.check_number(guard, graph.number(zero), 0)
    masked = graph.need(graph.need(weights, "Softmax").inputs[0], "Add")
    scores, mask = graph.need_operand(masked, "MatMul")
    scaled_queries, scaled_keys = (graph.need(side, "Mul") for side in scores.inputs)

    caches: list[Cache] = []
    keys = _without_past(graph, scaled_keys.inputs[0], caches)
    values = _without_past(graph, values, caches)
    query = _projection(graph, scaled_queries.inputs[0])
    size = query.rotary.head_size(graph) if query.rotary else _cached_head_size(product, caches)
    for scaled in (scaled_queries, scaled_keys):
        _check_root_of_scale(graph, scaled, size)
    return Attention(
        query=query,
        key=_projection(graph, keys),
        value=read_linear(graph, values),
        head_size=size,
        window=masks.read_window(graph, mask),
        caches=caches,
    )


def _without_past(graph: Graph, value: ir.Value | None, caches: list[Cache]) -> ir.Value | None:
    """The new keys or values. If a past was put before them, it is added to `caches`."""
    joined = graph.find(value, "Concat")
    if joined is None or len(joined.inputs) != 2:
        return value
    caches.append((joined.inputs[0], joined.outputs[0]))
    return joined.inputs[1]


def _cached_head_size(node: ir.Node, caches: list[Cache]) -> int:
    past = caches[0][0] if caches else None
    size = past.shape[-1] if past is not None and past.shape else None
    if not isinstance(size, int):
        refuse(node, "has neither a rotary embedding nor a past that gives its head size")
    return size


def _check_root_of_scale(graph: Graph, scaled: ir.Node, head_size: int) -> None:
    root = graph.find(scaled.inputs[1], "Sqrt")
    if root is None:
        graph.check_number(scaled, graph.number(scaled.inputs[1]), head_size**-0.25)
        return
    # sqrt(1 / sqrt(the last of a tensor's dimensions))
    reciprocal = graph.need(root.inputs[0], "Div")
    graph.check_number(reciprocal, graph.number(reciprocal.inputs[0]), 1)
    last = graph.need(graph.need(reciprocal.inputs[1], "Sqrt").inputs[0], "Slice")
    graph.need(last.inputs[0], "Shape")
    graph.check_sizes(last.outputs[0])
    graph.check_number(last, graph.number(last.inputs[1]), -1)


def _projection(graph: Graph, value: ir.Value | None) -> Projection:
    rotary, value = read_rotation(graph, value)
    norm = None
    if not is_linear(graph, value):
        norm, value = read_norm(graph, value)
    return Projection(read_linear(graph, value), norm, rotary)
