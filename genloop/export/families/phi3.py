"""Phi-3 and Phi-4 are Llama with their matrices already joined, and may turn part of each head."""

import logging
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama
from genloop.export.layers.attention import out_projection
from genloop.export.layers.linear import linear
from genloop.export.layers.mlp import joined_mlp
from genloop.export.network import Network

_log = logging.getLogger(__name__)


def describe(config: Any) -> Decoder:
    windows = (fields.window(config),) * config.num_hidden_layers
    return fields.llama_like(config, forward, partial_rotary=True, windows=windows)


def forward(net: Network) -> ir.Value:
    stated = net.decoder.config.max_position_embeddings
    if net.decoder.context < stated:
        _log.warning(
            "The context is %d tokens, as far as LongRoPE's short factors go. For %d, replace "
            "short_factor in config.json with a copy of long_factor.",
            net.decoder.context,
            stated,
        )
    return llama.forward(net, _attention, _mlp)


def _attention(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    module, spec = f"{layer}.self_attn", net.decoder.attention(index)
    qkv = linear(net, x, net.decoder.hidden, {f"{module}.qkv_proj": sum(spec.qkv_sizes)})
    return out_projection(net, net.attention(spec, qkv), module, spec)


def _mlp(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    return joined_mlp(net, x, f"{layer}.mlp.gate_up_proj", f"{layer}.mlp.down_proj")
