"""Parses sampling options, which clients send under vLLM's names and often loosely typed."""

import contextlib
import difflib
import json
import reprlib
import typing
from collections.abc import Mapping
from typing import Any

import msgspec

from genloop.dialects.structure import parse_structure
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.processors import check_extra_args
from genloop.protocol.request import (
    MAX_BAD_WORDS,
    MAX_BIASES,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKEN_IDS,
    EarlyStopping,
    Options,
)

TYPES: dict[str, Any] = typing.get_type_hints(Options)
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    int | None: "a whole number",
    float: "a number",
    EarlyStopping: 'true, false or "never"',
    str | None: "a string",
    tuple[str, ...]: "a string or a list of strings",
    tuple[int, ...]: "a list of token ids",
    dict[int, float]: "an object of token ids and numbers",
}
# The vLLM options that genloop lacks. Each is accepted only with a value that turns it off.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "guided_decoding": (),
    "allowed_token_ids": (),
    "truncate_prompt_tokens": (),
    "detokenize": (True,),
    "spaces_between_special_tokens": (True,),
}
# vLLM's way to ask for beams: `use_beam_search`, with `best_of` or else `n` as their number.
VLLM_BEAM_OPTIONS = ("use_beam_search", "best_of")
_MAX_ITEMS = {
    "stop": MAX_STOP_STRINGS,
    "stop_token_ids": MAX_STOP_TOKEN_IDS,
    "bad_words": MAX_BAD_WORDS,
    "logit_bias": MAX_BIASES,
}
# Clients pad lists with empty strings, which do not count towards an option's own limit.
MAX_PADDED_ITEMS = 4096

Converted = dict[str, tuple[object, Any]]
"""For each option, the last value that was given and what it was converted to."""


def parse_options(given: Mapping[str, object], converted: Converted | None = None) -> Options:
    """Parse the options. Each is either honoured or refused by name, and null means unset.

    The rows of a batch share one `converted`, so that a value which they share is converted once.
    """
    converted = {} if converted is None else converted
    parsed: dict[str, Any] = {}
    for name, value in given.items():
        if value is None or name in VLLM_BEAM_OPTIONS:
            continue
        if name in UNSUPPORTED:
            if not any(_means(value, harmless) for harmless in UNSUPPORTED[name]):
                raise InvalidRequestError(f"{name} = {reprlib.repr(value)} is not supported")
            continue
        if name not in TYPES:
            near = difflib.get_close_matches(name[:64], TYPES, n=1)
            hint = f"did you mean {near[0]}?" if near else f"the options are {', '.join(TYPES)}"
            raise InvalidRequestError(f"{reprlib.repr(name)} is not an option; {hint}")
        if name not in converted or converted[name][0] is not value:
            converted[name] = value, _parse_option(name, value)
        parsed[name] = converted[name][1]
    best_of = given.get("best_of")
    if convert("use_beam_search", given.get("use_beam_search") or False, bool):
        width = convert("best_of", best_of or parsed.get("n", 1), int)
        return Options(**parsed | {"num_beams": width})
    options = Options(**parsed)
    if not (best_of is None or _means(best_of, 1) or _means(best_of, options.n)):
        raise InvalidRequestError(f"best_of = {reprlib.repr(best_of)} is not supported; use n")
    return options


def convert(name: str, value: object, kind: Any) -> Any:
    """Convert `value` to the type `kind` leniently.

    "8" is a number, "false" is false, and a single item is a list of one.
    """
    loose = _from_json_text(value) if typing.get_origin(kind) is dict else value
    check_count(name, loose)
    if typing.get_origin(kind) is tuple:
        loose = [item for item in (value if isinstance(value, list) else [value]) if item != ""]
    try:
        converted = msgspec.convert(loose, kind, strict=False)
        for text in converted if kind == tuple[str, ...] else [converted]:
            if isinstance(text, str):
                text.encode()  # This fails on half of a surrogate pair, which JSON can carry.
    except (msgspec.ValidationError, UnicodeError, OverflowError):
        found = reprlib.repr(value)
        raise InvalidRequestError(f"{name} must be {_EXPECTED[kind]}, not {found}") from None
    return converted


def check_count(name: str, value: object) -> None:
    """Refuse a collection that is far past its option's limit, before any work on its items."""
    if name in _MAX_ITEMS and isinstance(value, list | dict) and len(value) > MAX_PADDED_ITEMS:
        raise InvalidRequestError(f"{name} has {len(value)} items; the limit is {_MAX_ITEMS[name]}")


def _from_json_text(value: object) -> object:
    """Over HTTP, a parameter can only be a scalar, so an object arrives as its JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _parse_option(name: str, value: object) -> Any:
    if name == "extra_args":
        return check_extra_args(name, _from_json_text(value))
    if name == "structured_outputs":
        return parse_structure(value)
    if name == "early_stopping" and value != "never":  # msgspec reads no "true" in a union.
        with contextlib.suppress(InvalidRequestError):
            return convert(name, value, bool)
    if name == "logprobs" and isinstance(value, bool | str):
        switch = str(value).lower()
        if switch in ("true", "false"):  # Chat clients send a switch instead of a count.
            return 0 if switch == "true" else None
    return convert(name, value, TYPES[name])


def _means(value: object, clean: object) -> bool:
    """Whether a loosely typed value is equal to `clean` once it is converted."""
    with contextlib.suppress(InvalidRequestError):
        return bool(convert("", value, type(clean)) == clean)
    return False
