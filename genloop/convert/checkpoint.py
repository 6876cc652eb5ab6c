"""A decoder that was read from a graph, as the config and the tensors that transformers has."""

import json
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors.numpy import save_file

from genloop.convert.attention import Attention
from genloop.convert.blocks import Linear, Norm
from genloop.convert.decoder import Decoder, Layer
from genloop.convert.graph import Floats, Graph, MismatchError
from genloop.convert.rotary import rope_parameters
from genloop.export.files import optional_json
from genloop.repository.source import tokenizer_files

T = TypeVar("T", bound=Hashable)
Config = dict[str, Any]
Tensors = dict[str, Floats]

_THREADS = 4
_COPIED_COLUMNS = 64


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    family: str
    vocabulary: int
    context: int
    head_size: int
    windows: list[int | None]
    empty_pasts: list[int]
    """For each layer, how long a past the file takes before its first token."""
    config: Config
    tensors: Tensors
    """Most are views of the ONNX file's own data."""

    def write(self, folder: Path, tokenizer: Path) -> None:
        """Fill the empty `folder`, with links to the files of the tokenizer's folder."""
        given = optional_json(tokenizer / "config.json")
        special = {name: given.get(name) for name in ("bos_token_id", "eos_token_id")}
        (folder / "config.json").write_text(json.dumps(self.config | special))
        # With a file for each tensor, only a few of them are in memory at once.
        files = {name: f"{name}.safetensors" for name in self.tensors}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

        def save(name: str) -> None:
            save_file({name: _contiguous(self.tensors[name])}, folder / files[name])

        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(save, files))
        for path in tokenizer_files(tokenizer):
            link = folder / path.relative_to(tokenizer)
            if not link.exists():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(path.absolute())


def as_checkpoint(graph: Graph, decoder: Decoder, context: int | None) -> Checkpoint:
    """`context` is used only if the graph has no table that limits its positions."""
    layers = decoder.layers
    norms = [decoder.final_norm]
    for layer in layers:
        norms += [layer.attention_norm, layer.mlp_norm, *_qk_norms(layer)]
    epsilon = _uniform("norms' epsilons", (norm.epsilon for norm in norms))
    is_layer_norm = _uniform("kinds of norm", (norm.bias is not None for norm in norms))
    _uniform("layers", map(_form, layers))
    if decoder.head.bias is not None:
        raise MismatchError("Its head has a bias.")
    if is_layer_norm:
        config, tensors = _gpt2(decoder, epsilon)
    else:
        config, tensors = _llama(graph, decoder, epsilon, context)
    # Where the head differs from the embedding, the exporter keeps both.
    config |= {"vocab_size": len(decoder.embedding), "tie_word_embeddings": True}
    tensors["lm_head.weight"] = decoder.head.weight.T
    if graph.precision == "fp16" and not all(map(_fits_fp16, tensors.values())):
        raise MismatchError("Some of its weights are fp16, and others need fp32.")
    return Checkpoint(
        family=config["model_type"],
        vocabulary=len(decoder.embedding),
        context=config["n_positions" if is_layer_norm else "max_position_embeddings"],
        head_size=layers[0].attention.head_size,
        windows=[layer.attention.window for layer in layers],
        empty_pasts=[layer.attention.empty_past for layer in layers],
        config=config,
        tensors=tensors,
    )


def _gpt2(decoder: Decoder, epsilon: float) -> tuple[Config, Tensors]:
    first = decoder.layers[0]
    attention, hidden = first.attention, decoder.embedding.shape[1]
    if (
        decoder.positions is None
        or len(first.mlp_in) != 1
        or _qk_norms(first)
        or any(linear.bias is None for linear in _linears(first))
        or any(linear.width != hidden for linear in _qkv(first))
        or any(a.window or a.query.rotary or a.key.rotary for a in _attentions(decoder))
    ):
        raise MismatchError("It has LayerNorm, and is not laid out as GPT-2 is.")
    config = {
        "model_type": "gpt2",
        "n_positions": len(decoder.positions),
        "n_embd": hidden,
        "n_inner": first.mlp_in[0].width,
        "n_head": hidden // attention.head_size,
        "n_layer": len(decoder.layers),
        "layer_norm_epsilon": epsilon,
        "activation_function": first.activation,
    }
    tensors = {"wte.weight": decoder.embedding, "wpe.weight": decoder.positions}
    tensors |= _norm("ln_f", decoder.final_norm)
    for index, layer in enumerate(decoder.layers):
        qkv = _qkv(layer)
        weight = np.hstack([linear.weight for linear in qkv])
        bias = np.hstack([linear.bias for linear in qkv if linear.bias is not None])
        linears = {
            "attn.c_attn": Linear(None, weight, bias),
            "attn.c_proj": layer.attention_out,
            "mlp.c_fc": layer.mlp_in[0],
            "mlp.c_proj": layer.mlp_out,
        }
        for name, linear in linears.items():
            tensors |= _module(f"h.{index}.{name}", linear.weight, linear.bias)
        tensors |= _norm(f"h.{index}.ln_1", layer.attention_norm)
        tensors |= _norm(f"h.{index}.ln_2", layer.mlp_norm)
    return config, tensors


def _llama(
    graph: Graph, decoder: Decoder, epsilon: float, context: int | None
) -> tuple[Config, Tensors]:
    first = decoder.layers[0]
    parts = [part for a in _attentions(decoder) for part in (a.query, a.key)]
    rotary = _uniform("rotary embeddings", (part.rotary for part in parts))
    size = first.attention.head_size
    if rotary is None or decoder.positions is not None or len(first.mlp_in) != 2:
        raise MismatchError("It has RMSNorm, and is not laid out as Llama is.")
    if rotary.head_size(graph) != size:
        raise MismatchError("It rotates only a part of each head.")
    angles = rotary.arrays(graph)
    context = len(angles[0]) if len(angles) == 2 else context
    if not context:
        raise MismatchError("No config.json beside it or the tokenizer gives its context length.")
    config = _llama_variant(decoder) | {
        "max_position_embeddings": context,
        "hidden_size": decoder.embedding.shape[1],
        "intermediate_size": first.mlp_in[0].width,
        "num_attention_heads": first.attention.query.linear.width // size,
        "num_key_value_heads": first.attention.value.width // size,
        "head_dim": size,
        "num_hidden_layers": len(decoder.layers),
        "rms_norm_eps": epsilon,
        "hidden_act": first.activation,
        "rope_parameters": rope_parameters(angles),
    }
    names = [f"self_attn.{part}_proj" for part in "qkvo"]
    names += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    tensors = {"embed_tokens.weight": decoder.embedding} | _norm("norm", decoder.final_norm)
    for index, layer in enumerate(decoder.layers):
        prefix = f"layers.{index}."
        for name, linear in zip(names, _linears(layer), strict=True):
            tensors |= _module(prefix + name, linear.weight.T, linear.bias)
        tensors |= _norm(f"{prefix}input_layernorm", layer.attention_norm)
        tensors |= _norm(f"{prefix}post_attention_layernorm", layer.mlp_norm)
        for part, norm in zip("qk", _qk_norms(layer), strict=False):
            tensors |= _norm(f"{prefix}self_attn.{part}_norm", norm)
    return config, tensors


def _llama_variant(decoder: Decoder) -> Config:
    """The family that has this decoder's biases, Q/K norms and windows, with its own fields."""
    first = decoder.layers[0]
    qkv_bias = _uniform("Q, K and V biases", (part.bias is not None for part in _qkv(first)))
    mlp = (*first.mlp_in, first.mlp_out)
    mlp_bias = _uniform("MLP biases", (part.bias is not None for part in mlp))
    out_bias = first.attention_out.bias is not None
    qk_norms = len(_qk_norms(first))

    windows = [attention.window for attention in _attentions(decoder)]
    sizes = [window for window in windows if window is not None]
    window = _uniform("sliding windows", sizes) if sizes else None
    windowed = {
        "use_sliding_window": bool(sizes),
        "sliding_window": window,
        "layer_types": ["full_attention" if w is None else "sliding_attention" for w in windows],
    }
    if not (qk_norms or sizes) and qkv_bias == out_bias:
        return {"model_type": "llama", "attention_bias": qkv_bias, "mlp_bias": mlp_bias}
    if qk_norms == 2 and qkv_bias == out_bias and not mlp_bias:
        return {"model_type": "qwen3", "attention_bias": qkv_bias} | windowed
    if qk_norms or out_bias or mlp_bias:
        raise MismatchError("No family that genloop knows has its biases, Q/K norms and windows.")
    if qkv_bias:
        return {"model_type": "qwen2"} | windowed
    if None in windows:
        return {"model_type": "ministral"} | windowed
    return {"model_type": "mistral", "sliding_window": window}


def _uniform(what: str, values: Iterable[T]) -> T:
    first, *others = set(values)
    if others:
        raise MismatchError(f"Its {what} differ from each other.")
    return first


def _fits_fp16(tensor: Floats) -> bool:
    with np.errstate(over="ignore"):
        return tensor.dtype == np.float16 or np.array_equal(tensor.astype(np.float16), tensor)


def _form(layer: Layer) -> Hashable:
    """What a config says once for all layers."""
    linears = tuple((linear.weight.shape, linear.bias is None) for linear in _linears(layer))
    attention = layer.attention
    normed = (attention.query.norm is None, attention.key.norm is None)
    return linears, normed, attention.head_size, layer.activation


def _attentions(decoder: Decoder) -> list[Attention]:
    return [layer.attention for layer in decoder.layers]


def _qkv(layer: Layer) -> list[Linear]:
    return [layer.attention.query.linear, layer.attention.key.linear, layer.attention.value]


def _linears(layer: Layer) -> list[Linear]:
    return [*_qkv(layer), layer.attention_out, *layer.mlp_in, layer.mlp_out]


def _qk_norms(layer: Layer) -> list[Norm]:
    return [part.norm for part in (layer.attention.query, layer.attention.key) if part.norm]


def _norm(name: str, norm: Norm) -> Tensors:
    return _module(name, norm.gain, norm.bias)


def _module(name: str, weight: Floats, bias: Floats | None) -> Tensors:
    return {f"{name}.weight": weight} | ({} if bias is None else {f"{name}.bias": bias})


def _contiguous(array: Floats) -> Floats:
    """Copy a transposed matrix in strips that fit the CPU's cache, which is many times faster."""
    if array.flags.c_contiguous or array.ndim != 2:
        return np.ascontiguousarray(array)
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _COPIED_COLUMNS):
        columns = slice(start, start + _COPIED_COLUMNS)
        copy[:, columns] = array[:, columns]
    return copy
