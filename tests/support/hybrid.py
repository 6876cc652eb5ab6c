"""Tiny random checkpoints of Qwen3.5, most of whose layers have linear attention."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import END_ID, START_ID, TEMPLATE, VOCABULARY, byte_tokenizer

_TEXT = {
    "vocab_size": VOCABULARY,
    "bos_token_id": START_ID,
    "eos_token_id": END_ID,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 4096,
}
_DENSE = _TEXT | {"intermediate_size": 96}
_EXPERTS = _TEXT | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
# The real models' sizes, for which the GPU has other kernels.
_REAL_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _DENSE | {"attention_bias": True}),
    "qwen3_5-vision": (
        "qwen3_5",
        {
            "text_config": _DENSE | _REAL_HEADS | {"tie_word_embeddings": True},
            "vision_config": _VISION,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_5_moe-vision": ("qwen3_5_moe", {"text_config": _EXPERTS, "vision_config": _VISION}),
}


def save_hybrid(name, folder):
    """Those named "vision" are laid out as on the Hub, with a vision tower and an MTP head."""
    import torch
    import transformers

    family, fields = HYBRIDS[name]
    config = transformers.AutoConfig.for_model(family, **fields)
    has_tower = "vision_config" in fields
    auto = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("A_log"):
            # From heads that remember for hundreds of tokens to heads that soon forget.
            parameter.data = torch.linspace(-6, 0, len(parameter))
        else:
            is_gain = parameter_name.endswith("linear_attn.norm.weight")  # Others store gain - 1.
            torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.2)
    if "moe" in family:
        _keep_routers_from_ties(model)
    model.save_pretrained(folder)
    if has_tower:
        weights = load_file(folder / "model.safetensors")
        weights["mtp.fc.weight"] = np.ones((64, 128), np.float32)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def _keep_routers_from_ties(model):
    """Rounding could turn a tie either way, so they read what only the embedding writes."""
    import torch

    count, chosen = _EXPERTS["num_experts"], _EXPERTS["num_experts_per_tok"]
    for name, tensor in model.model.language_model.state_dict().items():
        if name.endswith("embed_tokens.weight"):
            is_chosen = torch.rand(VOCABULARY, count).argsort() < chosen
            tensor[:, :count] = 1.5 * is_chosen + 0.5 * torch.rand(VOCABULARY, count)
        elif name.endswith("mlp.gate.weight"):
            tensor.copy_(2 * torch.eye(*tensor.shape))
        elif name.endswith("post_attention_layernorm.weight"):
            tensor[:count] = 0
        elif any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            tensor[..., :count, :] = 0
