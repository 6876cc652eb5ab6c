"""Llama, whose architecture most other families vary."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields
from genloop.export.layers.attention import self_attention
from genloop.export.layers.embedding import embedding, head
from genloop.export.layers.mlp import gated_mlp
from genloop.export.layers.norm import Residual
from genloop.export.network import Network

Block = Callable[[Network, ir.Value, str, int], ir.Value]
"""Half a layer. It takes the normalized stream, and the layer's name and index."""


def describe(config: Any) -> Decoder:
    return fields.llama_like(config, forward, biased=fields.biases(config))


def attention(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    return self_attention(net, x, f"{layer}.self_attn", net.decoder.attention(index))


def mlp(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    return gated_mlp(net, x, f"{layer}.mlp")


def forward(
    net: Network,
    attention: Block = attention,
    mlp: Block = mlp,
    *,
    embedding_scale: float = 1,
    logit_scale: float = 1,
) -> ir.Value:
    stream = Residual(net, embedding(net, embedding_scale))
    for index in range(net.decoder.layers):
        layer = f"model.layers.{index}"
        stream.add(attention(net, stream.norm(f"{layer}.input_layernorm"), layer, index))
        stream.add(mlp(net, stream.norm(f"{layer}.post_attention_layernorm"), layer, index))
    return head(net, stream.norm("model.norm", logit_scale))
