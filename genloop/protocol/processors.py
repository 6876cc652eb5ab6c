"""How a logits processor is named, and how a request's own arguments travel to it."""

import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from genloop.protocol.declaration import Kind, Setting
from genloop.protocol.errors import InvalidRequestError

PARAMETER = "logits_processors"
"""The config parameter that lists a model's processors."""
REFERENCE = Kind(
    Annotated[str, Meta(pattern=r".\.py:[A-Za-z_][A-Za-z0-9_]*\Z")],
    "a Python file and the name of a function in it, such as rules.py:watermark",
    "FILE.py:NAME",
)
SETTING = Setting(
    REFERENCE,
    "Call NAME(logits, rows) before each draw. Repeatable.",
    repeated_flag="--logits-processor",
)

MAX_EXTRA_ARGS_CHARACTERS = 16384
MAX_EXTRA_ARGS_DEPTH = 16


def processors_in(parameters: Mapping[str, str]) -> tuple[str, ...]:
    """The `FILE.py:NAME` of each processor in a config."""
    return tuple(SETTING.parse_parameter(PARAMETER, parameters.get(PARAMETER, "")))


def split_reference(reference: str) -> tuple[Path, str]:
    """The file and the name in a `FILE.py:NAME`."""
    file, _, name = reference.rpartition(":")
    return Path(file), name


def check_extra_args(name: str, value: object) -> dict[str, Any]:
    """Return a request's arguments for the processors. An error calls them `name`."""
    if not isinstance(value, Mapping):
        raise InvalidRequestError(f"{name} must be a JSON object, not {reprlib.repr(value)}")
    arguments = dict(value)
    try:
        size = len(encode_extra_args(arguments))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} cannot be written as JSON: {error}") from None
    if size > MAX_EXTRA_ARGS_CHARACTERS:
        raise InvalidRequestError(
            f"{name} has {size} characters as JSON; the limit is {MAX_EXTRA_ARGS_CHARACTERS}"
        )
    if _is_deeper_than(MAX_EXTRA_ARGS_DEPTH, arguments):
        raise InvalidRequestError(f"{name} is nested more than {MAX_EXTRA_ARGS_DEPTH} deep")
    return arguments


def encode_extra_args(arguments: Mapping[str, Any]) -> str:
    """As JSON, because MessagePack cannot hold every number and string that a client can send."""
    return json.dumps(arguments, separators=(",", ":")) if arguments else ""


def decode_extra_args(text: str) -> dict[str, Any]:
    return dict(json.loads(text)) if text else {}


def _is_deeper_than(depth: int, value: object) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(depth - 1, item) for item in items)
