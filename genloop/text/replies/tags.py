"""A reply's parts as one text, in which a tag marks each change from one kind of part to another.

The parts travel in `text_output`, so a guard reads reasoning and arguments as it reads any answer,
and its config needs no further tensor. A reply that is all answer has no tags.
"""

import json
import secrets

from genloop.protocol.chat import (
    ArgumentsDelta,
    ReasoningDelta,
    ReplyPart,
    TextDelta,
    ToolCallStart,
)
from genloop.protocol.request import FinishReason

# A tag is ASCII's record separator and one sign. The separator itself is written twice.
SEPARATOR = "\x1e"
TEXT = "="
REASONING = "~"
NAME = "@"
ARGUMENTS = "("
STOP_STRING = "."
CALLED = "!"
"""The reply has calls, and each is complete."""
CUT_SHORT = "?"
"""A call is not complete."""


def escape(text: str) -> str:
    return text.replace(SEPARATOR, SEPARATOR * 2)


class TagWriter:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._kind = TEXT

    def write(self, kind: str, text: str) -> None:
        if text:
            if kind != self._kind:
                self.tag(kind)
            self._pieces.append(escape(text))

    def tag(self, kind: str) -> None:
        self._kind = kind
        self._pieces.append(SEPARATOR + kind)

    def take(self) -> str:
        text = "".join(self._pieces)
        self._pieces.clear()
        return text


class TagReader:
    """Reads one sequence's tagged text, however that is cut. It gives each call its id."""

    def __init__(self) -> None:
        self.stop_string: str | None = None
        self._kind = TEXT
        self._is_in_tag = False
        self._name = ""
        self._arguments: list[list[str]] = []
        """For each call, the pieces of its arguments."""
        self._ending = ""

    def read(self, text: str) -> list[ReplyPart]:
        if self._kind == TEXT and SEPARATOR not in text and not self._is_in_tag:
            return [TextDelta(text)] if text else []
        parts: list[ReplyPart] = []
        position = 0
        while position < len(text):
            if self._is_in_tag:
                self._is_in_tag = False
                self._read_sign(text[position], parts)
                position += 1
                continue
            end = text.find(SEPARATOR, position)
            self._is_in_tag = end >= 0
            end = end if self._is_in_tag else len(text)
            if end > position:
                self._add(text[position:end], parts)
            position = end + 1
        return parts

    def finish_reason(self, reason: FinishReason) -> FinishReason:
        """Why the reply ended, given why its sequence did."""
        if reason is not FinishReason.STOP:
            return reason
        if self._ending:
            return FinishReason.TOOL_CALLS if self._ending == CALLED else FinishReason.LENGTH
        # A guard's cut drops the ending, so only the arguments show whether it fell inside a call.
        are_whole = all(_is_json("".join(pieces)) for pieces in self._arguments)
        return reason if are_whole else FinishReason.LENGTH

    def _read_sign(self, sign: str, parts: list[ReplyPart]) -> None:
        if sign in (CALLED, CUT_SHORT):
            self._ending = sign
        elif sign == ARGUMENTS and self._kind == NAME:
            call_id = f"call_{secrets.token_hex(12)}"
            parts.append(ToolCallStart(len(self._arguments), call_id, self._name))
            self._arguments.append([])
            self._name = ""
            self._kind = sign
        elif sign in (TEXT, REASONING, NAME, STOP_STRING):
            self._kind = sign
        else:
            # A model that does not write tags has not doubled its separator.
            self._add(sign if sign == SEPARATOR else SEPARATOR + sign, parts)

    def _add(self, text: str, parts: list[ReplyPart]) -> None:
        if self._kind == TEXT:
            parts.append(TextDelta(text))
        elif self._kind == REASONING:
            parts.append(ReasoningDelta(text))
        elif self._kind == ARGUMENTS:
            parts.append(ArgumentsDelta(len(self._arguments) - 1, text))
            self._arguments[-1].append(text)
        elif self._kind == NAME:
            self._name += text
        else:
            self.stop_string = (self.stop_string or "") + text


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
