"""Chooses each beam search's best candidates on the device, so that its logits stay there."""

import itertools
from dataclasses import dataclass

import numpy as np

from genloop.device.arrays import module_of, to_host
from genloop.device.base import Array, Device, Indices
from genloop.protocol.sampling import SamplingParams
from genloop.protocol.step import BeamSpan
from genloop.worker.sampling.reference import ScoreAdjuster
from genloop.worker.step import Step
from genloop.worker.token_table import TokenTable


@dataclass
class PendingCandidates:
    """The candidates of one step, best first within each search. They may not be computed yet."""

    beams: list[BeamSpan]
    parents: Array
    """For each candidate, an index into `beams`."""
    tokens: Array
    scores: Array

    def by_span(self) -> dict[int, list[tuple[int, float]]]:
        columns = [to_host(each).tolist() for each in (self.parents, self.tokens, self.scores)]
        candidates: dict[int, list[tuple[int, float]]] = {}
        for parent, token, score in zip(*columns, strict=True):
            if score > -np.inf:
                candidates.setdefault(self.beams[parent].span, []).append((token, score))
        return candidates


class BeamChooser:
    def __init__(self, table: TokenTable, device: Device) -> None:
        self._table = table
        self._device = device
        self._adjusters: dict[int, ScoreAdjuster] = {}

    def add(self, slot: int, params: SamplingParams) -> None:
        self._adjusters.pop(slot, None)
        if params.num_beams > 1:
            self._adjusters[slot] = ScoreAdjuster(params, self._device.adopt)

    def normalize(self, scores: Array, step: Step) -> None:
        """Turn the beams' rows of logits into log probabilities, in place.

        As in transformers, this comes before every ban and penalty, and is not done again.
        """
        xp, rows = module_of(scores), self._device.adopt(_rows_of_beams(step))
        shifted = scores[rows]
        shifted -= shifted.max(axis=1, keepdims=True)
        scores[rows] = shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))

    def __call__(self, logprobs: Array, step: Step) -> PendingCandidates:
        xp, adopt = module_of(logprobs), self._device.adopt
        rows = _rows_of_beams(step)
        slots, positions = (column[rows].tolist() for column in step.sample_rows[:2])
        scores = logprobs[adopt(rows)]
        for own, slot, position in zip(scores, slots, positions, strict=True):
            self._adjusters[slot].apply(own, self._table.ids[slot, :position])
        scores += adopt(np.array([[beam.score] for beam in step.beams], np.float32))

        # However many candidates end, `num_beams` others must be left to go on with.
        params = [self._adjusters[slot].params for slot in slots]
        per_row = min(max(each.num_beams + len(each.end_ids) for each in params), scores.shape[1])
        tokens = xp.argpartition(-scores, per_row - 1, axis=1)[:, :per_row]
        scores = xp.take_along_axis(scores, tokens, axis=1).ravel()

        # Sort each search's candidates among themselves, and keep the first of each search.
        searches, kept, first = [], [], 0
        for _, beams in itertools.groupby(step.beams, lambda beam: beam.search):
            count, own_params = len([*beams]), params[first]
            wanted = own_params.num_beams * (1 + len(own_params.end_ids))
            searches += [first] * (count * per_row)
            kept.append(first * per_row + np.arange(min(wanted, count * per_row)))
            first += count
        order = xp.lexsort(xp.stack([-scores, adopt(np.array(searches, np.float32))]))
        best = order[adopt(np.concatenate(kept))]
        return PendingCandidates(step.beams, best // per_row, tokens.ravel()[best], scores[best])


def _rows_of_beams(step: Step) -> Indices:
    return np.searchsorted(step.span_of_rows, [beam.span for beam in step.beams])
