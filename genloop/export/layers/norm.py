"""Norms, and the residual stream, whose additions are fused with them."""

import numpy as np
import onnx_ir as ir

from genloop.export.network import Network


def gain(net: Network, module: str, size: int, scale: float = 1) -> ir.Value:
    """What a norm multiplies by, times `scale`."""
    name, offset = net.stored(f"{module}.weight"), net.decoder.gain_offset
    net.weights.claim(name, (size,))
    return net.graph.weight(
        name, (size,), lambda: (np.asarray(net.weights.read(name), np.float32) + offset) * scale
    )


def norm(net: Network, x: ir.Value, module: str, size: int | None = None) -> ir.Value:
    """Normalize the last axis, which has the hidden size unless another is given."""
    return net.operators.norm(x, _tensors(net, module, size or net.decoder.hidden))


def norm_without_gain(net: Network, x: ir.Value, heads: int, size: int) -> ir.Value:
    """Normalize each of the heads that lie side by side in `x`."""
    graph = net.graph
    ones = graph.weight(f"ones[{size}]", (size,), lambda: np.ones(size, np.float32))
    x = net.operators.norm(graph.op("Reshape", x, graph.integers(-1, size)), [ones])
    return graph.op("Reshape", x, graph.integers(-1, heads * size))


class Residual:
    """The residual stream. What is added waits for the next norm, which does both in one kernel."""

    def __init__(self, net: Network, start: ir.Value) -> None:
        self._net = net
        self._total = start
        self._update: ir.Value | None = None
        self._bias: ir.Value | None = None

    def add(self, update: ir.Value, bias: ir.Value | None = None) -> None:
        self._total = self.value()
        self._update, self._bias = update, bias

    def value(self) -> ir.Value:
        """The sum so far, for a layer that takes it without a norm."""
        if self._update is not None:
            self._total = self._net.operators.add(self._update, self._total, self._bias)
            self._update = None
        return self._total

    def norm(self, module: str, scale: float = 1) -> ir.Value:
        """The sum so far, normalized and then multiplied by `scale`."""
        net = self._net
        tensors = _tensors(net, module, net.decoder.hidden, scale)
        if self._update is None:
            return net.operators.norm(self._total, tensors)
        normed, self._total = net.operators.add_and_norm(
            self._update, self._total, tensors, self._bias
        )
        self._update = None
        return normed


def _tensors(net: Network, module: str, size: int, scale: float = 1) -> list[ir.Value]:
    gains = [gain(net, module, size, scale)]
    return [*gains, net.tensor(f"{module}.bias", size)] if net.decoder.norm == "layer" else gains
