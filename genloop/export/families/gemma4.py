"""Gemma 4 is Gemma 3 with larger heads in its full-attention layers, and normalized values.

In the small models, the last layers attend to an earlier layer's keys and values, and every layer
has an embedding of its own. In the large ones, a full-attention layer's values are its keys.
One has experts beside each MLP.
"""

import logging
import re
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from genloop.export.decoder import AttentionSpec, Decoder
from genloop.export.families import fields
from genloop.export.families.gemma import scaled_embedding
from genloop.export.layers.attention import out_projection, qkv_projection
from genloop.export.layers.embedding import head
from genloop.export.layers.experts import ExpertsSpec, router
from genloop.export.layers.gelu_experts import gelu_experts
from genloop.export.layers.linear import linear
from genloop.export.layers.mlp import gated_mlp
from genloop.export.layers.norm import Residual, gain, norm, norm_without_gain
from genloop.export.network import Network
from genloop.export.refusals import refuse, require
from genloop.export.rows import Array, as_fp32

_log = logging.getLogger(__name__)

_PER_LAYER = {"head_dim", "num_key_value_heads"}


class _Keys(NamedTuple):
    """What a layer gives the later layers that share its cache."""

    layer: int
    key: ir.Value
    value: ir.Value
    key_gain: ir.Value


def describe(config: Any) -> Decoder:
    require(config, attention_bias=False)
    if _has_experts(config):
        require(config, hidden_activation="gelu_pytorch_tanh")
        if not 1 <= config.top_k_experts <= config.num_experts:
            refuse("top_k_experts", config.top_k_experts, f"1 to {config.num_experts}")
    if config.num_kv_shared_layers >= config.num_hidden_layers:
        refuse("num_kv_shared_layers", config.num_kv_shared_layers, "fewer than the layers")
    for changes in (config.to_dict().get("per_layer_config") or {}).values():
        if not changes.keys() <= _PER_LAYER:
            refuse("per_layer_config", changes, " and ".join(sorted(_PER_LAYER)))
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    for layer in layers:
        fields.head_size(layer.head_dim, largest=512)
    decoder = fields.llama_like(
        layers[0],
        forward,
        head_size=layers[0].head_dim,
        windows=fields.windows_by_layer_type(config),
        rotary=None,
        rotaries=fields.rotaries_by_layer_type(config, [layer.head_dim for layer in layers]),
        attention_scale=1,
        activation=fields.activation(config, "hidden_activation"),
        overflows_fp16=True,
    )
    return replace(decoder, config=config)


def forward(net: Network) -> ir.Value:
    config, op = net.decoder.config, net.graph.op
    if _has_experts(config) and net.target.device == "cpu" and net.target.quantization:
        _log.warning("On the CPU, --quantize leaves Gemma 4's experts in fp32.")
    tokens = scaled_embedding(net)
    stream = Residual(net, tokens)
    layer_inputs = _layer_inputs(net, tokens)
    latest: dict[str, _Keys] = {}
    for index in range(net.decoder.layers):
        layer = f"model.layers.{index}"
        x = _attention(net, stream.norm(f"{layer}.input_layernorm"), index, latest)
        stream.add(norm(net, x, f"{layer}.post_attention_layernorm"))

        is_wide = getattr(config, "use_double_wide_mlp", False) and _shares_cache(config, index)
        x = stream.norm(f"{layer}.pre_feedforward_layernorm")
        x = gated_mlp(net, x, f"{layer}.mlp", net.decoder.mlp * (2 if is_wide else 1))
        if _has_experts(config):
            x = norm(net, x, f"{layer}.post_feedforward_layernorm_1")
            x = op("Add", x, _experts(net, stream.value(), layer))
        stream.add(norm(net, x, f"{layer}.post_feedforward_layernorm"))

        if layer_inputs is not None:
            own = op("Gather", layer_inputs, net.graph.scalar(index, ir.DataType.INT64), axis=1)
            stream.add(_gated_input(net, stream.value(), own, layer))
        stream = Residual(net, op("Mul", stream.value(), net.tensor(f"{layer}.layer_scalar", 1)))
    return head(net, stream.norm("model.norm"), config.final_logit_softcapping)


def _has_experts(config: Any) -> bool:
    return bool(getattr(config, "enable_moe_block", False))


def _shares_cache(config: Any, index: int) -> bool:
    return bool(index >= config.num_hidden_layers - config.num_kv_shared_layers)


def _attention(net: Network, x: ir.Value, index: int, latest: dict[str, _Keys]) -> ir.Value:
    """`latest` has the keys and values that were last computed for each type of layer."""
    config, module = net.decoder.config, f"model.layers.{index}.self_attn"
    own, kind = config.per_layer_config[index], config.layer_types[index]
    spec = replace(
        net.decoder.attention(index), head_size=own.head_dim, kv_heads=own.num_key_value_heads
    )
    if _shares_cache(config, index):
        query = linear(net, x, net.decoder.hidden, {f"{module}.q_proj": spec.qkv_sizes[0]})
        spec = replace(spec, cache_of=latest[kind].layer)
        # The released checkpoints store these all the same.
        net.weights.ignore(re.compile(rf".*layers\.{index}\.self_attn\.[kv]_"))
    else:
        query, key, value = _project(net, x, module, spec)
        value = norm_without_gain(net, value, spec.kv_heads, spec.head_size)
        latest[kind] = _Keys(index, key, value, gain(net, f"{module}.k_norm", spec.head_size))
    keys = latest[kind]
    gains = [gain(net, f"{module}.q_norm", spec.head_size), keys.key_gain]
    attended = net.attention(spec, [query, keys.key, keys.value], gains)
    return out_projection(net, attended, module, spec)


def _project(net: Network, x: ir.Value, module: str, spec: AttentionSpec) -> list[ir.Value]:
    if spec.window or not net.decoder.config.attention_k_eq_v:
        return net.attention.split(spec, qkv_projection(net, x, module, spec))
    query = linear(net, x, net.decoder.hidden, {f"{module}.q_proj": spec.qkv_sizes[0]})
    key = linear(net, x, net.decoder.hidden, {f"{module}.k_proj": spec.qkv_sizes[1]})
    return [query, key, key]


def _experts(net: Network, x: ir.Value, layer: str) -> ir.Value:
    config, hidden = net.decoder.config, net.decoder.hidden
    spec = ExpertsSpec(
        count=config.num_experts, chosen=config.top_k_experts, size=config.moe_intermediate_size
    )
    router_gain = _vector(net, f"{layer}.router.scale", hidden) * hidden**-0.5
    gains = [net.graph.weight(f"{layer}.router.gain", (hidden,), lambda: router_gain)]
    logits = router(net, net.operators.norm(x, gains), f"{layer}.router.proj", spec.count)
    scales = _vector(net, f"{layer}.router.per_expert_scale", spec.count)
    x = norm(net, x, f"{layer}.pre_feedforward_layernorm_2")
    x = gelu_experts(net, x, logits, f"{layer}.experts", spec, scales)
    return norm(net, x, f"{layer}.post_feedforward_layernorm_2")


def _vector(net: Network, name: str, size: int) -> Array:
    net.weights.claim(net.stored(name), (size,))
    return as_fp32(net.weights.read(net.stored(name)))


def _layer_inputs(net: Network, tokens: ir.Value) -> ir.Value | None:
    """Each layer's own embedding of the tokens, `[tokens, layers, size]`, if the model has them."""
    decoder, graph, op = net.decoder, net.graph, net.graph.op
    size = getattr(decoder.config, "hidden_size_per_layer_input", 0)
    if not size:
        return None
    width, shape = decoder.layers * size, graph.integers(-1, decoder.layers, size)
    table = net.tensor("model.embed_tokens_per_layer.weight", decoder.vocabulary, width)
    looked_up = op("Mul", op("Gather", table, net.attention.input_ids()), graph.scalar(size**0.5))
    x = linear(net, tokens, decoder.hidden, {"model.per_layer_model_projection": width})
    x = op("Reshape", op("Mul", x, graph.scalar(decoder.hidden**-0.5)), shape)
    x = norm(net, x, "model.per_layer_projection_norm", size)
    return op("Mul", op("Add", x, op("Reshape", looked_up, shape)), graph.scalar(2**-0.5))


def _gated_input(net: Network, x: ir.Value, layer_input: ir.Value, layer: str) -> ir.Value:
    hidden, size = net.decoder.hidden, net.decoder.config.hidden_size_per_layer_input
    gate = net.operators.activate(linear(net, x, hidden, {f"{layer}.per_layer_input_gate": size}))
    x = net.graph.op("Mul", gate, layer_input)
    x = linear(net, x, size, {f"{layer}.per_layer_projection": hidden})
    return norm(net, x, f"{layer}.post_per_layer_input_norm")
