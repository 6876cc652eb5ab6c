"""Builds a grammar in llguidance's Lark, of which JSON Schemas and other grammars can be parts."""

import json
from typing import Any

from genloop.protocol.request import Structure
from genloop.text.replies.markers import Markers


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """Each method returns an expression, for use in further rules."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._rules = ["TEXT: /(?s:.*)/"]
        self._parts: dict[tuple[str, str], str] = {}
        self._count = 0

    def has_token(self, name: str) -> bool:
        return name in self._markers.ids

    def marker(self, name: str) -> str:
        token = self._markers.ids.get(name)
        return literal(name) if token is None else f"<[{token}]>"

    def text_through(self, name: str) -> str:
        """Any text, and then the marker."""
        if self.has_token(name):
            return f"TEXT {self.marker(name)}"
        rule = self.new_name()
        self._rules.append(f"{rule}[lazy]: TEXT {literal(name)}")
        return rule

    def new_name(self) -> str:
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, *choices: str) -> str:
        self._rules.append(f"{name}: {' | '.join(choices)}")
        return name

    def rule(self, *choices: str) -> str:
        return self.define(self.new_name(), *choices)

    def terminal(self, pattern: str) -> str:
        return self.define(self.new_name().upper(), pattern)

    def json(self, schema: Any) -> str:
        return self._part("json", json.dumps(schema, ensure_ascii=False, separators=(",", ":")))

    def structure(self, structure: Structure) -> str:
        return self._part(structure.kind, structure.text)

    def finish(self, start: str) -> str:
        """The text of a `Structure` of the kind `tools` or `answer`."""
        parts = {name: part for part, name in self._parts.items()}
        lark = "\n".join([f"start: {start}", *self._rules])
        # As ASCII it reaches the worker even if a schema holds half of a surrogate pair.
        return json.dumps({"lark": lark, "parts": parts})

    def _part(self, kind: str, text: str) -> str:
        return "@" + self._parts.setdefault((kind, text), f"part_{len(self._parts)}")
