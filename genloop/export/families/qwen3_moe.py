"""Qwen3-MoE is Qwen3 with a mixture of experts in place of the MLP, in some layers or in all."""

from functools import partial
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama, qwen
from genloop.export.layers.experts import ExpertsSpec, mixture_of_experts
from genloop.export.network import Network
from genloop.export.refusals import refuse


def describe(config: Any) -> Decoder:
    if config.decoder_sparse_step < 1:
        refuse("decoder_sparse_step", config.decoder_sparse_step, "a positive number")
    return fields.llama_like(
        config,
        partial(llama.forward, attention=qwen.qwen3_attention, mlp=experts_or_mlp),
        windows=(fields.window(config),) * config.num_hidden_layers,
        biased=fields.biases(config) - {"mlp"},
    )


def experts_or_mlp(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    config = net.decoder.config
    is_sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    if not is_sparse or index in config.mlp_only_layers:
        return llama.mlp(net, x, layer, index)
    spec = ExpertsSpec(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
    )
    return mixture_of_experts(net, x, f"{layer}.mlp", spec)
