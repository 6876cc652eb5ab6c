"""What the kernels compute, in NumPy and float64. Tests hold them to this."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.worker.kernels.decoder import BITS, Activation, Decoder, Layer, Linear

Floats = NDArray[np.float64]
Tensors = Mapping[str, NDArray[Any]]


def step(
    decoder: Decoder,
    tensors: Tensors,
    ids: NDArray[np.int32],
    positions: NDArray[np.int32],
    blocks: NDArray[np.int32],
    adapters: NDArray[np.int32],
) -> Floats:
    """Every token's logits. `blocks` has a row for each token, and the caches are updated."""
    stream = tensors[decoder.embedding][ids].astype(np.float64)

    if decoder.embedding_scale:
        stream *= tensors[decoder.embedding_scale].astype(float)

    def normed(x: Floats, gain: str) -> Floats:
        return rms_norm(x, tensors[gain], decoder.epsilon) if gain else x

    def times(linear: Linear, x: Floats) -> Floats:
        return product(linear, tensors, x, adapters)

    for layer in decoder.layers:
        qkv = times(layer.qkv, normed(stream, layer.attention_gain))
        attended = attention(layer, tensors, qkv, positions, blocks)
        stream += normed(times(layer.attention_out, attended), layer.post_attention_gain)
        gate, value = np.split(times(layer.gate_and_value, normed(stream, layer.mlp_gain)), 2, 1)
        gated = activate(gate, layer.activation) * value
        stream += normed(times(layer.mlp_out, gated), layer.post_mlp_gain)
    return times(decoder.head, normed(stream, decoder.final_gain))


def activate(x: Floats, kind: Activation) -> Floats:
    if kind == "silu":
        return np.asarray(x / (1 + np.exp(-x)))
    return np.asarray(x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))))


def rms_norm(x: Floats, gain: NDArray[Any], epsilon: float) -> Floats:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain.astype(float))


def product(linear: Linear, tensors: Tensors, x: Floats, adapters: NDArray[np.int32]) -> Floats:
    result = x @ dequantized(linear, tensors).T
    if linear.bias:
        result += tensors[linear.bias].astype(float)
    if linear.lora:
        a, b = (tensors[name].astype(float) for name in (linear.lora.a, linear.lora.b))
        result += (x @ a.T * tensors[linear.lora.own_ranks][adapters]) @ b.T
    return result


def dequantized(linear: Linear, tensors: Tensors) -> Floats:
    def by_row(name: str) -> NDArray[Any]:
        return tensors[name].reshape(linear.outputs, -1)

    def by_column(of_groups: NDArray[Any]) -> Floats:
        return of_groups.astype(float).repeat(linear.group, axis=1)[:, : linear.inputs]

    stored = by_row(linear.weights)
    weights = (_nibbles(stored) if linear.format == "int4" else stored).astype(float)
    weights = weights[:, : linear.inputs]
    if linear.zero_points:
        weights -= by_column(_nibbles(by_row(linear.zero_points)))
    elif linear.format in ("int4", "int8"):
        weights -= 2 ** (BITS[linear.format] - 1)
    return weights * by_column(by_row(linear.scales)) if linear.scales else weights


def attention(
    layer: Layer,
    tensors: Tensors,
    qkv: Floats,
    positions: NDArray[np.int32],
    blocks: NDArray[np.int32],
) -> Floats:
    sizes = layer.attention
    heads = qkv.reshape(len(qkv), -1, sizes.head_size)
    queries, keys, values = np.split(heads, [sizes.heads, -sizes.kv_heads], axis=1)
    if layer.query_gain:
        queries = rms_norm(queries, tensors[layer.query_gain], sizes.qk_epsilon)
        keys = rms_norm(keys, tensors[layer.key_gain], sizes.qk_epsilon)
    cos, sin = (tensors[name][positions, None].astype(float) for name in (layer.cos, layer.sin))
    queries, keys = _rotated(queries, cos, sin), _rotated(keys, cos, sin)

    key_cache, value_cache = tensors[layer.key_cache], tensors[layer.value_cache]
    block_size = key_cache.shape[1]
    own = blocks[np.arange(len(qkv)), positions // block_size], positions % block_size
    key_cache[own], value_cache[own] = keys, values
    results = []
    for query, position, table in zip(queries, positions, blocks, strict=True):
        seen = np.arange(position + 1)[-(layer.window or 0) :]
        places = table[seen // block_size], seen % block_size
        grouped = query.reshape(sizes.kv_heads, -1, sizes.head_size)
        scores = np.einsum("kgc,pkc->kgp", grouped, key_cache[places].astype(float)) * sizes.scale
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        results.append(np.einsum("kgp,pkc->kgc", weights, value_cache[places].astype(float)))
    return np.reshape(results, (len(qkv), -1))


def _rotated(x: Floats, cos: Floats, sin: Floats) -> Floats:
    half = cos.shape[-1]
    first, second, rest = np.split(x, [half, 2 * half], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    pairs: NDArray[np.uint8] = np.stack([packed & 15, packed >> 4], axis=-1)
    return pairs.reshape(len(packed), -1)
