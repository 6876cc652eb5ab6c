"""Adds drafts to a schedule."""

from collections.abc import Callable

from genloop.engine.schedule import Schedule, Sequence
from genloop.engine.scheduler import Scheduler
from genloop.engine.speculation.base import Drafter
from genloop.engine.speculation.length import Costs, best_lengths, fixed_lengths
from genloop.engine.speculation.model import ModelDrafter
from genloop.engine.speculation.ngram import NgramDrafter
from genloop.protocol.limits import MAX_DRAFTING_STREAMS, Capacity
from genloop.protocol.step import DraftModelInfo


class Speculator:
    """Drafts with n-grams, or with the worker's draft model for as long as that works."""

    def __init__(
        self,
        capacity: Capacity,
        costs: Callable[[int], Costs],
        *,
        uses_model: bool = False,
        prefix_cache: bool = False,
        fixed_length: int | None = None,
    ) -> None:
        """`costs` is given the number of parameters in the draft model, or 0 for n-grams."""
        self._capacity = capacity
        self._estimate_costs = costs
        self._uses_model = uses_model
        self._prefix_cache = prefix_cache
        self._fixed_length = fixed_length
        self._model: DraftModelInfo | None = None
        self._drafter: Drafter | None = None if uses_model else NgramDrafter()
        self._costs = costs(0)

    def follow(self, model: DraftModelInfo | None) -> None:
        """Take note of the draft model that the worker has now. A new one has an empty cache."""
        if self._uses_model and model != self._model:
            self._model = model
            self._drafter = ModelDrafter(model.capacity, self._prefix_cache) if model else None
            self._costs = self._estimate_costs(model.capacity.parameters if model else 0)

    def extend(self, schedule: Schedule, scheduler: Scheduler) -> None:
        if not self._drafter or len(schedule.spans) > MAX_DRAFTING_STREAMS:
            return
        rows = sum(span.tokens for span in schedule.spans)
        room = self._capacity.rows - rows
        if room <= 0:
            return
        # A sequence gets no drafts with its first token, and a beam gets none at all.
        decoding = [
            span.sequence
            for index, span in enumerate(schedule.spans)
            if span.tokens == span.logits
            and span.sequence not in schedule.admitted
            and index not in schedule.beams
        ]
        chances = [self._drafter.chances(sequence) for sequence in decoding]
        if not any(chances):
            return
        if self._fixed_length:
            lengths = fixed_lengths(chances, self._fixed_length, room)
        else:
            lengths = best_lengths(chances, rows, room, self._costs)
        longest = self._capacity.prefill_tokens - 1  # No span may be longer than the budget.
        counts = {}
        for sequence, length in zip(decoding, lengths, strict=True):
            count = scheduler.make_room(sequence, min(length, longest))
            if count:
                counts[sequence] = count
        if counts:
            scheduler.add_drafts(schedule, self._drafter.draft(schedule, counts))

    def settle(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        if self._drafter:
            self._drafter.settle(sequence, drafted, accepted)

    def release(self, sequence: Sequence) -> None:
        if self._drafter:
            self._drafter.release(sequence)

    def start_over(self) -> None:
        if self._drafter:
            self._drafter.start_over()
