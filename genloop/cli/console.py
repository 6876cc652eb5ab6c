"""What the commands print. Generated text goes to standard output, and the rest to standard error.

Text from a model, a server or a file may hold escape codes, with which it could move the cursor,
retitle the window or write to the clipboard. A terminal is therefore shown them as text.
"""

import codecs
import io
import json
import re
import sys
from typing import Any

from rich.console import Console
from rich.text import Text

# Every control character but the tab and the line feed.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# `json.dumps` escapes neither these controls, which a terminal obeys, nor half of a surrogate
# pair, which an id may hold and UTF-8 cannot encode.
_LEFT_UNESCAPED = re.compile(r"[\x7f-\x9f\ud800-\udfff]")


def visible(text: str) -> str:
    """The text with each control character spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def json_line(record: dict[str, Any], encoding: str) -> str:
    """The record as one line of JSON that is safe for a terminal with this encoding."""
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    line = json.dumps(record, ensure_ascii=not is_utf8)
    return _LEFT_UNESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", line)


class TextConsole(Console):
    """A console that prints strings as they are, without markup or live control characters."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **settings)

    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str(visible(text), **settings)


console = TextConsole(stderr=True, soft_wrap=True)


def progress(message: str) -> None:
    console.print(message, style="dim")


def show(text: str) -> None:
    """Write a model's text at once. A file or a pipe gets exactly what the model wrote."""
    print(visible(text) if sys.stdout.isatty() else text, end="", flush=True)


def prepare_streams() -> None:
    """Make standard input and output fit for any text.

    An ASCII locale is almost always one that nobody set, so it is taken as UTF-8, as Python itself
    takes the C locale. In any other locale, a character that it lacks is written as an escape.
    """
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"
            stream.reconfigure(encoding="utf-8" if is_ascii else stream.encoding, errors=errors)


def argument_text(argument: str) -> str:
    """A command-line argument, with the bytes that the locale could not decode read as UTF-8."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")
