"""What the kernels compute, in NumPy and float64. Tests hold them to this."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.worker.kernels.decoder import BITS, Decoder, Layer, Linear

Floats = NDArray[np.float64]
Tensors = Mapping[str, NDArray[Any]]


def step(
    decoder: Decoder,
    tensors: Tensors,
    ids: NDArray[np.int32],
    positions: NDArray[np.int32],
    blocks: NDArray[np.int32],
) -> Floats:
    """Every token's logits. `blocks` has a row for each token, and the caches are updated."""
    stream = tensors[decoder.embedding][ids].astype(np.float64)

    def normed(gain: str) -> Floats:
        return rms_norm(stream, tensors[gain], decoder.epsilon)

    for layer in decoder.layers:
        qkv = product(layer.qkv, tensors, normed(layer.attention_gain))
        attended = attention(layer, tensors, qkv, positions, blocks)
        stream += product(layer.attention_out, tensors, attended)
        both = product(layer.gate_and_value, tensors, normed(layer.mlp_gain))
        gate, value = np.split(both, 2, axis=1)
        stream += product(layer.mlp_out, tensors, gate / (1 + np.exp(-gate)) * value)
    return product(decoder.head, tensors, normed(decoder.final_gain))


def rms_norm(x: Floats, gain: NDArray[Any], epsilon: float) -> Floats:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain.astype(float))


def product(linear: Linear, tensors: Tensors, x: Floats) -> Floats:
    bias = tensors[linear.bias].astype(float) if linear.bias else 0
    return x @ dequantized(linear, tensors).T + bias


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
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
