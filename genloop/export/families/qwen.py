"""Qwen2 is Llama with biases on its queries, keys and values. Qwen3 normalizes its heads."""

from functools import partial
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama
from genloop.export.layers.attention import self_attention
from genloop.export.network import Network


def describe_qwen2(config: Any) -> Decoder:
    windows = fields.windows_by_layer_type(config)
    return fields.llama_like(config, llama.forward, windows=windows, biased=frozenset({"qkv"}))


def describe_qwen3(config: Any) -> Decoder:
    return fields.llama_like(
        config,
        partial(llama.forward, attention=qwen3_attention),
        windows=fields.windows_by_layer_type(config),
        biased=fields.biases(config) - {"mlp"},
    )


def qwen3_attention(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    return self_attention(net, x, f"{layer}.self_attn", net.decoder.attention(index), qk_norm=True)
