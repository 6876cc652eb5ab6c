"""Text that arrives in pieces, for parsers that are written as if they had all of it.

A parser is a generator, which yields when it needs more text. No method decides anything that
later text could change, so a parser's result does not depend on where the pieces were cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], None]


def discard(text: str) -> None:
    """The sink for text that nobody needs."""


class Source:
    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False
        self._attempt: list[str] | None = None

    def take(self, count: int) -> str:
        text = self.unread[:count]
        self.unread = self.unread[count:]
        if self._attempt is not None:
            self._attempt.append(text)
        return text

    def begin_attempt(self) -> None:
        """Remember what is read from here on, in case it proves to be ordinary text."""
        self._attempt = []

    def commit(self) -> None:
        self._attempt = None

    def rewind(self) -> None:
        self.unread = "".join(self._attempt or ()) + self.unread
        self._attempt = None

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not (self.unread or self.has_ended):
            yield
        return self.unread[:1]

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while not self.has_ended and _is_proper_start(self.unread, literal):
            yield
        return self.unread.startswith(literal)

    def accept(self, literal: str) -> Reading[bool]:
        """Read `literal` if it comes next."""
        found = yield from self.sees(literal)
        if found:
            self.take(len(literal))
        return found

    def accept_after_space(self, literal: str) -> Reading[bool]:
        """Read any white space, and then `literal` if it comes next."""
        yield from self.skip_space()
        return (yield from self.accept(literal))

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.take(len(self.unread) - len(self.unread.lstrip()))

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of the characters that `run` repeats."""
        text = ""
        while (yield from self.peek()):
            found = run.match(self.unread)
            text += self.take(found.end() if found else 0)
            if self.unread:
                break
        return text

    def up_to(self, markers: tuple[str, ...], sink: Sink, trims: bool = False) -> Reading[str]:
        """Pass on the text before the first of `markers`, and return that one, which stays unread.

        If there is none, this passes on all the text and returns nothing. With `trims`, the white
        space before the marker stays unread too.
        """
        whole, partial = _patterns(markers)
        while True:
            found = whole.search(self.unread)
            end = found.start() if found else len(self.unread)
            begun = None if self.has_ended else partial.search(self.unread)
            if begun and begun.start() <= end:
                found = None
                end = begun.start()
            if trims and (found or not self.has_ended):
                end = len(self.unread[:end].rstrip())
            if end:
                sink(self.take(end))
            if found or self.has_ended:
                return found[0] if found else ""
            yield

    def through(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Like `up_to`, but the marker is read too."""
        marker = yield from self.up_to(markers, sink)
        self.take(self.unread.index(marker) + len(marker))
        return marker

    def ends_within(self, *literals: str) -> bool:
        """Whether the text has ended, and what is left of it could have become a literal."""
        return self.has_ended and any(_is_proper_start(self.unread, each) for each in literals)


def _is_proper_start(text: str, literal: str) -> bool:
    return len(text) < len(literal) and literal.startswith(text)


@functools.lru_cache(maxsize=256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The pattern of a whole marker, and that of a marker's start at the end of a text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    partial = "|".join(map(re.escape, sorted(starts))) or "(?!)"
    return re.compile(whole), re.compile(rf"(?:{partial})\Z")
