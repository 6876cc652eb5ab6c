"""The default options that a checkpoint's generation_config.json gives."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from genloop.dialects.options import parse_options
from genloop.protocol.errors import InvalidRequestError, SetupError
from genloop.protocol.manifest import GENERATION_CONFIG_FILE, Seq2Seq
from genloop.protocol.request import UNLIMITED

Defaults = Mapping[str, Any]
"""Options by name, for the requests that leave them out."""
NO_DEFAULTS: Defaults = MappingProxyType({})
NO_ECHO = "exclude_input_in_output"
"""This key among the defaults is no option. It says that an output does not continue its prompt."""

# The keys that vLLM reads, each with the option that it sets. Like vLLM, this ignores `do_sample`.
_OPTIONS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
# The options that can conflict with a default.
_RIVALS = (
    *("max_tokens", "min_tokens", "n", "temperature", "top_p"),
    *("logprobs", "prompt_logprobs", "structured_outputs"),
)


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


def seq2seq_defaults(seq2seq: Seq2Seq) -> Defaults:
    """An encoder-decoder model always has its own, since it was tuned with them."""
    defaults = {"max_tokens": UNLIMITED, **seq2seq.defaults}
    try:
        parse_options(defaults)
    except InvalidRequestError as error:
        raise SetupError(f"The checkpoint's generation config will not do: {error}") from None
    return {**defaults, NO_ECHO: True}


def with_defaults(given: Mapping[str, Any], defaults: Defaults) -> dict[str, Any]:
    """Fill in what a request leaves out. A default gives way to an option that conflicts."""
    kept = {name: value for name, value in defaults.items() if name != NO_ECHO}
    if NO_ECHO not in defaults:  # Only an encoder-decoder model has defaults that can conflict.
        return {**kept, **given}
    own = parse_options({"max_tokens": UNLIMITED} | {n: given[n] for n in _RIVALS if n in given})
    if own.structured_outputs:
        kept.pop("min_tokens", None)
    elif "min_tokens" in kept:
        kept["min_tokens"] = min(kept["min_tokens"], own.max_tokens)
    kept["max_tokens"] = max(kept["max_tokens"], own.min_tokens)
    asks_to_sample = "temperature" in given and not own.greedy
    if asks_to_sample or own.conflict_with_beams(kept.get("num_beams", 1)):
        kept.pop("num_beams", None)
    return {**kept, **given}
