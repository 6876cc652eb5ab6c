"""Reads norms, linear layers and activations, in each form that the exporters give them."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from genloop.convert.graph import Floats, Graph, attribute, input_of, refuse

_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_PLAIN_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_SUM_OUTPUT = 3
"""The output in which a skip norm returns the sum of its first two inputs."""


@dataclass(frozen=True)
class Norm:
    gain: Floats
    bias: Floats | None
    """A LayerNorm has one, and an RMSNorm has none."""
    epsilon: float


@dataclass(frozen=True)
class Linear:
    input: ir.Value | None
    weight: Floats
    """Its shape is [in, out]."""
    bias: Floats | None = None

    @property
    def width(self) -> int:
        return int(self.weight.shape[1])

    def split(self, widths: list[int]) -> list["Linear"]:
        """The layers whose outputs lie side by side in this one's."""
        if sum(widths) != self.width:
            refuse(self.input, f"is projected to {self.width} values, and not {sum(widths)}")
        parts, start = [], 0
        for width in widths:
            columns = slice(start, start + width)
            bias = None if self.bias is None else self.bias[columns]
            parts.append(Linear(self.input, self.weight[:, columns], bias))
            start += width
        return parts


def is_linear(graph: Graph, value: ir.Value | None) -> bool:
    add = graph.find(value, "Add")
    if add is not None:
        product, bias = graph.split_constant(add)
        return graph.constant(bias) is not None and graph.find(product, "MatMul") is not None
    return graph.find(value, "MatMul", "Gemm", "Split", output=None) is not None


def read_linear(graph: Graph, value: ir.Value | None) -> Linear:
    split = graph.find(value, "Split", output=None)
    if split is not None:
        whole, count = read_linear(graph, split.inputs[0]), len(split.outputs)
        graph.check_sizes(input_of(split, 1))
        given = graph.constant(input_of(split, 1))
        widths = [whole.width // count] * count if given is None else given.tolist()
        return whole.split(widths)[graph.source(value).index() or 0]

    node = graph.need(value, "MatMul", "Gemm", "Add")
    bias = input_of(node, 2)
    if node.op_type == "Add":
        product, bias = graph.split_constant(node)
        node = graph.need(product, "MatMul")
    weight = graph.weight(node.inputs[1], rank=2)
    linear = Linear(node.inputs[0], weight.T if attribute(node, "transB") else weight)
    return linear if bias is None else replace(linear, bias=graph.weight(bias, rank=1))


def read_stream(graph: Graph, value: ir.Value | None) -> ir.Node:
    """The node that last wrote the residual stream: a sum of two inputs, or the embedding."""
    skip = graph.find(value, *_SKIP_NORMS, output=_SUM_OUTPUT)
    return graph.need(value, "Add", "Gather") if skip is None else skip


def read_stream_norm(graph: Graph, value: ir.Value | None) -> tuple[Norm, ir.Node]:
    """The norm that computes `value`, and the residual stream that it reads."""
    skip = graph.find(value, *_SKIP_NORMS)
    if skip is not None:
        return _fused_norm(graph, skip, gain_input=2), skip
    norm, x = read_norm(graph, value)
    return norm, read_stream(graph, x)


def read_norm(graph: Graph, value: ir.Value | None) -> tuple[Norm, ir.Value | None]:
    """The norm that computes `value`, and its input."""
    node = graph.need(value, *_PLAIN_NORMS, "Mul")
    if node.op_type != "Mul":
        return _fused_norm(graph, node, gain_input=1), node.inputs[0]

    # gain * (x * (1 / sqrt(mean(x ** 2) + epsilon)))
    normalized, gain = graph.split_constant(node)
    reciprocal, x = graph.need_operand(graph.need(normalized, "Mul"), "Div")
    graph.check_number(reciprocal, graph.number(reciprocal.inputs[0]), 1)
    root = graph.need(reciprocal.inputs[1], "Sqrt")
    variance, epsilon = graph.split_constant(graph.need(root.inputs[0], "Add"))
    mean = graph.need(variance, "ReduceMean")
    if list(attribute(mean, "axes") or [graph.number(input_of(mean, 1))]) != [-1]:
        refuse(mean, "is not over the last axis")
    graph.check_same(graph.operand(mean.inputs[0], "Pow", 2), x)
    return Norm(graph.weight(gain, rank=1), None, graph.number(epsilon)), x


def _fused_norm(graph: Graph, node: ir.Node, gain_input: int) -> Norm:
    is_rms = node.op_type not in ("LayerNormalization", "SkipLayerNormalization")
    bias = None if is_rms else graph.weight(input_of(node, gain_input + 1), rank=1)
    default = 1e-12 if node.op_type in _SKIP_NORMS else 1e-5
    gain = graph.weight(node.inputs[gain_input], rank=1)
    return Norm(gain, bias, attribute(node, "epsilon", default))


def read_activation(graph: Graph, value: ir.Value | None) -> tuple[str, ir.Value | None]:
    """The activation that computes `value`, as transformers names it, and its input."""
    node = graph.need(value, "Mul", "Gelu", "FastGelu")
    if node.op_type != "Mul":
        is_tanh = node.op_type == "FastGelu" or attribute(node, "approximate") == "tanh"
        return "gelu_new" if is_tanh else "gelu", node.inputs[0]
    factor, x = graph.need_operand(node, "Sigmoid", "Mul")
    if factor.op_type == "Sigmoid":
        graph.check_same(factor.inputs[0], x)
        return "silu", x
    return "gelu_new", _tanh_gelu_input(graph, node)


def _tanh_gelu_input(graph: Graph, product: ir.Node) -> ir.Value | None:
    """The x of (0.5 * x) * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    x = graph.operand(product.inputs[0], "Mul", 0.5)
    tanh = graph.need(graph.operand(product.inputs[1], "Add", 1), "Tanh")
    inner = graph.need(graph.operand(tanh.inputs[0], "Mul", math.sqrt(2 / math.pi)), "Add")
    graph.check_same(inner.inputs[0], x)
    cube = graph.operand(inner.inputs[1], "Mul", 0.044715)
    graph.check_same(graph.operand(cube, "Pow", 3), x)
    return x
