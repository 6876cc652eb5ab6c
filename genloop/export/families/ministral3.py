"""Ministral 3 is Mistral with YaRN, whose queries grow with each original context that passes."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import llama, mistral
from genloop.export.layers.attention import out_projection, qkv_projection
from genloop.export.network import Network
from genloop.export.refusals import refuse


def describe(config: Any) -> Decoder:
    decoder, rope = mistral.describe(config), config.rope_parameters
    if rope["llama_4_scaling_beta"] and decoder.context > rope["original_max_position_embeddings"]:
        return replace(decoder, forward=forward)
    return decoder


def describe_text_model(config: Any) -> Decoder:
    """For `mistral3`, which puts a vision tower beside one of these."""
    kinds = {
        "ministral": mistral.describe_ministral,
        "ministral3": describe,
        "mistral": mistral.describe,
    }
    if config.model_type not in kinds:
        refuse("text_config's model_type", config.model_type, ", ".join(kinds))
    return kinds[config.model_type](config)


def forward(net: Network) -> ir.Value:
    rope, context = net.decoder.config.rope_parameters, net.decoder.context
    passed = np.arange(context)[:, None] // rope["original_max_position_embeddings"]
    growth = 1 + rope["llama_4_scaling_beta"] * np.log1p(passed)
    table = net.graph.weight("query_scales", growth.shape, lambda: growth)
    scales = net.graph.op("Gather", table, net.attention.positions())

    def attention(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
        module, spec = f"{layer}.self_attn", net.decoder.attention(index)
        query, key, value = net.attention.split(spec, qkv_projection(net, x, module, spec))
        query = net.graph.op("Mul", query, scales)
        return out_projection(net, net.attention(spec, [query, key, value]), module, spec)

    return llama.forward(net, attention)
