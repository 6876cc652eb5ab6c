"""A tiny random checkpoint for each family and variant. A new family adds a row to `VARIANTS`."""

import copy

import numpy as np

from tests.support.checkpoints import END_ID, START_ID, TEMPLATE, VOCABULARY, byte_tokenizer
from tests.support.oracle import model_class

WINDOW, ORIGINAL_CONTEXT = 12, 32
_TEXT = {
    "vocab_size": VOCABULARY,
    "bos_token_id": START_ID,
    "eos_token_id": END_ID,
    "pad_token_id": VOCABULARY - 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 0.01,  # Large enough to matter.
}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_ALTERNATING = _TEXT | {"sliding_window": WINDOW, "layer_types": [_LOCAL, _GLOBAL]}


def _rope(kind="default", theta=10000.0, **parameters):
    return {"rope_type": kind, "rope_theta": theta, **parameters}


def _yarn(**parameters):
    return (
        _rope("yarn", factor=32.0, original_max_position_embeddings=ORIGINAL_CONTEXT) | parameters
    )


def _phi3(short, long, **fields):
    rope = _rope("longrope", short_factor=short.tolist(), long_factor=long.tolist())
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    return _TEXT | sizes | {"rope_parameters": rope, "partial_rotary_factor": 0.75} | fields


_SHORT, _LONG = np.linspace(1, 3, 24), np.linspace(1.5, 30, 24)
_GEMMA3 = _ALTERNATING | {
    "query_pre_attn_scalar": 64,
    "rope_parameters": {_LOCAL: _rope(), _GLOBAL: _rope("linear", 1e6, factor=8.0)},
}
_GEMMA4 = _ALTERNATING | {
    "global_head_dim": 64,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [_LOCAL, _LOCAL, _GLOBAL, _LOCAL, _GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = _GEMMA4_LARGE | {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 4,
    "moe_intermediate_size": 64,
}
_GRANITE = _TEXT | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.7,
}
_MINISTRAL3 = _TEXT | {
    "rope_parameters": _yarn(mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.5)
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1}
_UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}

VARIANTS = {
    "llama-yarn": ("llama", _TEXT | {"rope_parameters": _yarn()}),
    "qwen3-yarn-untruncated": (
        "qwen3",
        _TEXT | {"rope_parameters": _yarn(truncate=False, beta_fast=2.0, attention_factor=1.2)},
    ),
    "gemma2": (
        "gemma2",
        _ALTERNATING
        | {"query_pre_attn_scalar": 64, "attn_logit_softcapping": 2.0}
        | {"final_logit_softcapping": 4.0},
    ),
    "gemma3": ("gemma3_text", _GEMMA3 | {"head_dim": 256, "query_pre_attn_scalar": 168}),
    "gemma3-vision": ("gemma3", {"text_config": _GEMMA3, "vision_config": _VISION}),
    "gemma4-shared-cache": ("gemma4_text", _GEMMA4_SMALL),
    "gemma4-keys-as-values": (
        "gemma4_text",
        _GEMMA4_LARGE | {"head_dim": 256, "global_head_dim": 512},
    ),
    "gemma4-vision": (
        "gemma4",
        {"text_config": _GEMMA4_SMALL, "vision_config": _VISION | {"position_embedding_size": 4}},
    ),
    "gemma4-unified-vision": (
        "gemma4_unified",
        {"text_config": _GEMMA4_LARGE, "vision_config": _UNIFIED_VISION},
    ),
    "gemma4-experts": ("gemma4_text", _GEMMA4_EXPERTS),
    "granite": ("granite", _GRANITE | {"tie_word_embeddings": True}),
    "granite4": (
        "granitemoehybrid",
        _GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "head_dim": 16}
        | {"num_local_experts": 0, "shared_intermediate_size": 128},
    ),
    "ministral": ("ministral", _ALTERNATING),
    "ministral3": ("ministral3", _MINISTRAL3),
    "ministral3-vision": (
        "mistral3",
        {"text_config": _MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": _VISION},
    ),
    "mistral-vision": (
        "mistral3",
        {"text_config": _TEXT | {"model_type": "mistral"}, "vision_config": _VISION}
        | {"tie_word_embeddings": False},
    ),
    "olmo2": ("olmo2", _TEXT),
    "olmo3": ("olmo3", _ALTERNATING | {"rope_parameters": {_LOCAL: _rope(), _GLOBAL: _yarn()}}),
    "phi3": ("phi3", _TEXT | {"sliding_window": WINDOW, "head_dim": 96}),
    "phi4-short-factors": ("phi3", _phi3(_SHORT, _LONG, original_max_position_embeddings=512)),
    "phi4-long-factors": (
        "phi3",
        _phi3(_LONG, _LONG, original_max_position_embeddings=ORIGINAL_CONTEXT),
    ),
    "smollm3": ("smollm3", _TEXT | {"no_rope_layer_interval": 2}),
}


def save_variant(name, folder):
    import torch
    import transformers

    family, fields = VARIANTS[name]
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))
    model = model_class(config).from_config(config)
    torch.manual_seed(0)
    # As initialized, gains and scalars are 1 and attention is flat, which would hide faults.
    for tensor_name, tensor in model.state_dict().items():
        is_gain = tensor.ndim == 1 and not tensor_name.endswith("bias")
        mean = float(is_gain and not family.startswith(("gemma2", "gemma3")))
        scale = _gemma4_scale(tensor_name, tensor.numel()) if family.startswith("gemma4") else 1
        torch.nn.init.normal_(tensor, mean * scale, 0.2 * scale)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def _gemma4_scale(name, size):
    if name.endswith("q_norm.weight"):
        return size**-0.5  # Nothing else scales the attention scores.
    # The last expert chosen then weighs little, so a near tie that goes the other way is harmless.
    return 10 if name.endswith("router.scale") else 1
