"""Gated MLPs."""

import onnx_ir as ir

from genloop.export.layers.linear import linear
from genloop.export.network import Network


def gated_mlp(net: Network, x: ir.Value, module: str, size: int | None = None) -> ir.Value:
    """Its parts have Llama's names. `size` is the inner one, if it is not the decoder's."""
    hidden, size, bias = net.decoder.hidden, size or net.decoder.mlp, "mlp" in net.decoder.biased
    modules = {f"{module}.gate_proj": size, f"{module}.up_proj": size}
    if net.paged:
        # One product in place of two. On the CPU, splitting its output would cost more.
        x = net.operators.gated(linear(net, x, hidden, modules, bias=bias), size)
    else:
        gate, value = (linear(net, x, hidden, {name: size}, bias=bias) for name in modules)
        x = net.graph.op("Mul", net.operators.activate(gate), value)
    return linear(net, x, size, {f"{module}.down_proj": hidden}, bias=bias)


def joined_mlp(net: Network, x: ir.Value, gate_and_up: str, down: str) -> ir.Value:
    """A gated MLP whose first module has the gate's rows and then the up projection's."""
    hidden, size = net.decoder.hidden, net.decoder.mlp
    x = net.operators.gated(linear(net, x, hidden, {gate_and_up: 2 * size}), size)
    return linear(net, x, size, {down: hidden})
