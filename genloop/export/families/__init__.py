"""The model families that can be exported, by their `model_type`.

A family has a function that reads transformers' config into a `Decoder`, and a `forward` that
puts the layers together.
"""

from collections.abc import Callable
from typing import Any

from genloop.export.decoder import Decoder
from genloop.export.families import (
    bart,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    smollm3,
    t5,
    whisper,
)

FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "bart": bart.describe,
    "gemma2": gemma.describe_gemma2,
    "gemma3": gemma.describe_gemma3,
    "gemma3_text": gemma.describe_gemma3,
    "gemma4": gemma4.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoehybrid": granite.describe_granite4,
    "llama": llama.describe,
    "ministral": mistral.describe_ministral,
    "ministral3": ministral3.describe,
    "mistral": mistral.describe,
    "mistral3": ministral3.describe_text_model,
    "mixtral": mixtral.describe,
    "olmo2": olmo.describe_olmo2,
    "olmo3": olmo.describe_olmo3,
    "phi3": phi3.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe_moe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "smollm3": smollm3.describe,
    "t5": t5.describe,
    "whisper": whisper.describe,
}
