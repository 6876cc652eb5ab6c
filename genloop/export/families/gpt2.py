"""GPT-2: learned positions, layer norms, an MLP with no gate, and biases everywhere."""

from typing import Any

import onnx_ir as ir

from genloop.export.decoder import Decoder
from genloop.export.families import fields
from genloop.export.layers.embedding import embedding, head, position_embedding
from genloop.export.layers.linear import linear
from genloop.export.layers.norm import Residual
from genloop.export.network import Network
from genloop.export.refusals import require


def describe(config: Any) -> Decoder:
    require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    require(config, add_cross_attention=False, is_causal=True)
    return Decoder(
        config=config,
        forward=forward,
        prefix="transformer.",
        embedding="transformer.wte",
        vocabulary=config.vocab_size,
        context=config.n_positions,
        hidden=config.n_embd,
        mlp=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=fields.head_size(config.n_embd // config.n_head, multiple_of=8),
        windows=(None,) * config.n_layer,
        norm="layer",
        epsilon=config.layer_norm_epsilon,
        activation=fields.activation(config, "activation_function"),
        biased=frozenset({"qkv", "attention_out", "mlp"}),
        tied=config.tie_word_embeddings,
    )


def forward(net: Network) -> ir.Value:
    def conv1d(x: ir.Value, module: str, width: int, size: int) -> ir.Value:
        return linear(net, x, width, {module: size}, bias=True, transposed=True)

    hidden, inner = net.decoder.hidden, net.decoder.mlp
    tokens = embedding(net)
    stream = Residual(net, position_embedding(net, "transformer.wpe"))
    stream.add(tokens)
    for index in range(net.decoder.layers):
        layer = f"transformer.h.{index}"
        qkv = conv1d(stream.norm(f"{layer}.ln_1"), f"{layer}.attn.c_attn", hidden, 3 * hidden)
        x = net.attention(net.decoder.attention(index), qkv)
        stream.add(conv1d(x, f"{layer}.attn.c_proj", hidden, hidden))
        x = conv1d(stream.norm(f"{layer}.ln_2"), f"{layer}.mlp.c_fc", hidden, inner)
        stream.add(conv1d(net.operators.activate(x), f"{layer}.mlp.c_proj", inner, hidden))
    return head(net, stream.norm("transformer.ln_f"))
