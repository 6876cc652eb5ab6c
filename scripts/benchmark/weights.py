"""Random weights in the shapes of real models."""

import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import tokenizers
from safetensors.numpy import save_file

# Drawing eight billion numbers takes minutes, so matrices go round these. It is prime, so that
# rows do not repeat.
_DRAWN = 4_000_037
# It stands for 2 ** -7, which makes random 4-bit floats about as large as the other weights.
_MXFP4_EXPONENT = 120

Config = dict[str, Any]


class Tensor(NamedTuple):
    dims: tuple[int, ...]
    read: float = 1
    """The share of it that a step of one token reads."""
    fill: float | None = None
    """Every element's value. Without one they are random."""
    dtype: str | None = None
    """NumPy's name for its type, if that is not the config's."""


Tensors = dict[str, Tensor]


class Shape(NamedTuple):
    config: Config
    """What config.json holds, with nothing left to an engine's own defaults."""
    layer: Callable[[Config, int], Tensors]
    """The tensors of the layer of that index, by their names inside it."""


def llama_layer(config: Config, index: int) -> Tensors:
    hidden, mlp, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    query, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    return {
        "input_layernorm.weight": Tensor((hidden,), fill=1),
        "self_attn.q_proj.weight": Tensor((query, hidden)),
        "self_attn.k_proj.weight": Tensor((kv, hidden)),
        "self_attn.v_proj.weight": Tensor((kv, hidden)),
        "self_attn.o_proj.weight": Tensor((hidden, query)),
        "post_attention_layernorm.weight": Tensor((hidden,), fill=1),
        "mlp.gate_proj.weight": Tensor((mlp, hidden)),
        "mlp.up_proj.weight": Tensor((mlp, hidden)),
        "mlp.down_proj.weight": Tensor((hidden, mlp)),
    }


def gemma3_layer(config: Config, index: int) -> Tensors:
    return llama_layer(config, index) | {
        "self_attn.q_norm.weight": Tensor((config["head_dim"],)),
        "self_attn.k_norm.weight": Tensor((config["head_dim"],)),
        "pre_feedforward_layernorm.weight": Tensor((config["hidden_size"],)),
        "post_feedforward_layernorm.weight": Tensor((config["hidden_size"],)),
    }


def gpt_oss_layer(config: Config, index: int) -> Tensors:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    count = config["num_local_experts"]
    share = config["num_experts_per_tok"] / count
    tensors = {name: each for name, each in llama_layer(config, index).items() if "mlp" not in name}
    tensors["self_attn.sinks"] = Tensor((config["num_attention_heads"],))
    tensors["mlp.router.weight"] = Tensor((count, hidden))
    # Random biases would make all tokens alike, and they would then share a few experts.
    for module in (*(f"self_attn.{part}_proj" for part in "qkvo"), "mlp.router"):
        tensors[f"{module}.bias"] = Tensor(tensors[f"{module}.weight"].dims[:1], fill=0)
    for part, rows, width in (("gate_up_proj", 2 * mlp, hidden), ("down_proj", hidden, mlp)):
        name, blocks = f"mlp.experts.{part}", (count, rows, width // 32)
        tensors[f"{name}_blocks"] = Tensor((*blocks, 16), share, dtype="uint8")
        tensors[f"{name}_scales"] = Tensor(blocks, share, fill=_MXFP4_EXPONENT, dtype="uint8")
        tensors[f"{name}_bias"] = Tensor((count, rows), share, fill=0)
    return tensors


def qwen3_5_layer(config: Config, index: int) -> Tensors:
    hidden, size = config["hidden_size"], config["head_dim"]
    tensors = llama_layer(config, index) | {
        # A norm stores its gain less one.
        "input_layernorm.weight": Tensor((hidden,)),
        "post_attention_layernorm.weight": Tensor((hidden,)),
    }
    if config["layer_types"][index] == "full_attention":
        return tensors | {
            "self_attn.q_proj.weight": Tensor((2 * config["num_attention_heads"] * size, hidden)),
            "self_attn.q_norm.weight": Tensor((size,)),
            "self_attn.k_norm.weight": Tensor((size,)),
        }
    heads = config["linear_num_value_heads"]
    values, qkv = _linear_attention_widths(config)
    return {name: each for name, each in tensors.items() if "self_attn" not in name} | {
        "linear_attn.in_proj_qkv.weight": Tensor((qkv, hidden)),
        "linear_attn.in_proj_z.weight": Tensor((values, hidden)),
        "linear_attn.in_proj_a.weight": Tensor((heads, hidden)),
        "linear_attn.in_proj_b.weight": Tensor((heads, hidden)),
        "linear_attn.conv1d.weight": Tensor((qkv, 1, config["linear_conv_kernel_dim"]), fill=0.25),
        "linear_attn.A_log": Tensor((heads,), fill=-2),
        "linear_attn.dt_bias": Tensor((heads,)),
        "linear_attn.norm.weight": Tensor((config["linear_value_head_dim"],), fill=1),
        "linear_attn.out_proj.weight": Tensor((hidden, values)),
    }


def _linear_attention_widths(config: Config) -> tuple[int, int]:
    """That of the values, and that of the queries, keys and values together."""
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    return values, values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]


def llama_config(
    layers: int, hidden: int, heads: int, kv_heads: int, mlp: int, vocabulary: int, tied: bool
) -> Config:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        "head_dim": hidden // heads,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "torch_dtype": "float16",
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


_GEMMA_3_4B = llama_config(34, 2560, 8, 4, 10240, 262208, True) | {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "torch_dtype": "bfloat16",
}
_GPT_OSS_20B = llama_config(24, 2880, 64, 8, 2880, 201088, False) | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4"},
    "torch_dtype": "bfloat16",
}
_QWEN_3_5_4B = llama_config(32, 2560, 16, 4, 9216, 248320, True) | {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "torch_dtype": "bfloat16",
}
SHAPES = {
    "tiny": Shape(llama_config(2, 64, 2, 1, 128, 512, True), llama_layer),
    "135m": Shape(llama_config(30, 576, 9, 3, 1536, 49152, True), llama_layer),
    "1b": Shape(llama_config(16, 2048, 32, 8, 8192, 128256, True), llama_layer),
    "8b": Shape(llama_config(32, 4096, 32, 8, 14336, 128256, False), llama_layer),
    "gemma-3-4b": Shape(_GEMMA_3_4B, gemma3_layer),
    "qwen3.5-4b": Shape(_QWEN_3_5_4B, qwen3_5_layer),
    "gpt-oss-20b": Shape(_GPT_OSS_20B, gpt_oss_layer),
}


def write_checkpoint(shape: str, folder: Path) -> None:
    config = SHAPES[shape].config
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(config["vocab_size"], folder)

    chance = np.random.default_rng(0)
    floats = chance.normal(0, 0.02, _DRAWN).astype(config["torch_dtype"])
    packed = chance.integers(256, size=_DRAWN, dtype=np.uint8)

    def values(tensor: Tensor) -> Any:
        dtype = tensor.dtype or floats.dtype
        if tensor.fill is not None:
            return np.full(tensor.dims, tensor.fill, dtype)
        drawn = packed if tensor.dtype == "uint8" else floats.astype(dtype, copy=False)
        return np.resize(np.roll(drawn, chance.integers(_DRAWN)), tensor.dims)

    def write(file: str, tensors: Tensors) -> None:
        arrays = {name: values(tensor) for name, tensor in tensors.items()}
        save_file(arrays, folder / file, {"format": "pt"})

    shards = {f"{i}.safetensors": tensors for i, tensors in enumerate(_shards(shape))}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, shards, shards.values()))
    places = {name: file for file, tensors in shards.items() for name in tensors}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def weight_bytes(shape: str) -> int:
    return sum(_bytes(tensor) for tensors in _shards(shape) for tensor in tensors.values())


def bytes_read(shape: str) -> float:
    """By a step of one token: the active weights."""
    tensors = [tensor for tensors in _shards(shape) for tensor in tensors.values()]
    return sum(_bytes(tensor) * tensor.read for tensor in tensors)


def cached_a_token(shape: str) -> int:
    """The number of keys' and values' elements."""
    tensors = [item for tensors in _shards(shape) for item in tensors.items()]
    return sum(2 * tensor.dims[0] for name, tensor in tensors if name.endswith(".k_proj.weight"))


def state_bytes(shape: str) -> int:
    """Of one stream's recurrent state on a GPU: a matrix in fp32, and its convolution's inputs."""
    config = SHAPES[shape].config
    layers: int = config.get("layer_types", []).count("linear_attention")
    if not layers:
        return 0
    values, qkv = _linear_attention_widths(config)
    matrices: int = 4 * values * config["linear_key_head_dim"]
    inputs: int = 2 * qkv * (config["linear_conv_kernel_dim"] - 1)
    return layers * (matrices + inputs)


def _bytes(tensor: Tensor) -> int:
    return math.prod(tensor.dims) * np.dtype(tensor.dtype or "float16").itemsize


def _shards(shape: str) -> Iterator[Tensors]:
    config, layer = SHAPES[shape]
    hidden, tied = config["hidden_size"], config["tie_word_embeddings"]
    yield {
        "model.embed_tokens.weight": Tensor((config["vocab_size"], hidden), read=int(tied)),
        "model.norm.weight": Tensor((hidden,), fill=1),
    }
    if not tied:
        yield {"lm_head.weight": Tensor((config["vocab_size"], hidden))}
    for index in range(config["num_hidden_layers"]):
        yield {f"model.layers.{index}.{name}": each for name, each in layer(config, index).items()}


def _write_tokenizer(vocabulary: int, folder: Path) -> None:
    """Every id is a word and none is special, so each token gives a server text to send."""
    words = {f"\u0120w{i}": i for i in range(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
