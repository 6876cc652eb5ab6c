"""The sampling defaults that a checkpoint's generation_config.json gives."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from genloop.dialects.options import parse_options
from genloop.protocol.errors import InvalidRequestError, SetupError
from genloop.protocol.manifest import GENERATION_CONFIG_FILE

Defaults = Mapping[str, Any]
"""Options by name, for the requests that leave them out."""
NO_DEFAULTS: Defaults = MappingProxyType({})

# The keys that vLLM reads, each with the option that it sets. Like vLLM, this ignores `do_sample`.
_OPTIONS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def read_defaults(generation_config: bytes | None) -> Defaults:
    """The defaults in the file's contents. None means that the model has no such file."""
    if generation_config is None:
        raise SetupError(
            f"generation_config is auto, and this model has no {GENERATION_CONFIG_FILE}. Copy the "
            "checkpoint's file there, or export the model again."
        )
    try:
        fields = json.loads(generation_config)
        if not isinstance(fields, dict):
            raise ValueError("it must hold a JSON object")
        given = {name: fields[key] for key, name in _OPTIONS.items() if fields.get(key) is not None}
        options = parse_options(given)
    except (ValueError, RecursionError, InvalidRequestError) as error:
        raise SetupError(f"The defaults in {GENERATION_CONFIG_FILE} will not do: {error}") from None
    return {name: getattr(options, name) for name in given}
