"""Mixtral is Mistral with a mixture of experts in place of each MLP."""

from functools import partial
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama
from genloop.export.layers.experts import ExpertsSpec, mixture_of_experts
from genloop.export.network import Network


def describe(config: Any) -> Decoder:
    windows = (fields.window(config),) * config.num_hidden_layers
    return fields.llama_like(config, partial(llama.forward, mlp=experts), windows=windows)


def experts(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    config = net.decoder.config
    spec = ExpertsSpec(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        size=net.decoder.mlp,
        parts=("w1", "w3", "w2"),
    )
    # transformers 5 renames the module as it stacks the experts, and can save them either way.
    is_renamed = net.stored(f"{layer}.mlp.experts.down_proj") in net.weights
    module = f"{layer}.mlp" if is_renamed else f"{layer}.block_sparse_moe"
    return mixture_of_experts(net, x, module, spec)
