"""Gemma 2 and 3 have a norm after each half of a layer as well as before it.

Gemma 2 caps its attention scores and its logits. Gemma 3 normalizes its query and key heads, and
turns them faster in the layers that have a window.
"""

from functools import partial
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields
from genloop.export.layers.attention import self_attention
from genloop.export.layers.embedding import embedding, head
from genloop.export.layers.mlp import gated_mlp
from genloop.export.layers.norm import Residual, norm
from genloop.export.network import Network
from genloop.export.refusals import refuse


def describe_gemma2(config: Any) -> Decoder:
    return _describe(config, qk_norm=False, attention_softcap=config.attn_logit_softcapping)


def describe_gemma3(config: Any) -> Decoder:
    rotaries = fields.rotaries_by_layer_type(config)
    return _describe(config, qk_norm=True, rotary=None, rotaries=rotaries)


def _describe(config: Any, qk_norm: bool, **own: Any) -> Decoder:
    if getattr(config, "use_bidirectional_attention", None):
        refuse("use_bidirectional_attention", True, "causal attention")
    return fields.llama_like(
        config,
        partial(forward, qk_norm=qk_norm),
        windows=fields.windows_by_layer_type(config),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        activation=fields.activation(config, "hidden_activation"),
        biased=fields.biases(config) - {"mlp"},
        gain_offset=1,
        overflows_fp16=True,
        **own,
    )


def scaled_embedding(net: Network) -> ir.Value:
    return net.graph.op("Mul", embedding(net), net.graph.scalar(net.decoder.hidden**0.5))


def forward(net: Network, qk_norm: bool) -> ir.Value:
    stream = Residual(net, scaled_embedding(net))
    for index in range(net.decoder.layers):
        layer, spec = f"model.layers.{index}", net.decoder.attention(index)
        x = stream.norm(f"{layer}.input_layernorm")
        x = self_attention(net, x, f"{layer}.self_attn", spec, qk_norm=qk_norm)
        stream.add(norm(net, x, f"{layer}.post_attention_layernorm"))
        x = gated_mlp(net, stream.norm(f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
        stream.add(norm(net, x, f"{layer}.post_feedforward_layernorm"))
    return head(net, stream.norm("model.norm"), net.decoder.config.final_logit_softcapping)
