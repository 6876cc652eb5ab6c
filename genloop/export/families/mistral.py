"""Mistral is Llama with a sliding window. Ministral has the window in only some layers."""

from typing import Any

from genloop.export.decoder import Decoder
from genloop.export.families import fields, llama


def describe(config: Any) -> Decoder:
    windows = (fields.window(config),) * config.num_hidden_layers
    return fields.llama_like(config, llama.forward, windows=windows)


def describe_ministral(config: Any) -> Decoder:
    return fields.llama_like(config, llama.forward, windows=fields.windows_by_layer_type(config))
