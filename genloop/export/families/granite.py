"""Granite is Llama with four multipliers.

They are folded into the weights, so that the graph is Llama's and the fused kernels run it. The
graph's residual stream is the model's divided by `residual_multiplier`. A norm does not notice
that, once its epsilon is scaled to match.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama
from genloop.export.layers.mlp import joined_mlp
from genloop.export.network import Network
from genloop.export.refusals import refuse, require


def describe(config: Any, mlp: llama.Block = llama.mlp) -> Decoder:
    for field in ("residual_multiplier", "attention_multiplier", "logits_scaling"):
        if getattr(config, field) <= 0:
            refuse(field, getattr(config, field), "a positive number")
    forward = partial(
        llama.forward,
        mlp=mlp,
        embedding_scale=config.embedding_multiplier / config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
    return fields.llama_like(
        config,
        forward,
        epsilon=config.rms_norm_eps / config.residual_multiplier**2,
        attention_scale=config.attention_multiplier,
        biased=fields.biases(config),
    )


def describe_granite4(config: Any) -> Decoder:
    """Granite 4 has one `model_type` for its dense models and for those with Mamba or experts."""
    if set(config.layer_types) - {"attention", "full_attention"}:
        refuse("layer_types", sorted(set(config.layer_types)), "Granite 4 without Mamba layers")
    require(config, num_local_experts=0, position_embedding_type="rope")
    return replace(describe(config, _shared_mlp), mlp=config.shared_intermediate_size)


def _shared_mlp(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    module = f"{layer}.shared_mlp"
    return joined_mlp(net, x, f"{module}.input_linear", f"{module}.output_linear")
