"""Scores prompts: the log probability of each token, from the logits of the position before it.

These rows go to neither the logits processors nor the sampler, and they stay on the device.
"""

from dataclasses import dataclass

import numpy as np

from genloop.device.base import Array, Device, Ints
from genloop.protocol.request import LOWEST_LOGPROB
from genloop.protocol.scores import score_dtype
from genloop.worker.runtime.spans import ranges
from genloop.worker.sampling.base import Sampler, Scores
from genloop.worker.step import Step
from genloop.worker.token_table import TokenTable


@dataclass
class PendingScores:
    """The scores of one step, which the device may still be computing."""

    scores: Scores
    counts: Ints
    """For each span, how many of the rows are its own."""
    tops: Ints
    """For each span, how many of the likeliest tokens its request wants."""

    def packed(self) -> dict[int, bytes | None]:
        """By span. None stands for logits that are not finite."""
        records = self.scores.records()
        ends = self.counts.cumsum()
        by_span: dict[int, bytes | None] = {}
        for span in np.flatnonzero(self.counts).tolist():
            own = records[ends[span] - self.counts[span] : ends[span]]
            # The likeliest token of a sound row is far above the lowest value.
            is_finite = (own["top_logprobs"][:, 0] > LOWEST_LOGPROB).all()
            by_span[span] = _pack(own, int(self.tops[span])) if is_finite else None
        return by_span


class PromptScorer:
    def __init__(self, sampler: Sampler, table: TokenTable, device: Device, slots: int) -> None:
        self._sampler = sampler
        self._table = table
        self._device = device
        self._tops = np.zeros(slots, np.int32)

    def add(self, slot: int, top: int | None) -> None:
        self._tops[slot] = top or 0

    def __call__(self, step: Step, logits: Array) -> tuple[PendingScores, Array]:
        """Start scoring. Also returns the rows of `logits` that are left for the sampler.

        `logits` are those of `step.with_scored_rows`, in which a span's scored rows come first.
        """
        scored, sampled = step.scored, step.table[:, 2]
        assert scored is not None
        firsts = np.cumsum(scored + sampled, dtype=np.int32) - scored - sampled
        all_rows = step.with_scored_rows.sample_rows
        next_tokens = self._table.gather(all_rows.slots, all_rows.positions)
        tops = self._tops[step.slots]
        # The likeliest token is always found, since it shows whether the row is finite.
        row_tops = tops.clip(min=1).repeat(scored)
        scores = self._sampler.score(logits, ranges(firsts, scored), next_tokens, row_tops)
        sampled_rows = ranges(firsts + scored, sampled)
        left = logits.take(self._device.adopt(sampled_rows), axis=0) if sampled.any() else None
        return PendingScores(scores, scored, tops), left


def _pack(records: Array, top: int) -> bytes:
    packed = np.empty(len(records), score_dtype(top))
    for name in ("logprob", "rank"):
        packed[name] = records[name]
    for name in ("top_ids", "top_logprobs"):
        packed[name] = records[name][:, :top]
    return packed.tobytes()
