"""The bookkeeping of a beam search, which ranks and stops as transformers' does."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from genloop.protocol.request import EarlyStopping


class Hypothesis(NamedTuple):
    """An output so far, without its prompt."""

    tokens: tuple[int, ...] = ()
    scores: tuple[float, ...] = ()
    """After each token, the sum of the log probabilities up to it."""
    ranks: tuple[int, ...] = ()
    """Each token's rank among those that could have come in its place."""

    @property
    def score(self) -> float:
        return self.scores[-1] if self.scores else 0.0

    def extended(self, token: int, score: float, rank: int) -> "Hypothesis":
        return Hypothesis((*self.tokens, token), (*self.scores, score), (*self.ranks, rank))


class Candidate(NamedTuple):
    """A beam with one more token."""

    parent: int
    """The beam's index."""
    hypothesis: Hypothesis


class BeamSearch:
    """Keeps the best finished hypotheses, and chooses the candidates that go on."""

    def __init__(
        self,
        width: int,
        end_ids: Collection[int],
        max_tokens: int,
        length_penalty: float,
        early_stopping: EarlyStopping,
        uncounted_tokens: int = 0,
    ) -> None:
        """The first `uncounted_tokens` only complete the prompt, and are no part of a length."""
        self.finished: list[Hypothesis] = []
        """The best comes first."""
        self._width = width
        self._end_ids = frozenset(end_ids)
        self._max_tokens = max_tokens
        self._length_penalty = length_penalty
        self._early_stopping = early_stopping
        self._uncounted_tokens = uncounted_tokens

    def step(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return the next beams, best first. There are none once the search is over."""
        going_on: list[Candidate] = []
        ranked = sorted(candidates, key=lambda each: -each.hypothesis.score)
        for place, candidate in enumerate(ranked):
            tokens = candidate.hypothesis.tokens
            if tokens[-1] not in self._end_ids and len(tokens) < self._max_tokens:
                going_on.append(candidate)
            elif place < self._width:
                self.finished.append(candidate.hypothesis)
        self.finished.sort(key=self._final_score, reverse=True)
        del self.finished[self._width :]
        if not going_on or not self._may_improve(going_on[0].hypothesis):
            return []
        return going_on[: self._width]

    def _may_improve(self, best: Hypothesis) -> bool:
        """Whether the best beam might still finish ahead of the worst finished hypothesis."""
        if len(self.finished) < self._width:
            return True
        if self._early_stopping is True:
            return False
        # Only "never" allows for the beam growing longer, which a positive penalty rewards.
        may_grow = self._early_stopping == "never" and self._length_penalty > 0
        length = self._max_tokens if may_grow else len(best.tokens)
        return self._normalized(best.score, length) > self._final_score(self.finished[-1])

    def _final_score(self, hypothesis: Hypothesis) -> float:
        return self._normalized(hypothesis.score, len(hypothesis.tokens))

    def _normalized(self, score: float, length: int) -> float:
        return float(score / max(length - self._uncounted_tokens, 1) ** self._length_penalty)
