"""BART: learned positions, biases everywhere, and a layer norm after each sum."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from genloop.export.cross_attention import DecoderAttention, EncoderAttention
from genloop.export.decoder import Decoder
from genloop.export.families import fields
from genloop.export.layers.embedding import embedding, head
from genloop.export.layers.linear import linear
from genloop.export.layers.norm import norm
from genloop.export.network import Network

_UNUSED_POSITIONS = 2
"""The table of positions has this many rows before that of position 0."""


def describe(config: Any) -> Decoder:
    context = config.max_position_embeddings
    encoder = describe_half(config, "encoder", encode, context)
    return replace(describe_half(config, "decoder", decode, context), encoder=encoder)


def describe_half(config: Any, half: str, forward: Callable[..., Any], context: int) -> Decoder:
    """Whisper names its fields and its modules in the same way."""
    heads = getattr(config, f"{half}_attention_heads")
    other_half = "decoder" if half == "encoder" else "encoder"
    return Decoder(
        config=config,
        forward=forward,
        embedding=f"model.{half}.embed_tokens",
        embedding_aliases=("model.shared", f"model.{other_half}.embed_tokens"),
        vocabulary=config.vocab_size,
        context=context,
        hidden=config.d_model,
        mlp=getattr(config, f"{half}_ffn_dim"),
        heads=heads,
        kv_heads=heads,
        head_size=config.d_model // heads,
        windows=(None,) * getattr(config, f"{half}_layers"),
        norm="layer",
        epsilon=1e-5,
        activation=fields.activation(config, "activation_function", allows_relu=True),
        tied=config.tie_word_embeddings,
    )


def encode(net: Network) -> None:
    attention = net.attention
    assert isinstance(attention, EncoderAttention)
    x = _embed(net, "model.encoder")
    for index in range(net.decoder.layers):
        layer = f"model.encoder.layers.{index}"
        attended = attention.attend(project(net, x, f"{layer}.self_attn", "qkv"))
        x = _add_attention(net, x, attended, f"{layer}.self_attn")
        x = _add(net, x, _mlp(net, x, layer), f"{layer}.final_layer_norm")
    give_to_decoder(net, x)


def decode(net: Network) -> ir.Value:
    attention, decoder = net.attention, net.decoder
    assert isinstance(attention, DecoderAttention)
    x = _embed(net, "model.decoder")
    for index in range(decoder.layers):
        layer = f"model.decoder.layers.{index}"
        attended = attention(decoder.attention(index), project(net, x, f"{layer}.self_attn", "qkv"))
        x = _add_attention(net, x, attended, f"{layer}.self_attn")
        [query] = project(net, x, f"{layer}.encoder_attn", "q")
        x = _add_attention(net, x, attention.cross(index, query), f"{layer}.encoder_attn")
        x = _add(net, x, _mlp(net, x, layer), f"{layer}.final_layer_norm")
    logits = head(net, x)
    if "final_logits_bias" not in net.weights:
        return logits
    return net.graph.op("Add", logits, net.tensor("final_logits_bias", 1, decoder.vocabulary))


def project(net: Network, x: ir.Value, module: str, parts: str) -> list[ir.Value]:
    """Some of an attention's queries, keys and values. Whisper's keys have no bias."""
    hidden, keys_have_bias = net.decoder.hidden, net.decoder.config.model_type != "whisper"
    return [
        linear(
            net, x, hidden, {f"{module}.{part}_proj": hidden}, bias=keys_have_bias or part != "k"
        )
        for part in parts
    ]


def _attention_output(net: Network, x: ir.Value, module: str) -> ir.Value:
    hidden = net.decoder.hidden
    return linear(net, x, hidden, {f"{module}.out_proj": hidden}, bias=True)


def _mlp(net: Network, x: ir.Value, layer: str) -> ir.Value:
    hidden, inner = net.decoder.hidden, net.decoder.mlp
    x = net.operators.activate(linear(net, x, hidden, {f"{layer}.fc1": inner}, bias=True))
    return linear(net, x, inner, {f"{layer}.fc2": hidden}, bias=True)


def give_to_decoder(net: Network, x: ir.Value) -> None:
    """End the encoder's graph with the keys and values that each decoder layer makes of `x`."""
    assert isinstance(net.attention, EncoderAttention)
    config = net.decoder.config
    heads = config.decoder_attention_heads
    for index in range(config.decoder_layers):
        key_and_value = project(net, x, f"model.decoder.layers.{index}.encoder_attn", "kv")
        net.attention.give_to_decoder(index, key_and_value, heads, config.d_model // heads)


def _embed(net: Network, half: str) -> ir.Value:
    graph, hidden = net.graph, net.decoder.hidden
    tokens = embedding(net, math.sqrt(hidden) if net.decoder.config.scale_embedding else 1)
    name, context = net.stored(f"{half}.embed_positions.weight"), net.decoder.context
    net.weights.claim(name, (_UNUSED_POSITIONS + context, hidden))
    table = graph.weight(
        name, (context, hidden), lambda: net.weights.read(name)[_UNUSED_POSITIONS:]
    )
    positions = graph.op("Gather", table, net.attention.positions())
    return _add(net, tokens, positions, f"{half}.layernorm_embedding")


def _add_attention(net: Network, x: ir.Value, attended: ir.Value, module: str) -> ir.Value:
    return _add(net, x, _attention_output(net, attended, module), f"{module}_layer_norm")


def _add(net: Network, x: ir.Value, update: ir.Value, norm_module: str) -> ir.Value:
    return norm(net, net.graph.op("Add", x, update), norm_module)
