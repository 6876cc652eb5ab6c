"""Turns a request's structure into a grammar text that is safe to compile in any process."""

import json
import queue
from typing import NamedTuple

from genloop.protocol.request import Structure
from genloop.worker.grammar.recent import Recent
from genloop.worker.grammar.schema import without_idle_keywords
from genloop.worker.grammar.trial import Trial

AT_ONCE = 2
"""How many grammars are checked at once, so that a slow one does not hold up every other."""


class GrammarText(NamedTuple):
    """A grammar that has passed its trial."""

    kind: str
    """The key of structured_outputs that it came from, for error messages."""
    text: str
    """In llguidance's own form."""


class GrammarChecker:
    """Its methods may be called from any thread."""

    def __init__(self) -> None:
        self._checked: Recent[Structure, GrammarText] = Recent()
        self._trials: queue.LifoQueue[Trial] = queue.LifoQueue()
        for _ in range(AT_ONCE):
            self._trials.put(Trial())

    def cached(self, structure: Structure) -> GrammarText | None:
        return self._checked.get(structure)

    def check(self, structure: Structure) -> GrammarText:
        """Unless it is cached, this may take seconds, though not with the GIL held."""
        if cached := self.cached(structure):
            return cached
        kind, source = structure.kind, structure.text
        if kind == "json":
            source = without_idle_keywords(source)
        elif kind in ("tools", "answer"):
            source = _with_plain_schemas(source)
        trial = self._trials.get()
        try:
            grammar = GrammarText(kind, trial.run(kind, source))
        finally:
            self._trials.put(trial)
        self._checked.put(structure, grammar)
        return grammar

    def close(self) -> None:
        for trial in self._trials.queue:
            trial.close()


def _with_plain_schemas(source: str) -> str:
    """The same reply's grammar, without the idle keywords of the schemas among its parts."""
    reply = json.loads(source)
    for part in reply["parts"].values():
        if part[0] == "json":
            part[1] = without_idle_keywords(part[1])
    return json.dumps(reply)
