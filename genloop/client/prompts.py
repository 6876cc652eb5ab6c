"""Files of prompts: plain text with one a line, or JSON Lines."""

import codecs
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from genloop.errors import InvalidRequestError, SetupError
from genloop.request import Chat
from genloop.wire.messages import parse_messages
from genloop.wire.options import parse_options

STANDARD_INPUT = Path("-")
# Not `str.splitlines`, which also breaks at characters that a prompt may hold.
_LINE_END = re.compile(r"\r\n?|\n")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    prompt: str | list[int] | Chat = ""
    options: dict[str, Any] = field(default_factory=dict)
    id: Any = None
    fault: str | None = None
    """Why the line cannot be run."""


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with plain line ends. Bad bytes become lone surrogates."""
    data = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _LINE_END.sub("\n", data.decode("utf-8-sig", "surrogateescape"))
    try:
        return _LINE_END.sub("\n", data.decode("utf-16"))
    except UnicodeError as error:
        raise SetupError(f"{path} begins as UTF-16 and does not go on so ({error}).") from None


def read_prompts(path: Path) -> list[Line]:
    # Files that were joined keep a byte-order mark at each seam.
    texts = (text.removeprefix("\ufeff") for text in read_text(path).split("\n"))
    lines = {number: text for number, text in enumerate(texts, 1) if text.strip()}
    if not lines:
        raise SetupError(f"{'Standard input' if path == STANDARD_INPUT else path} has no prompts.")
    suffix = path.suffix.lower()
    is_json = suffix in (".jsonl", ".ndjson", ".json") or (
        suffix != ".txt" and any(text.lstrip().startswith('{"') for text in [*lines.values()][:2])
    )
    return [_line(number, text, is_json) for number, text in lines.items()]


def _line(number: int, text: str, is_json: bool) -> Line:
    if _UNDECODED.search(text):
        return Line(number, fault="it is not valid UTF-8")
    if not is_json:
        return Line(number, text)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        return Line(number, fault=f"it is not valid JSON: {error.msg} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return Line(number, fault=f"it is not valid JSON: {error}")
    fields = dict(value) if isinstance(value, dict) else {"prompt": value}
    identity, prompt = fields.pop("id", None), fields.pop("prompt", None)
    try:
        if prompt is None and "messages" in fields:
            prompt = Chat(parse_messages(fields.pop("messages")))
        elif "messages" in fields or not (isinstance(prompt, str) or is_ids(prompt)):
            raise InvalidRequestError("it needs a prompt (text or token ids) or else messages")
        parse_options(fields)
    except InvalidRequestError as error:
        return Line(number, id=identity, fault=str(error))
    options = {name: value for name, value in fields.items() if value is not None}
    return Line(number, prompt, options, identity)


def is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)
