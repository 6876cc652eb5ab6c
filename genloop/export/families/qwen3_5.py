"""Qwen3.5 and its successors. Most layers have linear attention, and the rest gated attention."""

import logging
import re
from functools import partial
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama
from genloop.export.layers.attention import out_projection, qk_gains
from genloop.export.layers.experts import ExpertsSpec, mixture_of_experts
from genloop.export.layers.linear import linear
from genloop.export.layers.linear_attention import DeltaNetSpec, gated_delta_net
from genloop.export.network import Network
from genloop.export.refusals import refuse, require

_log = logging.getLogger(__name__)


def describe(config: Any) -> Decoder:
    return _describe(config, llama.mlp, config.intermediate_size)


def describe_moe(config: Any) -> Decoder:
    return _describe(config, experts, config.moe_intermediate_size)


def _describe(config: Any, mlp: llama.Block, mlp_size: int) -> Decoder:
    require(config, hidden_act="silu", attn_output_gate=True)
    if set(config.layer_types) - {"linear_attention"} != {"full_attention"}:
        refuse("layer_types", config.layer_types, "linear_attention among some full_attention")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        heads = config.linear_num_value_heads
        refuse("linear_num_value_heads", heads, "multiples of linear_num_key_heads")
    # The rotary angles are split among an image's axes. For text, all axes have the same position.
    return fields.llama_like(
        config,
        partial(forward, mlp=mlp),
        partial_rotary=True,
        mlp=mlp_size,
        gain_offset=1,
        is_recurrent="linear_attention" in config.layer_types,
        biased=fields.biases(config) - {"mlp"},
    )


def forward(net: Network, mlp: llama.Block) -> ir.Value:
    if net.weights.ignore(re.compile(r"mtp\.")):
        _log.warning("The checkpoint's multi-token prediction (MTP) head is not used.")
    return llama.forward(net, attention, mlp)


def attention(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    config = net.decoder.config
    if config.layer_types[index] == "full_attention":
        return gated_attention(net, x, f"{layer}.self_attn", index)
    spec = DeltaNetSpec(
        layer=index,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_heads=config.linear_num_value_heads,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    return gated_delta_net(net, x, f"{layer}.linear_attn", spec)


def gated_attention(net: Network, x: ir.Value, module: str, index: int) -> ir.Value:
    """Each query head is followed in `q_proj` by a gate for that head's output."""
    graph, spec = net.graph, net.decoder.attention(index)
    query, key, value = spec.qkv_sizes
    modules = {f"{module}.q_proj": 2 * query, f"{module}.k_proj": key, f"{module}.v_proj": value}
    projected = linear(net, x, net.decoder.hidden, modules, bias="qkv" in net.decoder.biased)
    count = 2 * (spec.heads + spec.kv_heads)
    heads = graph.op("Reshape", projected, graph.integers(-1, count, spec.head_size))

    def take(*indices: int) -> ir.Value:
        taken = graph.op("Gather", heads, graph.integers(*indices), axis=1)
        return graph.op("Reshape", taken, graph.integers(-1, len(indices) * spec.head_size))

    qkv = take(*range(0, 2 * spec.heads, 2), *range(2 * spec.heads, count))
    gate = graph.op("Sigmoid", take(*range(1, 2 * spec.heads, 2)))
    attended = net.attention(spec, qkv, qk_gains(net, module, spec))
    return out_projection(net, graph.op("Mul", attended, gate), module, spec)


def experts(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    config = net.decoder.config
    spec = ExpertsSpec(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.shared_expert_intermediate_size,
    )
    return mixture_of_experts(net, x, f"{layer}.mlp", spec)
