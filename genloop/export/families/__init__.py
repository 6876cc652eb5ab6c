"""The model families that can be exported, by their `model_type`.

A family has a function that reads transformers' config into a `Decoder`, and a `forward` that
puts the layers together.
"""

from collections.abc import Callable
from typing import Any

from genloop.export.decoder import Decoder
from genloop.export.families import gpt2, gpt_oss, llama, mistral, mixtral, qwen, qwen3_5, qwen3_moe

FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "llama": llama.describe,
    "ministral": mistral.describe_ministral,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe_moe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
}
