"""Reads which tokens attend to which, and at what positions they stand."""

import onnx_ir as ir

from genloop.convert.graph import Graph, attribute, input_of, refuse

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_HIDING = -65504
"""A score that is lowered by this much, the most that fp16 can, has no weight left."""


def check_positions(graph: Graph, value: ir.Value | None) -> None:
    counted = graph.find(value, "Range")
    if counted is None:
        graph.check_same(value, graph.input("position_ids"))
    else:
        graph.check_sizes(counted.outputs[0])


def check_lengths(graph: Graph, last_positions: ir.Value | None, total: ir.Value | None) -> None:
    """Check GroupQueryAttention's two lengths, which follow from the attention mask."""
    count = graph.operand(_uncast(graph, last_positions, *_INTEGERS), "Sub", 1)
    mask, *axes = graph.need(count, "ReduceSum").inputs
    graph.check_same(mask, graph.input("attention_mask"))
    graph.check_sizes(total, *axes)


def check_padding_mask(graph: Graph, value: ir.Value | None) -> None:
    """Check that `value` hides the padding, and nothing else."""
    gather = graph.find(value, "Gather")
    if gather is not None:
        graph.check_sizes(gather.inputs[1])
        value = gather.inputs[0]
    graph.check_same(_uncast(graph, value, ir.DataType.BOOL), graph.input("attention_mask"))


def read_window(graph: Graph, bias: ir.Value | None) -> int | None:
    """The sliding window of a causal mask that is added to the scores, or None if it has none."""
    where = graph.need(_untrimmed(graph, bias), "Where", "ScatterND")
    if where.op_type == "ScatterND":
        return _scattered_window(graph, where)
    if graph.number(where.inputs[1]) != 0 or graph.number(where.inputs[2]) > _HIDING:
        refuse(where, "does not turn a mask into 0 and minus infinity")

    conditions = _conditions(graph, _untrimmed(graph, where.inputs[0]))
    causal = next((node for node in conditions if node.op_type == "LessOrEqual"), None)
    if causal is None:
        refuse(where, "has a mask that is not causal")
    keys, queries = causal.inputs
    graph.check_sizes(keys, queries)
    windows = []
    for node in conditions:
        if node.op_type == "Greater":
            windows.append(_window_size(graph, node, keys, queries))
        elif node.op_type == "Gather":
            check_padding_mask(graph, node.outputs[0])
        elif node.op_type == "ConstantOfShape":
            if not _filled_with(graph, node.outputs[0]):
                refuse(node, "hides every token")
        elif node is not causal:
            refuse(node, "is a second causal mask")
    return min(windows, default=None)


def _scattered_window(graph: Graph, scatter: ir.Node) -> int | None:
    """The mask of older transformers: a causal one, into which the padding is then written."""
    causal, indices, padded = scatter.inputs
    graph.check_sizes(indices)
    # where(causal + attention_mask == 0, minus infinity, causal)
    where = graph.need(padded, "Where")
    is_padding = _uncast(graph, where.inputs[0], ir.DataType.BOOL)
    both = graph.need(graph.operand(is_padding, "Equal", 0), "Add")
    padding = _uncast(graph, _untrimmed(graph, both.inputs[1]), *_INTEGERS)
    graph.check_same(padding, graph.input("attention_mask"))
    for copy in (both.inputs[0], where.inputs[2]):
        graph.check_same(_untrimmed(graph, copy), causal)

    # minus infinity * (key > query or key <= query - window)
    fill, hidden = graph.need(causal, "Mul").inputs
    triangle = graph.find(fill, "Trilu")
    if triangle is not None:
        graph.check_number(triangle, graph.number(input_of(triangle, 1)), 1)
        fill = triangle.inputs[0]
    if max(_filled_with(graph, fill), graph.number(where.inputs[1])) > _HIDING:
        refuse(where, "does not hide tokens with minus infinity")
    conditions = _conditions(graph, hidden, joined_by="Or")
    later = graph.need(conditions[0].outputs[0], "Greater")
    keys, queries = later.inputs
    graph.check_sizes(keys, queries)
    earlier = [graph.need(node.outputs[0], "LessOrEqual") for node in conditions[1:]]
    return min((_window_size(graph, node, keys, queries) for node in earlier), default=None)


def _window_size(
    graph: Graph, comparison: ir.Node, keys: ir.Value | None, queries: ir.Value | None
) -> int:
    """The window of a node that compares `keys` with `queries - window`."""
    earliest = graph.need(comparison.inputs[1], "Sub")
    graph.check_same(comparison.inputs[0], keys)
    graph.check_same(earliest.inputs[0], queries)
    return int(graph.number(earliest.inputs[1]))


def _filled_with(graph: Graph, value: ir.Value | None) -> float:
    node = graph.need(value, "ConstantOfShape")
    graph.check_sizes(node.outputs[0])
    return float(attribute(node, "value").numpy().item()) if "value" in node.attributes else 0


def _untrimmed(graph: Graph, mask: ir.Value | None) -> ir.Value | None:
    """The mask before it was cut to the keys' length. Any other cut would not fit the scores."""
    cut = graph.find(mask, "Slice")
    if cut is None:
        return mask
    graph.check_sizes(*cut.inputs[1:])
    return _untrimmed(graph, cut.inputs[0])


def _conditions(graph: Graph, mask: ir.Value | None, joined_by: str = "And") -> list[ir.Node]:
    """The nodes whose results are joined to make a boolean mask."""
    kinds = (joined_by, "LessOrEqual", "Greater", "Gather", "ConstantOfShape")
    node = graph.need(_uncast(graph, mask, ir.DataType.BOOL), *kinds)
    if node.op_type != joined_by:
        return [node]
    return [condition for part in node.inputs for condition in _conditions(graph, part, joined_by)]


def _uncast(graph: Graph, value: ir.Value | None, *types: ir.DataType) -> ir.Value | None:
    cast = graph.find(value, "Cast")
    if cast is None or attribute(cast, "to") not in types:
        return value
    return _uncast(graph, cast.inputs[0], *types)
