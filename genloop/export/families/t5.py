"""T5 and FLAN-T5: a learned bias for each distance in place of positions, and unscaled scores."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.export.cross_attention import DecoderAttention, EncoderAttention
from genloop.export.decoder import Decoder
from genloop.export.families import fields
from genloop.export.layers.embedding import embedding, head
from genloop.export.layers.linear import linear
from genloop.export.layers.norm import Residual
from genloop.export.network import Network

_TRAINED_CONTEXT = 512


def describe(config: Any) -> Decoder:
    decoder = Decoder(
        config=config,
        forward=decode,
        prefix="",
        embedding="decoder.embed_tokens",
        embedding_aliases=("shared", "encoder.embed_tokens"),
        vocabulary=config.vocab_size,
        context=_TRAINED_CONTEXT,
        limits_context=False,
        hidden=config.d_model,
        mlp=config.d_ff,
        heads=config.num_heads,
        kv_heads=config.num_heads,
        head_size=config.d_kv,
        windows=(None,) * config.num_decoder_layers,
        attention_scale=1.0,
        epsilon=config.layer_norm_epsilon,
        activation=fields.activation(config, "dense_act_fn", allows_relu=True),
        tied=True,
        overflows_fp16=True,
    )
    encoder = replace(
        decoder,
        forward=encode,
        embedding="encoder.embed_tokens",
        embedding_aliases=("shared", "decoder.embed_tokens"),
        windows=(None,) * config.num_layers,
    )
    return replace(decoder, encoder=encoder)


def encode(net: Network) -> None:
    attention, encoder = net.attention, net.decoder
    assert isinstance(attention, EncoderAttention)
    stream = Residual(net, embedding(net))
    attention.add_bias(_position_bias(net, "encoder", attention.distance()))
    for index in range(encoder.layers):
        layer = f"encoder.block.{index}.layer"
        qkv = _project(net, stream.norm(f"{layer}.0.layer_norm"), f"{layer}.0.SelfAttention", "qkv")
        stream.add(_output(net, attention.attend(qkv), f"{layer}.0.SelfAttention"))
        stream.add(_mlp(net, stream.norm(f"{layer}.1.layer_norm"), f"{layer}.1.DenseReluDense"))
    x = stream.norm("encoder.final_layer_norm")
    for index in range(encoder.config.num_decoder_layers):
        key_and_value = _project(net, x, f"decoder.block.{index}.layer.1.EncDecAttention", "kv")
        attention.give_to_decoder(index, key_and_value, encoder.heads, encoder.head_size)


def decode(net: Network) -> ir.Value:
    attention, decoder = net.attention, net.decoder
    assert isinstance(attention, DecoderAttention)
    stream = Residual(net, embedding(net))
    attention.add_bias(_position_bias(net, "decoder", attention.distance))
    for index in range(decoder.layers):
        layer = f"decoder.block.{index}.layer"
        own, cross = f"{layer}.0.SelfAttention", f"{layer}.1.EncDecAttention"
        qkv = _project(net, stream.norm(f"{layer}.0.layer_norm"), own, "qkv")
        stream.add(_output(net, attention(decoder.attention(index), qkv), own))
        [query] = _project(net, stream.norm(f"{layer}.1.layer_norm"), cross, "q")
        stream.add(_output(net, attention.cross(index, query), cross))
        stream.add(_mlp(net, stream.norm(f"{layer}.2.layer_norm"), f"{layer}.2.DenseReluDense"))
    # The first T5 checkpoints have this tensor, and nothing has ever read it.
    net.weights.leave_out("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight")
    scale = decoder.hidden**-0.5 if decoder.config.scale_decoder_outputs else 1
    return head(net, stream.norm("decoder.final_layer_norm", scale))


def _project(net: Network, x: ir.Value, module: str, parts: str) -> list[ir.Value]:
    hidden, inner = net.decoder.hidden, net.decoder.heads * net.decoder.head_size
    return [linear(net, x, hidden, {f"{module}.{part}": inner}) for part in parts]


def _output(net: Network, x: ir.Value, module: str) -> ir.Value:
    inner = net.decoder.heads * net.decoder.head_size
    return linear(net, x, inner, {f"{module}.o": net.decoder.hidden})


def _mlp(net: Network, x: ir.Value, module: str) -> ir.Value:
    hidden, inner = net.decoder.hidden, net.decoder.mlp
    if net.decoder.config.is_gated_act:
        gate, value = (linear(net, x, hidden, {f"{module}.wi_{part}": inner}) for part in (0, 1))
        x = net.graph.op("Mul", net.operators.activate(gate), value)
    else:
        x = net.operators.activate(linear(net, x, hidden, {f"{module}.wi": inner}))
    return linear(net, x, inner, {f"{module}.wo": hidden})


def _position_bias(net: Network, half: str, distance: ir.Value) -> ir.Value:
    """Each head's bias for each query and key. All of a half's layers share the first one's."""
    graph, config, heads = net.graph, net.decoder.config, net.decoder.heads
    buckets, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
    name = f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    net.weights.claim(name, (buckets, heads))
    # The table has a column for each distance up to the reach, beyond which the bias is the same.
    distances = np.arange(-reach, reach + 1)
    if half == "encoder":
        rows = _bucket(np.abs(distances), buckets // 2, reach) + (distances < 0) * (buckets // 2)
    else:
        rows = _bucket(distances.clip(min=0), buckets, reach)
    table = graph.weight(name, (heads, len(rows)), lambda: net.weights.read(name)[rows].T)
    lowest, highest = (graph.scalar(n, ir.DataType.INT64) for n in (-reach, reach))
    columns = graph.op("Add", graph.op("Clip", distance, lowest, highest), highest)
    return graph.op("Gather", table, columns, axis=1)


def _bucket(distances: NDArray[Any], buckets: int, reach: int) -> NDArray[Any]:
    """Half of the buckets hold one distance each. The others grow logarithmically."""
    exact = buckets // 2
    # In float32, as transformers has it, since some distances lie just on a bucket's edge.
    logs = np.log(distances.clip(min=exact).astype(np.float32) / np.float32(exact))
    far = exact + (logs / np.float32(math.log(reach / exact)) * (buckets - exact)).astype(int)
    return np.where(distances < exact, distances, far.clip(max=buckets - 1))
