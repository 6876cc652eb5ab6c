"""Norms and activations, as ONNX Runtime's fused operators or as standard ones."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from genloop.export.builder import CONTRIB, Builder
from genloop.export.decoder import Decoder


class Operators:
    def __init__(self, graph: Builder, decoder: Decoder) -> None:
        self._graph = graph
        self._decoder = decoder

    def norm(self, x: ir.Value, tensors: Sequence[ir.Value]) -> ir.Value:
        """`tensors` is the gain, and for a layer norm the bias."""
        raise NotImplementedError

    def add(self, x: ir.Value, residual: ir.Value, bias: ir.Value | None) -> ir.Value:
        op = self._graph.op
        return op("Add", x if bias is None else op("Add", x, bias), residual)

    def add_and_norm(
        self, x: ir.Value, residual: ir.Value, tensors: Sequence[ir.Value], bias: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        """The normalized sum of `x`, `residual` and any `bias`, and the sum itself."""
        total = self.add(x, residual, bias)
        return self.norm(total, tensors), total

    def activate(self, x: ir.Value) -> ir.Value:
        raise NotImplementedError

    def gated(self, both: ir.Value, size: int) -> ir.Value:
        """The activation of the first half of `both`, times its second half."""
        graph = self._graph
        gate, value = graph.ops(2, "Split", both, graph.integers(size, size), axis=1)
        return graph.op("Mul", self.activate(gate), value)

    def softcap(self, x: ir.Value, cap: float) -> ir.Value:
        op, bound = self._graph.op, self._graph.scalar(cap)
        return op("Mul", op("Tanh", op("Div", x, bound)), bound)


class FusedOperators(Operators):
    @property
    def _norm_kind(self) -> str:
        return (
            "LayerNormalization"
            if self._decoder.norm == "layer"
            else "SimplifiedLayerNormalization"
        )

    def norm(self, x: ir.Value, tensors: Sequence[ir.Value]) -> ir.Value:
        return self._graph.op(self._norm_kind, x, *tensors, epsilon=self._decoder.epsilon)

    def add_and_norm(
        self, x: ir.Value, residual: ir.Value, tensors: Sequence[ir.Value], bias: ir.Value | None
    ) -> tuple[ir.Value, ir.Value]:
        kind, epsilon = f"Skip{self._norm_kind}", self._decoder.epsilon
        tensors = tensors if bias is None else [*tensors, bias]
        normed, mean, deviation, total = self._graph.ops(
            4, kind, x, residual, *tensors, domain=CONTRIB, epsilon=epsilon
        )
        mean.name = deviation.name = ""  # An optional output without a name is not computed.
        return normed, total

    def activate(self, x: ir.Value) -> ir.Value:
        if self._decoder.activation == "silu":
            return self._graph.op("QuickGelu", x, domain=CONTRIB, alpha=1.0)
        if self._decoder.activation == "relu":
            return self._graph.op("Relu", x)
        kind = "Gelu" if self._decoder.activation == "gelu" else "FastGelu"
        return self._graph.op(kind, x, domain=CONTRIB)


class CudaOperators(FusedOperators):
    def gated(self, both: ir.Value, size: int) -> ir.Value:
        if self._decoder.activation == "silu":
            return self._graph.op("SwiGLU", both, domain=CONTRIB)
        return super().gated(both, size)


class StandardOperators(Operators):
    """Opset 17, which TensorRT and the ONNX Runtime in older containers both take."""

    def norm(self, x: ir.Value, tensors: Sequence[ir.Value]) -> ir.Value:
        graph, op, epsilon = self._graph, self._graph.op, self._decoder.epsilon
        if self._decoder.norm == "layer":
            return op("LayerNormalization", x, *tensors, epsilon=epsilon)
        # In float32, since the squares overflow float16.
        x = graph.widened(x)
        mean = op("ReduceMean", op("Pow", x, graph.scalar(2, ir.DataType.FLOAT)), axes=[-1])
        x = op("Div", x, op("Sqrt", op("Add", mean, graph.scalar(epsilon, ir.DataType.FLOAT))))
        return op("Mul", graph.narrowed(x), *tensors)

    def activate(self, x: ir.Value) -> ir.Value:
        op, scalar = self._graph.op, self._graph.scalar
        if self._decoder.activation == "silu":
            return op("Mul", x, op("Sigmoid", x))
        if self._decoder.activation == "gelu":
            curve = op("Erf", op("Div", x, scalar(math.sqrt(2))))
        else:
            cubic = op("Add", x, op("Mul", op("Pow", x, scalar(3)), scalar(0.044715)))
            curve = op("Tanh", op("Mul", cubic, scalar(math.sqrt(2 / math.pi))))
        return op("Mul", op("Mul", x, scalar(0.5)), op("Add", curve, scalar(1)))
