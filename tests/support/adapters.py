"""Random LoRA adapters in PEFT's format, and the checkpoints that transformers merges them into."""

import json
import math
import shutil
from pathlib import Path
from typing import NamedTuple

ALL_LINEAR = ("_proj", "c_attn", "c_fc", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")


class Saved(NamedTuple):
    adapter: Path
    merged: Path


def save_adapter(checkpoint, folder, targets=ALL_LINEAR, replaces=(), seed=0, **fields):
    """Adapt the modules whose names end with one of `targets`, and retrain those in `replaces`.

    `fields` go in the config. Its patterns must be plain endings of names.
    """
    import torch
    import transformers
    from safetensors.torch import save_file

    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8}
    config |= {"base_model_name_or_path": str(checkpoint), "target_modules": targets, **fields}
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    model.requires_grad_(False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    torch.manual_seed(seed)
    tensors = {}
    for name, module in model.named_modules():
        saved = {}
        if name.endswith(tuple(targets)):
            saved = _adapt(name, module, config)
        elif name.endswith(tuple(replaces)):
            saved = {"weight": module.weight.add_(0.1 * torch.randn_like(module.weight))}
        tensors |= {f"base_model.model.{name}.{part}": each.clone() for part, each in saved.items()}

    paths = Saved(folder / "adapter", folder / "merged")
    paths.adapter.mkdir(parents=True)
    save_file(tensors, paths.adapter / "adapter_model.safetensors")
    (paths.adapter / "adapter_config.json").write_text(json.dumps(config))
    shutil.copytree(checkpoint, paths.merged, ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(paths.merged)
    return paths


def _adapt(name, module, config):
    """Change the module's weight, and return the tensors that PEFT would save for it."""
    import torch
    from transformers.pytorch_utils import Conv1D

    def setting(patterns, default):
        chosen = [value for end, value in config.get(patterns, {}).items() if name.endswith(end)]
        return [*chosen, config[default]][0]

    rank, alpha = setting("rank_pattern", "r"), setting("alpha_pattern", "lora_alpha")
    matrix = module.weight
    if isinstance(module, torch.nn.Embedding | Conv1D):
        matrix = matrix.T
    a, b = 0.15 * torch.randn(rank, matrix.shape[1]), 0.15 * torch.randn(len(matrix), rank)
    if isinstance(module, torch.nn.Embedding):
        saved = {"lora_embedding_A": a, "lora_embedding_B": b}
    else:
        saved = {"lora_A.weight": a, "lora_B.weight": b}
    if name == "lm_head" or isinstance(module, torch.nn.Embedding):
        saved["base_layer.weight"] = module.weight.clone()
    matrix += b @ a * alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if config.get("use_dora"):
        scale = 0.5 + torch.rand(len(matrix))
        saved["lora_magnitude_vector"] = matrix.norm(dim=1) * scale
        matrix *= scale[:, None]
    return saved
