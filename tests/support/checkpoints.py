"""Tiny random checkpoints of every family, made by transformers."""

import json
import shutil

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

START_ID, END_ID = 256, 257
VOCABULARY = 260  # Two more than the tokenizer has, as real checkpoints pad theirs.

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools here") }}{% endif %}
[{{ message.role }}] {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant{{ mood }}] {% endif %}"""

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 1024}
TINY = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2-gelu-untied": (
        "gpt2",
        _GPT2 | {"activation_function": "gelu", "tie_word_embeddings": False},
    ),
    "llama": ("llama", _LLAMA),
    "llama3-tied-sharded": (
        "llama",
        _LLAMA | {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True},
    ),
    "llama-biased-linear-rope": (
        "llama",
        _LLAMA
        | {"attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 12}),
    "qwen2": (
        "qwen2",
        _LLAMA | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", _LLAMA),
}


def byte_tokenizer():
    """One token a byte, and the two special tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({character: i for i, character in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def save_tiny(name, folder, **changes):
    import torch
    import transformers

    family, fields = TINY[name]
    special = {"vocab_size": VOCABULARY, "bos_token_id": START_ID, "eos_token_id": END_ID}
    config = transformers.AutoConfig.for_model(family, **fields | special | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # As initialized, gains are 1, biases 0 and attention flat, which would hide faults.
    for parameter_name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and parameter_name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.2)
    model.save_pretrained(folder, max_shard_size="100KB" if "sharded" in name else "1GB")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=None if family == "gpt2" else TEMPLATE,
    ).save_pretrained(folder)


def imitation(checkpoint, folder, noise=0.01, padding=4):
    """A copy that often draws the same tokens, and whose vocabulary is padded further."""
    altered(checkpoint, folder, vocab_size=VOCABULARY + padding)
    chance, weights = np.random.default_rng(0), load_file(folder / "model.safetensors")
    for name, values in weights.items():
        values = np.pad(values, [(0, padding), (0, 0)]) if len(values) == VOCABULARY else values
        weights[name] = values + chance.normal(0, noise, values.shape).astype(values.dtype)
    save_file(weights, folder / "model.safetensors")
    return folder


def altered(checkpoint, folder, **config):
    """A copy of `checkpoint` with these fields of its config replaced."""
    shutil.copytree(checkpoint, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder
