"""OLMo 2 and 3 normalize after each half of a layer, and not before it.

They normalize a token's queries as a whole, and so its keys. OLMo 3 has windows in most layers.
"""

from typing import Any

import onnx_ir as ir

from genloop.export.decoder import AttentionSpec, Decoder
from genloop.export.families import fields
from genloop.export.layers.attention import out_projection, qkv_projection
from genloop.export.layers.embedding import embedding, head
from genloop.export.layers.mlp import gated_mlp
from genloop.export.layers.norm import Residual, norm
from genloop.export.network import Network


def describe_olmo2(config: Any) -> Decoder:
    return fields.llama_like(config, forward, biased=fields.biases(config) - {"mlp"})


def describe_olmo3(config: Any) -> Decoder:
    return fields.llama_like(
        config,
        forward,
        biased=fields.biases(config) - {"mlp"},
        windows=fields.windows_by_layer_type(config),
        rotary=None,
        rotaries=fields.rotaries_by_layer_type(config),
    )


def forward(net: Network) -> ir.Value:
    stream = Residual(net, embedding(net))
    for index in range(net.decoder.layers):
        layer = f"model.layers.{index}"
        x = _attention(net, stream.value(), f"{layer}.self_attn", net.decoder.attention(index))
        stream.add(norm(net, x, f"{layer}.post_attention_layernorm"))
        x = gated_mlp(net, stream.value(), f"{layer}.mlp")
        stream.add(norm(net, x, f"{layer}.post_feedforward_layernorm"))
    return head(net, stream.norm("model.norm"))


def _attention(net: Network, x: ir.Value, module: str, spec: AttentionSpec) -> ir.Value:
    query, key, value = net.attention.split(spec, qkv_projection(net, x, module, spec))
    query = norm(net, query, f"{module}.q_norm", spec.qkv_sizes[0])
    key = norm(net, key, f"{module}.k_norm", spec.qkv_sizes[1])
    return out_projection(net, net.attention(spec, [query, key, value]), module, spec)
