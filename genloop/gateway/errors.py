"""Errors with OpenAI's bodies and status codes."""

import re
from collections.abc import Collection
from typing import Any

from genloop.protocol.errors import (
    GenloopError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    lacks_audio,
)

# The model names its tensors, and a client knows the keys of its own request.
_TENSORS = re.compile(r"^(text_input|input_ids)\b")
_STRUCTURE = re.compile(r"\bstructured_outputs(\.json)?")
_TOO_LONG = re.compile(r"(prompt|messages|input) has \d+ (tokens|characters|bytes)")
_MAX_TOKENS = re.compile(r"(^|(?<=must not exceed ))max_tokens")
# A body that has the first key knows the second by the third.
_OTHER_NAMES = (
    ("input", re.compile(r"^messages(?= )"), "input"),
    ("text", re.compile(r"^response_format"), "text.format"),
    ("output_format", re.compile(r"^response_format"), "output_format"),
    ("output_config", re.compile(r"^response_format"), "output_config.format"),
    ("output_config", re.compile(r"^reasoning_effort"), "output_config.effort"),
    ("reasoning", re.compile(r"^reasoning_effort"), "reasoning.effort"),
    ("stop_sequences", re.compile(r"(^|(?<=strings in ))stop(?= )"), "stop_sequences"),
    ("max_output_tokens", _MAX_TOKENS, "max_output_tokens"),
    ("max_completion_tokens", _MAX_TOKENS, "max_completion_tokens"),
    ("tokens", re.compile(r"^prompt"), "tokens"),
    ("file", re.compile(r"^the text beside the audio"), "prompt"),
)


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = {429: "rate_limit_error"}.get(status, "invalid_request_error")
        kind = "server_error" if status >= 500 else kind
        self.code = code or kind
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


def as_api_error(error: GenloopError | ApiError, keys: Collection[str] = ()) -> ApiError:
    """`keys` are those of the request's body. One that begins the message is its `param`."""
    if isinstance(error, ApiError):
        return error
    message = _TENSORS.sub("prompt", str(error))
    if "structured_outputs" not in keys:
        message = _STRUCTURE.sub("response_format", message)
    for key, ours, theirs in _OTHER_NAMES:
        found = ours.search(message) if key in keys else None
        # A newer name for the limit on tokens overrides `max_tokens`, if the body has both.
        if found and (found[0] not in keys or ours is _MAX_TOKENS):
            message = message[: found.start()] + theirs + message[found.end() :]
    if lacks_audio(error):
        message += "; send a recording to /v1/audio/transcriptions"
    if isinstance(error, InvalidRequestError):
        first = re.split(r"\W", message.lstrip("'"))[0]
        param = first if first in keys else None
        code = "context_length_exceeded" if _TOO_LONG.match(message) else None
        return ApiError(400, message, param, code)
    status = {OverloadedError: 429, UnavailableError: 503}.get(type(error), 500)
    return ApiError(status, message, code=error.kind)
