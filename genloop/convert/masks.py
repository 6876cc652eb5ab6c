"""Reads which tokens attend to which, and at what positions they stand."""

import onnx_ir as ir

from genloop.convert.graph import Graph, attribute, refuse

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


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
    where = graph.need(bias, "Where")
    if graph.number(where.inputs[1]) != 0 or graph.number(where.inputs[2]) > -65504:
        refuse(where, "does not turn a mask into 0 and minus infinity")
    mask = where.inputs[0]
    trimmed = graph.find(mask, "Slice")
    if trimmed is not None:
        graph.check_sizes(*trimmed.inputs[1:])
        mask = trimmed.inputs[0]

    conditions = _conditions(graph, mask)
    causal = next((node for node in conditions if node.op_type == "LessOrEqual"), None)
    if causal is None:
        refuse(where, "has a mask that is not causal")
    keys, queries = causal.inputs
    graph.check_sizes(keys, queries)
    windows = []
    for node in conditions:
        if node.op_type == "Greater":
            # key > query - window
            earliest = graph.need(node.inputs[1], "Sub")
            graph.check_same(node.inputs[0], keys)
            graph.check_same(earliest.inputs[0], queries)
            windows.append(int(graph.number(earliest.inputs[1])))
        elif node.op_type == "Gather":
            check_padding_mask(graph, node.outputs[0])
        elif node.op_type == "ConstantOfShape":
            graph.check_sizes(node.outputs[0])
            if "value" not in node.attributes or not attribute(node, "value").numpy().all():
                refuse(node, "hides every token")
        elif node is not causal:
            refuse(node, "is a second causal mask")
    return min(windows, default=None)


def _conditions(graph: Graph, mask: ir.Value | None) -> list[ir.Node]:
    """The nodes that must all be true for a token to be attended to."""
    kinds = ("And", "LessOrEqual", "Greater", "Gather", "ConstantOfShape")
    node = graph.need(_uncast(graph, mask, ir.DataType.BOOL), *kinds)
    if node.op_type != "And":
        return [node]
    return [condition for part in node.inputs for condition in _conditions(graph, part)]


def _uncast(graph: Graph, value: ir.Value | None, *types: ir.DataType) -> ir.Value | None:
    cast = graph.find(value, "Cast")
    if cast is None or attribute(cast, "to") not in types:
        return value
    return _uncast(graph, cast.inputs[0], *types)
