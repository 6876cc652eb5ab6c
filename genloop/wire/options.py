"""Sampling options as clients really send them: loosely typed, under vLLM's names."""

import difflib
import reprlib
import typing
from collections.abc import Mapping
from typing import Any

import msgspec

from genloop.errors import InvalidRequestError
from genloop.request import Options

TYPES: dict[str, Any] = typing.get_type_hints(Options)
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    int | None: "a whole number",
    float: "a number",
    tuple[str, ...]: "a string or a list of strings",
    tuple[int, ...]: "a list of token ids",
}
# vLLM options that genloop lacks, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1, "1"),
    "best_of": (1, "1"),
    "logprobs": (),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "bad_words": ([], [""], ""),
    "structured_outputs": (),
}


def parse_options(given: Mapping[str, object]) -> Options:
    """Nothing is silently ignored: an option is honoured, or refused by name. Null is unset."""
    parsed = {}
    for name, value in given.items():
        if value is None or value in UNSUPPORTED.get(name, ()):
            continue
        if name in UNSUPPORTED:
            raise InvalidRequestError(f"{name} = {reprlib.repr(value)} is not supported")
        if name not in TYPES:
            near = difflib.get_close_matches(name[:64], TYPES, n=1)
            hint = f"did you mean {near[0]}?" if near else f"the options are {', '.join(TYPES)}"
            raise InvalidRequestError(f"{reprlib.repr(name)} is not an option; {hint}")
        parsed[name] = convert(name, value, TYPES[name])
    return Options(**parsed)


def convert(name: str, value: object, kind: Any) -> Any:
    """`value` as a `kind`, where "8" is a number, "false" is false and one item is a list."""
    loose = value
    if typing.get_origin(kind) is tuple:
        loose = [item for item in (value if isinstance(value, list) else [value]) if item != ""]
    try:
        return msgspec.convert(loose, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError, OverflowError):
        expected, found = _EXPECTED[kind], reprlib.repr(value)
        raise InvalidRequestError(f"{name} must be {expected}, not {found}") from None
