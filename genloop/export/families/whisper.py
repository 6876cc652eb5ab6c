"""Whisper: BART's modules with the norms in front, after two convolutions over a spectrogram."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.export.builder import CONTRIB
from genloop.export.cross_attention import DecoderAttention, EncoderAttention
from genloop.export.decoder import Decoder
from genloop.export.families.bart import describe_half, give_to_decoder, project
from genloop.export.layers.embedding import embedding, head, position_embedding
from genloop.export.layers.linear import linear
from genloop.export.layers.norm import Residual
from genloop.export.network import Network
from genloop.export.refusals import require
from genloop.protocol.manifest import FRAMES_PER_TOKEN

_KERNEL = 3


def describe(config: Any) -> Decoder:
    require(config, scale_embedding=False, activation_function="gelu")
    encoder = describe_half(config, "encoder", encode, config.max_source_positions)
    decoder = describe_half(config, "decoder", decode, config.max_target_positions)
    return replace(decoder, head="proj_out", encoder=encoder)


def encode(net: Network) -> None:
    graph, attention, encoder = net.graph, net.attention, net.decoder
    assert isinstance(attention, EncoderAttention)
    bins, frames = encoder.config.num_mel_bins, encoder.context * FRAMES_PER_TOKEN
    features = graph.input("input_features", ["batch", bins, frames], graph.float_type)
    x = _convolve(net, features, "model.encoder.conv1", bins, stride=1)
    x = _convolve(net, x, "model.encoder.conv2", encoder.hidden, stride=FRAMES_PER_TOKEN)
    positions = net.tensor("model.encoder.embed_positions.weight", encoder.context, encoder.hidden)
    x = graph.op("Add", graph.op("Transpose", x, perm=[0, 2, 1]), positions)
    stream = Residual(net, attention.pack(x))
    for index in range(encoder.layers):
        layer = f"model.encoder.layers.{index}"
        own = f"{layer}.self_attn"
        qkv = project(net, stream.norm(f"{own}_layer_norm"), own, "qkv")
        _add_attention(net, stream, attention.attend(qkv), own)
        _add_mlp(net, stream, layer)
    give_to_decoder(net, stream.norm("model.encoder.layer_norm"))


def decode(net: Network) -> ir.Value:
    attention, decoder = net.attention, net.decoder
    assert isinstance(attention, DecoderAttention)
    stream = Residual(net, embedding(net))
    stream.add(position_embedding(net, "model.decoder.embed_positions"))
    for index in range(decoder.layers):
        layer = f"model.decoder.layers.{index}"
        own, cross = f"{layer}.self_attn", f"{layer}.encoder_attn"
        qkv = _joined_qkv(net, stream.norm(f"{own}_layer_norm"), own)
        _add_attention(net, stream, attention(decoder.attention(index), qkv), own)
        [query] = project(net, stream.norm(f"{cross}_layer_norm"), cross, "q")
        _add_attention(net, stream, attention.cross(index, query, is_padded=False), cross)
        _add_mlp(net, stream, layer)
    return head(net, stream.norm("model.decoder.layer_norm"))


def _joined_qkv(net: Network, x: ir.Value, module: str) -> ir.Value:
    """One product in place of three, since a decoding step's time goes to launching kernels."""
    graph, hidden = net.graph, net.decoder.hidden
    product = linear(net, x, hidden, {f"{module}.{part}_proj": hidden for part in "qkv"})
    query_bias, value_bias = (net.tensor(f"{module}.{part}_proj.bias", hidden) for part in "qv")
    key_bias = graph.weight(f"zeros[{hidden}]", (hidden,), lambda: np.zeros(hidden, np.float32))
    return graph.op("Add", product, graph.op("Concat", query_bias, key_bias, value_bias, axis=0))


def _add_attention(net: Network, stream: Residual, attended: ir.Value, module: str) -> None:
    hidden = net.decoder.hidden
    stream.add(*_product_and_bias(net, attended, f"{module}.out_proj", hidden, hidden))


def _add_mlp(net: Network, stream: Residual, layer: str) -> None:
    hidden, inner = net.decoder.hidden, net.decoder.mlp
    x = stream.norm(f"{layer}.final_layer_norm")
    x_and_bias = _product_and_bias(net, x, f"{layer}.fc1", hidden, inner)
    x = net.graph.op("BiasGelu", *x_and_bias, domain=CONTRIB)
    stream.add(*_product_and_bias(net, x, f"{layer}.fc2", inner, hidden))


def _product_and_bias(
    net: Network, x: ir.Value, module: str, inputs: int, outputs: int
) -> tuple[ir.Value, ir.Value]:
    """The bias is left for the next operator to add, since Gemm would spend a kernel on it."""
    return linear(net, x, inputs, {module: outputs}), net.tensor(f"{module}.bias", outputs)


def _convolve(net: Network, x: ir.Value, module: str, channels: int, stride: int) -> ir.Value:
    weight = net.tensor(f"{module}.weight", net.decoder.hidden, channels, _KERNEL)
    bias = net.tensor(f"{module}.bias", net.decoder.hidden)
    x = net.graph.op("Conv", x, weight, bias, pads=[_KERNEL // 2] * 2, strides=[stride])
    return net.operators.activate(x)
