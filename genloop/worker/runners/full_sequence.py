"""Runs a model that has no KV cache, so every step computes every sequence from its start."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from genloop.device.arrays import module_of
from genloop.device.base import Array
from genloop.protocol.convention import Convention
from genloop.protocol.limits import Capacity
from genloop.protocol.step import Fork
from genloop.worker.runners.base import Infer
from genloop.worker.runners.encoder import Encoder
from genloop.worker.runners.padded import (
    has_every_position,
    in_step_order,
    longest_first,
    pick_logits,
    rows_of,
    token_inputs,
)
from genloop.worker.step import Span, Step
from genloop.worker.token_table import TokenTable

# The model returns a row of logits for every position. For GPT-2, this many rows are 200 MB.
_MAX_TOKENS_PER_CALL = 1024


class FullSequenceRunner:
    """Spreads a step over calls of the model, each with the whole of its sequences.

    Rows are padded on the right, which a causal model cannot see, with or without a mask.
    """

    is_paged = False
    is_async = False

    def __init__(
        self,
        infer: Infer,
        convention: Convention,
        capacity: Capacity,
        encoder: Encoder | None = None,
    ) -> None:
        self.encoder = encoder
        self._infer = infer
        self._convention = convention
        self.capacity = capacity
        self.gives_every_position = not convention.last_only

    def connect(self) -> Self:
        """Call the model once, to learn its vocabulary."""
        ids = np.zeros((1, self._convention.fixed_length or 2), np.int32)
        if self.encoder:
            self.encoder.add_probe([0])
        logits = self._call(ids, [Span(slot=0, start=0, tokens=2, logits=1)])
        self.capacity = replace(self.capacity, vocabulary=logits.shape[1])
        return self

    def forward(self, step: Step, table: TokenTable) -> Array:
        if self.encoder:
            self.encoder.start_step()
        all_spans = step.spans
        results = []
        for spans in longest_first(all_spans, _length, self._fits):
            width = min(self._width(spans[0]), self.capacity.max_context)
            # What a row holds past its length is some valid id, which serves as padding.
            ids = table.gather_runs([(span.slot, 0, width) for span in spans])
            results.append((spans, self._call(ids.reshape(len(spans), width), spans)))
        return in_step_order(all_spans, results)

    def fork(self, forks: Sequence[Fork]) -> None:
        """There is no cache."""

    def release(self, slot: int) -> None:
        if self.encoder:
            self.encoder.release(slot)

    def _call(self, ids: Array, spans: list[Span]) -> Array:
        """Call the model with a row for each span, and return the logits that they ask for."""
        lengths, counts = [*map(_length, spans)], [*map(rows_of, spans)]
        missing = (self._convention.fixed_length or ids.shape[1]) - ids.shape[1]
        if missing:
            ids = module_of(ids).pad(ids, ((0, 0), (0, missing)))
        positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        mask = positions < np.array(lengths)[:, None]
        inputs = token_inputs(self._convention, ids, mask, positions)
        if self.encoder:
            inputs |= self.encoder.decoder_inputs([span.slot for span in spans], is_first_call=True)
        logits = self._infer(inputs)[self._convention.logits]
        self.gives_every_position &= has_every_position(logits, ids)
        return pick_logits(logits, ids, lengths, counts)

    def _fits(self, call: list[Span], span: Span) -> bool:
        convention = self._convention
        if convention.last_only and _length(span) != _length(call[0]):
            return False  # The model returns only the last position, which would be padding.
        if self.encoder and len({self.encoder.shape_of(s.slot) for s in (call[0], span)}) > 1:
            return False
        too_large = (len(call) + 1) * self._width(call[0]) > _MAX_TOKENS_PER_CALL
        return not too_large and len(call) != convention.max_batch

    def _width(self, longest_span: Span) -> int:
        return self._convention.fixed_length or _length(longest_span)


def _length(span: Span) -> int:
    return span.start + span.tokens
