"""Tiny random checkpoints with experts, whose routers never come near a tie.

Half precision or rounded weights can turn a near tie the other way, and the token then goes
through another expert, which no tolerance allows for. So these routers read a few channels that
only the embedding writes, and in which the chosen experts are well ahead.
"""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import checkpoints

COUNT, CHOSEN = 8, 2
_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "num_local_experts": COUNT,
    "num_experts_per_tok": CHOSEN,
    "vocab_size": checkpoints.VOCABULARY,
    "bos_token_id": checkpoints.START_ID,
    "eos_token_id": checkpoints.END_ID,
}
# gpt-oss's experts are scaled by these powers of two, so that they often reach their limit of 7.
_GPT_OSS_EXPONENTS = {"gate_up_proj": 2, "down_proj": -3}
WITH_EXPERTS = {
    "mixtral": ("mixtral", {"sliding_window": 12}),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 192, "norm_topk_prob": True}),
    "qwen3_moe-unnormalized-partly-dense": (
        "qwen3_moe",
        {"moe_intermediate_size": 64, "norm_topk_prob": False}
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "gpt_oss": ("gpt_oss", {"sliding_window": 12}),
    # From this width, CUDA has other kernels for a few tokens than for many.
    "gpt_oss-wide": (
        "gpt_oss",
        {"sliding_window": 12, "hidden_size": 576, "intermediate_size": 512},
    ),
}


def save_with_experts(name, folder, stacked=False, **changes):
    """Its matrices can be rounded to int4 or int8 with no loss. `stacked` is the newer layout."""
    import torch
    import transformers

    family, fields = WITH_EXPERTS[name]
    config = transformers.AutoConfig.for_model(family, **_COMMON | fields | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    chance = np.random.default_rng(0)
    for parameter_name, parameter in model.named_parameters():
        is_transposed = family == "gpt_oss" and parameter.ndim == 3
        tensor = parameter.data.transpose(1, 2) if is_transposed else parameter.data
        tensor.copy_(torch.tensor(_random(parameter_name, tuple(tensor.shape), chance)))
        if is_transposed:
            tensor *= 2.0 ** _GPT_OSS_EXPONENTS[parameter_name.rpartition(".")[2]]
    model.save_pretrained(folder, save_original_format=not stacked)
    tokenizer = checkpoints.byte_tokenizer()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def _random(name, shape, chance):
    if name.endswith("embed_tokens.weight"):
        values = chance.normal(0, 1, shape)
        scores = chance.uniform(0, 0.5, (shape[0], COUNT)) + 1.5 * (np.arange(COUNT) < CHOSEN)
        values[:, :COUNT] = chance.permuted(scores, axis=1)
    elif name.endswith(("gate.weight", "router.weight")):
        values = 2 * chance.permutation(np.eye(*shape))
    elif name.endswith("norm.weight"):
        values = chance.normal(1, 0.2, shape)
        values[:COUNT] = 1
    elif name.endswith("router.bias"):
        values = chance.uniform(-0.15, 0.15, shape)
    elif name.endswith("sinks"):
        values = chance.normal(2, 1, shape)
    elif name.endswith("bias"):
        values = chance.normal(0, 0.5, shape)
    else:
        values = _on_the_int4_grid(shape, chance)
    if name.endswith("bias") and ("o_proj" in name or "down_proj" in name):
        values[..., :COUNT] = 0
    elif "o_proj" in name or "down_proj" in name:
        values[..., :COUNT, :] = 0
    return values


def _on_the_int4_grid(shape, chance):
    """Each block of 32 has the lowest level, from which its scale is found again."""
    levels = chance.integers(-7, 8, (*shape[:-1], -(-shape[-1] // 32), 32))
    levels[..., 0] = -8
    scale = 2 ** np.round(np.log2(0.25 / np.sqrt(shape[-1])))
    scales = scale * chance.choice([-1.5, -1, 1, 1.5], (*levels.shape[:-1], 1))
    return (levels * scales).reshape(*shape[:-1], -1)[..., : shape[-1]]


def in_mxfp4(checkpoint, folder):
    """A gpt-oss with random MXFP4 experts, and the same as transformers dequantizes it."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    chance, tensors = np.random.default_rng(0), load_file(checkpoint / "model.safetensors")
    packed_tensors = dict(tensors)
    for name in [name for name in tensors if tensors[name].ndim == 3]:
        count, width, rows = packed_tensors.pop(name).shape
        blocks = chance.integers(256, size=(count, rows, width // 32, 16), dtype=np.uint8)
        if name.endswith("down_proj"):
            blocks[:, :COUNT] = 0
        lowest = 127 - round(np.log2(5 * np.sqrt(width)))
        lowest += _GPT_OSS_EXPONENTS[name.rpartition(".")[2]]
        scales = chance.integers(lowest, lowest + 3, blocks.shape[:-1], dtype=np.uint8)
        packed_tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(
            torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32
        ).numpy()

    packed, dequantized = (shutil.copytree(checkpoint, folder / it) for it in ("mxfp4", "floats"))
    save_file(packed_tensors, packed / "model.safetensors")
    save_file(tensors, dequantized / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, dequantized
