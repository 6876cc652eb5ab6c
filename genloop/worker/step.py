"""One forward pass's input as arrays, and the rows that are sampled from its logits."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from genloop.device.base import Indices, Ints
from genloop.protocol.step import Batch, BeamSpan
from genloop.worker.runtime.spans import NO_BLOCK, ranges
from genloop.worker.sampling.base import SampleRows


class Span(NamedTuple):
    """One entry of a `Batch`, for the runners that take sequences one by one."""

    slot: int
    start: int
    tokens: int
    logits: int


@dataclass(frozen=True)
class Step:
    slots: Ints
    table: Ints
    """The `spans` tensor: a row for each span, of its start, its tokens, its logits, its blocks."""
    span_indices: Indices
    """Each span's index in the plan's batch, since later steps may leave some out."""
    copies: Ints | None = None
    adapters: Ints | None = None
    """Each span's LoRA adapter, if any has one."""
    scored: Ints | None = None
    """How many positions of each span score a prompt token, if any do. `table` leaves them out."""
    beams: list[BeamSpan] = field(default_factory=list)

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        width = max(map(len, batch.blocks))
        blocks: list[int] = []
        for own in batch.blocks:
            blocks += own
            if len(own) < width:
                blocks += [NO_BLOCK] * (width - len(own))
        count = len(batch.slots)
        table = np.empty((count, 3 + width), np.int32)
        table[:, :3].T[:] = batch.starts, batch.tokens, batch.logits
        table[:, 3:] = np.array(blocks, np.int32).reshape(count, width)
        copies = np.array(batch.copies, np.int32) if batch.copies else None
        adapters = np.array(batch.adapters, np.int32) if batch.adapters else None
        scored = np.array(batch.scored, np.int32) if any(batch.scored) else None
        slots = np.array(batch.slots, np.int32)
        return cls(slots, table, np.arange(count), copies, adapters, scored, batch.beams)

    @functools.cached_property
    def with_scored_rows(self) -> "Step":
        """The step as the model sees it, which gives logits for the scored positions too."""
        assert self.scored is not None
        table = self.table.copy()
        table[:, 2] += self.scored
        return replace(self, table=table, scored=None)

    def decode_after(self, steps: int, span_indices: Indices) -> "Step":
        """The step that decodes one token for these spans, `steps` steps after this one."""
        table = self.table[span_indices]
        table[:, 0] += table[:, 1] + (steps - 1)
        table[:, 1:3] = 1
        adapters = None if self.adapters is None else self.adapters[span_indices]
        return Step(self.slots[span_indices], table, span_indices, adapters=adapters)

    @property
    def spans(self) -> list[Span]:
        columns = self.table[:, :3].T.tolist()
        return [*map(Span, self.slots.tolist(), *columns)]

    @functools.cached_property
    def is_decode(self) -> bool:
        """Whether every span is one token that is sampled. Most steps are, and take short cuts."""
        return bool((self.table[:, 1:3] == 1).all())

    @property
    def input_places(self) -> tuple[Ints, Ints]:
        """The slot and the position of each input token."""
        starts, tokens = self.table[:, 0], self.table[:, 1]
        if self.is_decode:
            return self.slots, starts
        return self.slots.repeat(tokens), ranges(starts, tokens)

    @property
    def span_of_rows(self) -> Indices:
        """For each row of logits, its span's index in the plan's batch."""
        return self.span_indices if self.is_decode else self.span_indices.repeat(self.table[:, 2])

    @property
    def first_sampled_positions(self) -> Ints:
        """For each span, the position of the first token that it draws."""
        starts, tokens, logits = self.table[:, :3].T
        return np.asarray(starts + tokens - logits + 1, np.int32)

    @functools.cached_property
    def sample_rows(self) -> SampleRows:
        starts, tokens, logits = self.table[:, :3].T
        ends = starts + tokens
        if self.is_decode:
            return SampleRows(self.slots, ends, np.zeros(len(ends), np.bool_))
        positions = ranges(self.first_sampled_positions, logits)
        return SampleRows(self.slots.repeat(logits), positions, positions < ends.repeat(logits))
