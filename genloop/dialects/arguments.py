"""Builds a request from the arguments of a Python call, as a dialect does from tensors."""

import inspect
import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from genloop.device.arrays import to_host
from genloop.dialects.audio import take_audio
from genloop.dialects.defaults import NO_DEFAULTS, Defaults, with_defaults
from genloop.dialects.messages import parse_messages
from genloop.dialects.options import parse_options
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import UNLIMITED, Audio, Chat, Request, StopRule


def read_arguments(
    prompt: object,
    options: Mapping[str, object],
    stop_rules: tuple[StopRule, ...],
    streaming: bool,
    defaults: Defaults = NO_DEFAULTS,
) -> Request:
    """Values may be NumPy's, so that a request's input tensors can be passed on as they are."""
    samples, options = options.get("audio"), {**options, "audio": None}
    given = {name: _plain(value) for name, value in options.items() if value is not None}
    given = with_defaults(given, defaults)
    variables = given.pop("chat_template_kwargs", {})
    return_logits = bool(given.pop("return_logits", False))
    device_ids = bool(given.pop("device_ids", False))
    content: str | list[int] | Chat | Audio = _read_prompt(_plain(prompt), variables)
    if samples is not None:
        if not isinstance(content, str):
            raise InvalidRequestError("beside audio, the prompt must be text, which may be empty")
        content = take_audio(np.asarray(to_host(samples)), content, given)
    if isinstance(content, Chat):
        given.setdefault("max_tokens", UNLIMITED)
    elif variables:
        raise InvalidRequestError("chat_template_kwargs needs messages")
    return Request(
        prompt=content,
        options=parse_options(given),
        streaming=streaming,
        return_logits=return_logits,
        return_token_ids=device_ids,
        stop_rules=stop_rules,
    )


def checked_stop_rules(rules: Iterable[StopRule]) -> tuple[StopRule, ...]:
    """A wrong rule is the program's fault and not a client's, so this raises TypeError."""
    rules = tuple(rules)
    for rule in rules:
        # The coroutine of an async rule would count as true, and stop every output at once.
        if not callable(rule) or inspect.iscoroutinefunction(rule):
            raise TypeError(f"A stop rule is a plain function of (token_ids, text), not {rule!r}.")
    return rules


def _read_prompt(prompt: Any, variables: object) -> str | list[int] | Chat:
    match prompt:
        case str(text) | [str(text)]:  # A STRING tensor of one element is a list of one.
            try:
                text.encode()
            except UnicodeError as error:
                raise InvalidRequestError(f"the prompt is not valid text: {error}") from None
            return text
        case [dict(), *_]:
            if not isinstance(variables, dict):
                raise InvalidRequestError("chat_template_kwargs must be a dict")
            return Chat(parse_messages(prompt), variables)
    try:
        return [*map(operator.index, prompt)]
    except TypeError:
        raise InvalidRequestError(
            f"the prompt must be text, token ids or a list of messages, not {reprlib.repr(prompt)}"
        ) from None


def _plain(value: object) -> Any:
    """The value as JSON would have given it: lists for arrays and tuples, and text for bytes."""
    value = to_host(value)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            message = f"{reprlib.repr(value)} is not valid UTF-8 at byte {error.start}"
            raise InvalidRequestError(message) from None
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _plain(item) for item in value]
    return value
