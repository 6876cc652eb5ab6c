"""gpt-oss has attention sinks, a window in every other layer, and experts with biases."""

from functools import partial
from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.experts.layouts import find_gpt_oss_experts
from genloop.export.families import fields, llama
from genloop.export.layers.attention import self_attention
from genloop.export.layers.experts import ExpertsSpec, chosen_experts, router
from genloop.export.network import Network

# Earlier releases of transformers 5 have these in their code, and not in the config.
_ALPHA, _LIMIT = 1.702, 7.0


def describe(config: Any) -> Decoder:
    return fields.llama_like(
        config,
        partial(llama.forward, attention=attention, mlp=experts),
        windows=fields.windows_by_layer_type(config),
        biased=fields.biases(config) - {"mlp"},
        activation="silu",  # The experts have a form of their own, whatever hidden_act says.
    )


def attention(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    module, spec = f"{layer}.self_attn", net.decoder.attention(index)
    return self_attention(net, x, module, spec, sinks=net.tensor(f"{module}.sinks", spec.heads))


def experts(net: Network, x: ir.Value, layer: str, index: int) -> ir.Value:
    config, module = net.decoder.config, f"{layer}.mlp.experts"
    count, size = config.num_local_experts, net.decoder.mlp
    gate_up_bias = net.tensor(f"{module}.gate_up_proj_bias", count, 2 * size)
    down_bias = net.tensor(f"{module}.down_proj_bias", count, net.decoder.hidden)
    # An expert clamps both projections, and computes gate * sigmoid(alpha * gate) * (up + 1).
    return chosen_experts(
        net,
        x,
        router(net, x, f"{layer}.mlp.router", count, bias=True),
        ExpertsSpec(count=count, chosen=config.num_experts_per_tok, size=size),
        find_gpt_oss_experts(net, module, count, size),
        (gate_up_bias, down_bias),
        activation_alpha=float(getattr(config, "swiglu_alpha", _ALPHA)),
        activation_beta=1.0,
        swiglu_limit=float(getattr(config, "swiglu_limit", _LIMIT)),
    )
