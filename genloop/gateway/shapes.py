"""Checks the bodies of /v1/responses and /v1/messages against the structs that describe them."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from genloop.dialects import options
from genloop.gateway.keys import UnknownKeys, check_key_count
from genloop.protocol.errors import InvalidRequestError

T = TypeVar("T", bound=msgspec.Struct)

# These routes have one choice, and no place for logprobs.
_NO_PLACE = ("n", "logprobs", "prompt_logprobs", "extra_args")
_OPTIONS = frozenset((*options.TYPES, "vllm_xargs")).difference(_NO_PLACE)
_AT_PATH = re.compile(r"(.*) - at `\$\.?(.*)`", re.DOTALL)
_UNKNOWN_TYPE = re.compile(r"Invalid (?:enum )?value (.*)", re.DOTALL)
_MAX_SHOWN_CHARACTERS = 120


class Lacking(NamedTuple):
    """A key that asks for something which genloop cannot do."""

    remedy: str
    harmless: tuple[object, ...] = ()
    """The values that ask for nothing."""


def read_body(
    body: dict[str, Any],
    shape: type[T],
    lacking: Mapping[str, Lacking],
    unknown: UnknownKeys,
    supported: Mapping[str, str],
) -> tuple[T, dict[str, Any]]:
    """The route's own keys, and the sampling options that the body has under vLLM's names.

    `supported` says, for a key, which types of item it may hold.
    """
    check_key_count("The body", body)
    own, given = {}, {}
    for key, value in body.items():
        if value is None or key == "model":
            continue
        if key in shape.__struct_fields__:
            own[key] = value
        elif key in _OPTIONS:
            given[key] = value
        elif key in lacking:
            if value not in lacking[key].harmless:
                shown = reprlib.repr(value)
                raise InvalidRequestError(
                    f"{key} = {shown} is not supported; {lacking[key].remedy}"
                )
        elif unknown.known_part({key: value}, _OPTIONS.union(shape.__struct_fields__)):
            raise InvalidRequestError(f"{key} is not a key of this route")
    try:
        parsed = msgspec.convert(own, shape)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(_explained(str(error), supported)) from None
    except UnicodeError:
        raise InvalidRequestError("the body holds half of a surrogate pair") from None
    for key, value in own.items():
        _check_inner_keys(key, value, getattr(parsed, key), unknown)
    return parsed, given


def _check_inner_keys(name: str, given: Any, parsed: object, unknown: UnknownKeys) -> None:
    """An object of options, such as `reasoning`, has the body's own rule for an unknown key."""
    if isinstance(parsed, msgspec.Struct):
        check_key_count(name, given)
        known = {*parsed.__struct_fields__, "type"}
        for key, value in given.items():
            if key not in known and value is not None:
                unknown.ignore(key, known, f"{name}.")


def _explained(message: str, supported: Mapping[str, str]) -> str:
    """msgspec's message, with the place of the fault first."""
    placed = _AT_PATH.fullmatch(message)
    if not placed:
        return f"the body: {message}"
    problem, path = placed[1][:_MAX_SHOWN_CHARACTERS], placed[2]
    unknown_type = _UNKNOWN_TYPE.fullmatch(problem)
    if not unknown_type:
        return f"{path}: {problem}"
    hint = supported.get(re.split(r"\W", path)[0]) if path.endswith(".type") else None
    return f"{path} = {unknown_type[1]} is not supported" + (f"; {hint}" if hint else "")
