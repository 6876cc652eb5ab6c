"""SmolLM3 is Llama with no position embedding in some layers."""

from dataclasses import replace
from typing import Any

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama
from genloop.export.rotary import Rotary


def describe(config: Any) -> Decoder:
    decoder = fields.llama_like(
        config,
        llama.forward,
        windows=fields.windows_by_layer_type(config),
        biased=fields.biases(config),
    )
    # Turning by nothing is exact, and the fused kernels take only layers that turn.
    still = Rotary((0.0,) * (decoder.head_size // 2))
    # Despite its name, no_rope_layers marks the layers that do turn.
    rotaries = [
        decoder.rotary if config.no_rope_layers[i] else still for i in range(decoder.layers)
    ]
    return replace(decoder, rotaries=tuple(rotaries))
