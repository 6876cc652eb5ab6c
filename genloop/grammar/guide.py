"""One sequence's place in its grammar."""

from typing import NamedTuple

import llguidance


class Grammar(NamedTuple):
    at_start: llguidance.LLMatcher
    vocabulary: llguidance.LLTokenizer


class Guide:
    """It is given every write to its sequence's row of the token table, and follows them. So a
    refuted draft or a void step needs no undoing: the position is simply written again."""

    def __init__(self, grammar: Grammar, start: int) -> None:
        """`start` is the length of the prompt, which the grammar does not see."""
        self.matcher = grammar.at_start.deep_copy()
        self.error = ""
        """Why no token is allowed any more."""
        self.slow_seconds = 0.0
        self._size = grammar.vocabulary.vocab_size
        self._end_ids = set(grammar.vocabulary.eos_tokens)
        self.words = -(-self._size // 32)
        self._start = start
        self._tokens: list[int] = []
        self._taken = 0
        """How many of them the matcher has taken."""

    def write(self, position: int, tokens: list[int]) -> None:
        first = position - self._start
        if self._tokens[first : first + len(tokens)] != tokens:
            self._back_to(first)
            self._tokens[first : first + len(tokens)] = tokens

    def go_to(self, position: int) -> bool:
        """Bring the matcher to where that token is chosen. False if the text has ended by then,
        or a draft before it breaks the grammar."""
        length = position - self._start
        self._back_to(length)
        if new := self._tokens[self._taken : length]:
            if max(new) >= self._size or not self._end_ids.isdisjoint(new):
                return False
            self._taken += self.matcher.try_consume_tokens(new)
        return self._taken == length

    def _back_to(self, length: int) -> None:
        if length < self._taken:
            self.matcher.rollback(self._taken - length)
            self._taken = length
