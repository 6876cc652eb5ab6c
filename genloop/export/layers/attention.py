"""Self-attention with its projections, under the names that Llama gave them."""

import onnx_ir as ir

from genloop.export.decoder import AttentionSpec
from genloop.export.layers.linear import linear
from genloop.export.layers.norm import gain
from genloop.export.network import Network


def self_attention(
    net: Network,
    x: ir.Value,
    module: str,
    spec: AttentionSpec,
    *,
    qk_norm: bool = False,
    sinks: ir.Value | None = None,
) -> ir.Value:
    """With `qk_norm`, each query and key head is normalized before it is turned."""
    qkv = qkv_projection(net, x, module, spec)
    gains = qk_gains(net, module, spec) if qk_norm else []
    return out_projection(net, net.attention(spec, qkv, gains, sinks), module, spec)


def qkv_projection(net: Network, x: ir.Value, module: str, spec: AttentionSpec) -> ir.Value:
    names = [f"{module}.{part}_proj" for part in "qkv"]
    modules = dict(zip(names, spec.qkv_sizes, strict=True))
    return linear(net, x, net.decoder.hidden, modules, bias="qkv" in net.decoder.biased)


def qk_gains(net: Network, module: str, spec: AttentionSpec) -> list[ir.Value]:
    return [gain(net, f"{module}.{part}_norm", spec.head_size) for part in "qk"]


def out_projection(net: Network, x: ir.Value, module: str, spec: AttentionSpec) -> ir.Value:
    modules = {f"{module}.o_proj": net.decoder.hidden}
    return linear(net, x, spec.qkv_sizes[0], modules, bias="attention_out" in net.decoder.biased)
