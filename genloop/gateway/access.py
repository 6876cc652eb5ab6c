"""Gives each request an id, and writes the access log."""

import contextlib
import json
import os
import re
import secrets
import time
from datetime import UTC, datetime
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

# OpenAI's SDK reads the first, and Anthropic's the second.
ID_HEADERS = ("x-request-id", "request-id")
CLIENT_LEFT = 499  # As nginx logs it.

_USABLE_ID = re.compile(rb"[ -~]{1,128}")
_MAX_LOGGED_CHARACTERS = 128
_STANDARD_ERROR = 2


def note(scope: Scope, **fields: object) -> None:
    """Add to the request's line in the log. A prompt or an answer must never be given."""
    scope["state"]["logged"].update(fields)


class Access:
    """ASGI middleware. It sees the start and the end of a response, and costs a token nothing."""

    def __init__(self, app: ASGIApp, writes_log: bool) -> None:
        self._app = app
        self._writes_log = writes_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = _request_id(scope)
        id_headers = [(name.encode(), request_id) for name in ID_HEADERS]
        started = time.monotonic()
        fields: dict[str, Any] = {"status": CLIENT_LEFT, "complete": False}
        scope["state"]["logged"] = fields

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *id_headers]
                fields["status"] = message["status"]
                fields["first_byte_seconds"] = _seconds_since(started)
            elif not message.get("more_body"):
                fields["complete"] = True
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._writes_log:
                _write_line(scope, request_id, fields | {"seconds": _seconds_since(started)})


def _request_id(scope: Scope) -> bytes:
    """The client's own if it is short and plain. A proxy may have set it, so none is refused."""
    given: bytes = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return given if _USABLE_ID.fullmatch(given) else b"req_" + secrets.token_hex(12).encode()


def _seconds_since(start: float) -> float:
    return round(time.monotonic() - start, 4)


def _write_line(scope: Scope, request_id: bytes, fields: dict[str, Any]) -> None:
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": request_id.decode(),
        "client": scope["client"][0] if scope["client"] else None,
        "method": scope["method"],
        "path": scope["path"],
        **fields,
    }
    short = {
        name: value[:_MAX_LOGGED_CHARACTERS] if isinstance(value, str) else value
        for name, value in line.items()
    }
    # One short write is never mixed with another process's. A full disk must not fail a request.
    with contextlib.suppress(OSError):
        os.write(_STANDARD_ERROR, json.dumps(short).encode() + b"\n")
