"""Gated DeltaNet, a linear attention that keeps a state of fixed size in place of a KV cache."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from msgspec import structs

from genloop.export.builder import CONTRIB
from genloop.export.layers.linear import linear
from genloop.export.network import Network
from genloop.export.standard_attention import refuse_standard_graph
from genloop.protocol.manifest import StateTensor


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    layer: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int
    """How many tokens the convolution sees, the current one included."""

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_width


def gated_delta_net(net: Network, x: ir.Value, module: str, spec: DeltaNetSpec) -> ir.Value:
    if net.target.standard:
        refuse_standard_graph("linear attention")
    graph, hidden = net.graph, net.decoder.hidden
    qkv = linear(net, x, hidden, {f"{module}.in_proj_qkv": spec.qkv_width})
    qkv = _convolution(net, qkv, f"{module}.conv1d", spec)
    decay, beta = _decay_and_beta(net, x, module, spec)
    heads = _delta_rule(net, qkv, decay, beta, module, spec)
    gated = graph.op(
        "GatedRMSNorm",
        graph.op("Reshape", heads, graph.integers(-1, spec.value_width)),
        net.tensor(f"{module}.norm.weight", spec.value_size),
        linear(net, x, hidden, {f"{module}.in_proj_z": spec.value_width}),
        domain=CONTRIB,
        epsilon=net.decoder.epsilon,
    )
    return linear(net, gated, spec.value_width, {f"{module}.out_proj": hidden})


def _convolution(net: Network, x: ir.Value, module: str, spec: DeltaNetSpec) -> ir.Value:
    """Mix each channel with its values in the last few tokens, which are its state."""
    shape = (spec.qkv_width, spec.taps - 1)
    state = StateTensor(f"conv_state.{spec.layer}", shape, net.state.precision)
    kernel = net.tensor(f"{module}.weight", spec.qkv_width, 1, spec.taps)
    mixed, updated = net.graph.ops(
        2,
        "VarlenCausalConvWithState",
        *(x, kernel, net.state.offsets, None, net.state.read(state)),
        domain=CONTRIB,
        activation="silu",
    )
    net.state.write(state, updated)
    return mixed


def _decay_and_beta(
    net: Network, x: ir.Value, module: str, spec: DeltaNetSpec
) -> tuple[ir.Value, ir.Value]:
    """For each head, how much of its state to forget and how strongly to write, both unscaled."""
    # --quantize leaves these out: they are small, and their errors would build up in the state.
    exact = dataclasses.replace(net, target=structs.replace(net.target, quantization=None))
    heads = spec.value_heads
    modules = {f"{module}.in_proj_a": heads, f"{module}.in_proj_b": heads}
    both = linear(exact, x, net.decoder.hidden, modules)
    decay, beta = net.graph.ops(2, "Split", both, net.graph.integers(heads, heads), axis=1)
    return decay, beta


def _delta_rule(
    net: Network, qkv: ir.Value, decay: ir.Value, beta: ir.Value, module: str, spec: DeltaNetSpec
) -> ir.Value:
    shape = (spec.value_heads, spec.value_size, spec.key_size)
    state = StateTensor(f"recurrent_state.{spec.layer}", shape, "fp32")
    rates = [_in_fp32(net, f"{module}.{name}", spec.value_heads) for name in ("A_log", "dt_bias")]
    heads, updated = net.graph.ops(
        2,
        "GatedDeltaNet",
        *(qkv, None, None, net.state.offsets, decay, beta, net.state.read(state), *rates),
        domain=CONTRIB,
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
    )
    net.state.write(state, updated)
    return heads


def _in_fp32(net: Network, name: str, size: int) -> ir.Value:
    name = net.stored(name)
    net.weights.claim(name, (size,))
    values = np.asarray(net.weights.read(name), np.float32)
    return net.graph.stored(name, (size,), ir.DataType.FLOAT, lambda: values)
