"""What the parser of every format reads from and writes to."""

import json
import re
from collections.abc import Mapping

from genloop.protocol.chat import TOOL_NAME, Tool
from genloop.text.replies import tags
from genloop.text.replies.markers import Markers
from genloop.text.replies.source import Reading, Sink, Source

NAME_RUN = re.compile(r"[\w.:/-]+")
_JSON_WORD_RUN = re.compile(r"[\w.+-]+")


class ReplyEndedError(Exception):
    """Nothing that the model writes from here on belongs to the reply."""


class Reply:
    def __init__(
        self, markers: Markers, tools: Mapping[str, Tool], has_grammar: bool, is_parallel: bool
    ) -> None:
        """A tool is `strict` here if the grammar holds it to its schema, for whatever reason."""
        self.source = Source()
        self.markers = markers
        self.tools = tools
        self.has_grammar = has_grammar
        self.writer = tags.TagWriter()
        self.started_calls = 0
        self.ended_calls = 0
        self._is_parallel = is_parallel

    def text(self, text: str) -> None:
        self.writer.write(tags.TEXT, self.markers.restore(text))

    def reasoning(self, text: str) -> None:
        self.writer.write(tags.REASONING, self.markers.restore(text))

    def start_call(self, name: object, must_be_known: bool = False) -> bool:
        """Returns False if this is no name of a call.

        A marked call of an unknown tool is passed on, so that the client can correct the model.
        """
        if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
            return False
        if must_be_known and name not in self.tools:
            return False
        self.source.commit()
        self.writer.tag(tags.NAME)
        self.writer.write(tags.NAME, name)
        self.writer.tag(tags.ARGUMENTS)
        self.started_calls += 1
        return True

    def arguments(self, text: str) -> None:
        """Write some of the arguments' JSON. A marker in it is within a string."""
        if not text.isascii():
            text = "".join(map(self._in_string, text))
        self.writer.write(tags.ARGUMENTS, text)

    def string_argument(self, text: str) -> None:
        """Write some of the inside of a string in the arguments."""
        self.arguments(to_json(text)[1:-1])

    def end_call(self) -> None:
        self.ended_calls += 1
        if not self._is_parallel:
            raise ReplyEndedError

    def _in_string(self, character: str) -> str:
        name = self.markers.restore(character)
        return character if name == character else to_json(name)[1:-1]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def from_json(text: str) -> object:
    """The value, or `...` if the text is not JSON that could be sent on."""
    try:
        value = json.loads(text, strict=False)
        # This fails on NaN, and on an escape of half of a surrogate pair.
        to_json(value).encode()
    except (ValueError, RecursionError):
        return ...
    return value


def copy_json(source: Source, sink: Sink, closers: tuple[str, ...] = ()) -> Reading[bool]:
    """Pass on one JSON value as the model wrote it. Returns whether it is complete.

    It is given up at one of `closers` outside a string, which stays unread.
    """
    first = yield from source.peek()
    if first not in ("{", "[", '"'):
        word = yield from source.span(_JSON_WORD_RUN)
        sink(word)
        return bool(word and source.unread)
    depth = 0
    while True:
        sign = yield from source.up_to((*closers, '"', "{", "}", "[", "]"), sink)
        if not sign or sign in closers:
            return False
        sink(source.take(1))
        if sign == '"':
            if not (yield from copy_string_end(source, sink)):
                return False
        else:
            depth += 1 if sign in "{[" else -1
        if not depth:
            return True


def copy_string_end(source: Source, sink: Sink) -> Reading[bool]:
    """Pass on what follows a JSON string's opening quote. Returns whether it is complete."""
    while True:
        sign = yield from source.up_to(('"', "\\"), sink)
        sink(source.take(1))
        if sign != "\\":
            return bool(sign)
        yield from source.peek()
        sink(source.take(1))
