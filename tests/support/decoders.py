"""Random decoders for the fused kernels, in shapes that no loop divides evenly."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from genloop.protocol.limits import Capacity
from genloop.worker.kernels.decoder import Attention, Decoder, Layer, Linear, Lora

CAPACITY = Capacity(2304, 64, blocks=80, block_size=256, prefill_tokens=256, vocabulary=0)
ADAPTERS = 4
"""The base model, and three that share the ranks."""


@dataclass(frozen=True)
class Shape:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocabulary: int = 301
    format: str = "half"
    group: int = 32
    zero_points: bool = False
    bias: bool = False
    qk_norms: bool = False
    window: int | None = None
    rotary_size: int | None = None
    like_gemma: bool = False
    lora_rank: int = 0


SHAPES = {
    "narrow": Shape(72, 3, 3, 16, 104),
    "nine heads": Shape(576, 9, 3, 64, 1544, vocabulary=1003, bias=True),
    "several rounds": Shape(2120, 7, 1, 128, 2312, qk_norms=True),
    "large group": Shape(136, 12, 1, 80, 200, window=37, rotary_size=32),
    "long window": Shape(96, 4, 2, 96, 64, window=700, qk_norms=True, bias=True),
    "gemma": Shape(600, 4, 2, 256, 328, qk_norms=True, window=300, like_gemma=True),
    "lora": Shape(136, 4, 2, 32, 2120, lora_rank=48, bias=True),
    "lora, many ranks": Shape(72, 3, 1, 16, 104, lora_rank=272),
    "int8": Shape(608, 4, 2, 64, 2336, format="int8", bias=True),
    "int4": Shape(608, 4, 2, 32, 4256, format="int4"),
    "int4, zero points": Shape(384, 2, 1, 64, 704, format="int4", group=128, zero_points=True),
    "fp8": Shape(592, 4, 2, 64, 2336, format="fp8", group=128),
}


def random_decoder(shape, half, layers=2):
    """A decoder, and its weights and its full caches by name."""
    chance, tensors = np.random.default_rng(0), {}

    def add(values, dtype=half):
        tensors[name := f"t{len(tensors)}"] = np.asarray(values).astype(dtype)
        return name

    def linear(outputs, inputs, kind=shape.format, rank=shape.lora_rank):
        fields = {"bias": add(chance.normal(0, 0.5, outputs))} if shape.bias else {}
        groups = -(-inputs // shape.group)
        scales = chance.uniform(0.5, 1.5, (outputs, groups)) / inputs**0.5
        if kind == "half":
            fields["weights"] = add(chance.normal(0, inputs**-0.5, (outputs, inputs)))
        elif kind == "fp8":
            values = chance.normal(0, 60, (outputs, inputs)).clip(-448, 448)
            fields["weights"] = add(values, ml_dtypes.float8_e4m3fn)
            fields["scales"] = add(scales / 60, np.float32)
        else:
            per_byte, spread = (2, 8) if kind == "int4" else (1, 74)
            size = (outputs, groups, shape.group // per_byte)
            fields["weights"] = add(chance.integers(256, size=size), np.uint8)
            fields["scales"] = add(scales * chance.choice([-1, 1], scales.shape) / spread)
        if shape.zero_points and kind == "int4":
            size = (outputs, -(-groups // 2))
            fields["zero_points"] = add(chance.integers(256, size=size), np.uint8)
        if rank:
            fields["lora"] = Lora(
                rank=rank,
                a=add(chance.normal(0, inputs**-0.5, (rank, inputs))),
                b=add(chance.normal(0, rank**-0.5, (outputs, rank))),
                own_ranks=add(np.arange(ADAPTERS)[:, None] == 1 + np.arange(rank) % 3, bool),
            )
        group = 0 if kind == "half" else shape.group
        return Linear(outputs=outputs, inputs=inputs, format=kind, group=group, **fields)

    def gain(size):
        return add(chance.uniform(0.5, 1.5, size))

    def cache():
        block = chance.normal(0, 1, (1021, shape.kv_heads, shape.head_size)).astype(half)
        return add(np.resize(block, (CAPACITY.blocks, CAPACITY.block_size, *block.shape[1:])))

    size, rotary_size = shape.head_size, shape.rotary_size or shape.head_size
    frequencies = 1e4 ** -(np.arange(0, rotary_size, 2) / rotary_size)
    angles = np.outer(np.arange(CAPACITY.max_context), frequencies)
    cos, sin = add(np.cos(angles)), add(np.sin(angles))

    def layer(window):
        return Layer(
            attention_gain=gain(shape.hidden),
            qkv=linear((shape.heads + 2 * shape.kv_heads) * size, shape.hidden),
            attention=Attention(
                heads=shape.heads,
                kv_heads=shape.kv_heads,
                head_size=size,
                rotary_size=rotary_size,
                scale=2 * size**-0.5,
                qk_epsilon=1e-6,
            ),
            query_gain=gain(size) if shape.qk_norms else "",
            key_gain=gain(size) if shape.qk_norms else "",
            cos=cos,
            sin=sin,
            key_cache=cache(),
            value_cache=cache(),
            window=window,
            attention_out=linear(shape.hidden, shape.heads * size),
            mlp_gain=gain(shape.hidden),
            gate_and_value=linear(2 * shape.mlp, shape.hidden),
            mlp_out=linear(shape.hidden, shape.mlp),
            activation="gelu_tanh" if shape.like_gemma else "silu",
            post_attention_gain=gain(shape.hidden) if shape.like_gemma else "",
            post_mlp_gain=gain(shape.hidden) if shape.like_gemma else "",
        )

    decoder = Decoder(
        is_bf16=half is ml_dtypes.bfloat16,
        epsilon=1e-5,
        embedding=add(chance.normal(0, 0.3, (shape.vocabulary, shape.hidden))),
        embedding_scale=add([3.5]) if shape.like_gemma else "",
        layers=tuple(layer(None if index else shape.window) for index in range(layers)),
        final_gain=gain(shape.hidden),
        head=linear(shape.vocabulary, shape.hidden, shape.format.replace("int4", "int8"), 0),
    )
    return decoder, tensors
