"""Sampling options as clients really send them: loosely typed, under vLLM's names."""

import contextlib
import difflib
import json
import reprlib
import typing
from collections.abc import Mapping
from typing import Any

import msgspec

from genloop.errors import InvalidRequestError
from genloop.request import Options
from genloop.wire.structure import parse_structure

TYPES: dict[str, Any] = typing.get_type_hints(Options)
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    int | None: "a whole number",
    float: "a number",
    tuple[str, ...]: "a string or a list of strings",
    tuple[int, ...]: "a list of token ids",
    dict[int, float]: "an object of token ids and numbers",
}
# vLLM options that genloop lacks, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "prompt_logprobs": (),
    "guided_decoding": (),
    "allowed_token_ids": (),
    "truncate_prompt_tokens": (),
    "lora_name": (),
    "use_beam_search": (False,),
    "length_penalty": (1.0,),
    "detokenize": (True,),
    "spaces_between_special_tokens": (True,),
}


def parse_options(given: Mapping[str, object]) -> Options:
    """Nothing is silently ignored: an option is honoured, or refused by name. Null is unset."""
    parsed: dict[str, Any] = {}
    for name, value in given.items():
        if name == "logprobs" and str(value).lower() in (
            "true",
            "false",
        ):  # As chat clients say it.
            value = 0 if str(value).lower() == "true" else None
        if value is None or name == "best_of":
            continue
        if name in UNSUPPORTED:
            if not any(_means(value, harmless) for harmless in UNSUPPORTED[name]):
                raise InvalidRequestError(f"{name} = {reprlib.repr(value)} is not supported")
            continue
        if name not in TYPES:
            near = difflib.get_close_matches(name[:64], TYPES, n=1)
            hint = f"did you mean {near[0]}?" if near else f"the options are {', '.join(TYPES)}"
            raise InvalidRequestError(f"{reprlib.repr(name)} is not an option; {hint}")
        is_structure = name == "structured_outputs"
        parsed[name] = parse_structure(value) if is_structure else convert(name, value, TYPES[name])
    options, best_of = Options(**parsed), given.get("best_of")
    if not (best_of is None or _means(best_of, 1) or _means(best_of, options.n)):
        raise InvalidRequestError(f"best_of = {reprlib.repr(best_of)} is not supported; use n")
    return options


def convert(name: str, value: object, kind: Any) -> Any:
    """`value` as a `kind`, where "8" is a number, "false" is false and one item is a list."""
    loose = value
    if typing.get_origin(kind) is tuple:
        loose = [item for item in (value if isinstance(value, list) else [value]) if item != ""]
    if typing.get_origin(kind) is dict and isinstance(value, str):
        # Over HTTP, a parameter can only be a scalar.
        with contextlib.suppress(ValueError, RecursionError):
            loose = json.loads(value)
    try:
        converted = msgspec.convert(loose, kind, strict=False)
        for text in converted if kind == tuple[str, ...] else ():
            text.encode()  # JSON can carry half of a surrogate pair.
    except (msgspec.ValidationError, UnicodeError, OverflowError):
        expected, found = _EXPECTED[kind], reprlib.repr(value)
        raise InvalidRequestError(f"{name} must be {expected}, not {found}") from None
    return converted


def _means(value: object, clean: object) -> bool:
    with contextlib.suppress(InvalidRequestError):
        return bool(convert("", value, type(clean)) == clean)
    return False
