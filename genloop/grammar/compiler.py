"""Grammars for one tokenizer, kept between requests."""

import queue
import threading
from collections import OrderedDict

import llguidance

from genloop.errors import InvalidRequestError
from genloop.grammar.guide import Grammar
from genloop.grammar.trial import Trial, refusal
from genloop.request import Structure
from genloop.text.tokenizer import Tokenizer

AT_ONCE = 2
"""So that one slow grammar does not hold up every other."""
_KEPT = 64


class Compiler:
    """Make it at load: indexing the vocabulary holds the GIL for up to a second."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._flaw = "it has no end token"
        try:
            if end_ids := list(tokenizer.end_ids):
                self._vocabulary = llguidance.LLTokenizer(tokenizer.to_json(), eos_token=end_ids)
        except ValueError as error:
            self._flaw = str(error)[:200]
        self._lock = threading.Lock()
        self._kept: OrderedDict[Structure, Grammar] = OrderedDict()
        self._trials: queue.LifoQueue[Trial] = queue.LifoQueue()
        for _ in range(AT_ONCE):
            self._trials.put(Trial())

    def has(self, structure: Structure) -> bool:
        return structure in self._kept

    def __call__(self, structure: Structure) -> Grammar:
        """Unless it `has` it, this may take seconds, though not with the GIL held."""
        with self._lock:
            if structure in self._kept:
                self._kept.move_to_end(structure)
                return self._kept[structure]
        compiled = self._compile(structure)
        with self._lock:
            self._kept[structure] = compiled
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        return compiled

    def close(self) -> None:
        for trial in self._trials.queue:
            trial.close()

    def _compile(self, structure: Structure) -> Grammar:
        if not self._vocabulary:
            raise InvalidRequestError(
                f"structured_outputs cannot be used with this model's tokenizer: {self._flaw}"
            )
        trial = self._trials.get()
        try:
            grammar = trial(structure)
        finally:
            self._trials.put(trial)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # The first is the slowest, and copies keep what it has learnt.
        if matcher.is_error():
            raise refusal(structure, matcher.get_error())
        return Grammar(matcher, self._vocabulary)
