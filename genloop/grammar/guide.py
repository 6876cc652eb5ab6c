"""One sequence's place in its grammar."""

from typing import NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray


class Grammar(NamedTuple):
    at_start: llguidance.LLMatcher
    vocabulary: llguidance.LLTokenizer


class Guide:
    """It is given every write to its sequence's row of the token table, and follows them. So a
    refuted draft or a void step needs no undoing: the position is simply written again."""

    def __init__(self, grammar: Grammar, start: int) -> None:
        """`start` is the length of the prompt, which the grammar does not see."""
        self._matcher = grammar.at_start.deep_copy()
        self._size, self._end_ids = grammar.vocabulary.vocab_size, grammar.vocabulary.eos_tokens
        self._start = start
        self._tokens: list[int] = []
        self._taken = 0
        """How many of them the matcher has taken."""

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def write(self, position: int, tokens: list[int]) -> None:
        first = position - self._start
        if self._tokens[first : first + len(tokens)] != tokens:
            self._back_to(first)
            self._tokens[first : first + len(tokens)] = tokens

    def mask(self, position: int) -> NDArray[np.uint32] | None:
        """A bit for each token that may stand there. None if the text has ended by then, a draft
        before it breaks the grammar, or the matcher has failed."""
        length = position - self._start
        self._back_to(length)
        if new := self._tokens[self._taken : length]:
            if any(token in self._end_ids or token >= self._size for token in new):
                return None
            self._taken += self._matcher.try_consume_tokens(new)
        if self._taken < length:
            return None
        bits = self._matcher.compute_bitmask()
        return None if self._matcher.is_error() else np.frombuffer(bits, np.uint32)

    def _back_to(self, length: int) -> None:
        if length < self._taken:
            self._matcher.rollback(self._taken - length)
            self._taken = length
