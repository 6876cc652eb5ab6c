"""Drafts from a smaller model, which has a KV cache of its own.

That cache is brought up to date only when a draft is wanted. So the draft model costs nothing while
the batch is too large to draft for, and it reads a prompt only after that stream's first token.
"""

from collections import defaultdict
from collections.abc import Mapping

from genloop.engine.block_cache import BlockCache
from genloop.engine.schedule import Schedule, Sequence, Span
from genloop.engine.speculation.base import AcceptanceRate
from genloop.protocol.adapters import BASE
from genloop.protocol.limits import MAX_DRAFT_TOKENS, Capacity

_PRIOR = 0.75
# Nothing is learnt without drafting, so a low rate decays to the prior until it gets another try.
_DECAY = 0.98


class ModelDrafter:
    """Schedules the draft model's steps, and manages that model's cache blocks."""

    def __init__(self, capacity: Capacity, prefix_cache: bool) -> None:
        self._capacity = capacity
        self._prefix_cache = prefix_cache
        self._rates: defaultdict[Sequence, AcceptanceRate] = defaultdict(
            lambda: AcceptanceRate(_PRIOR)
        )
        self.start_over()

    def chances(self, sequence: Sequence) -> list[float]:
        rate = self._rates[sequence]
        rate.decay(_DECAY)
        if sequence not in self._draft_sequences and self._is_full:
            return []
        chance = rate.chance
        max_drafts = min(MAX_DRAFT_TOKENS, self._capacity.max_context - sequence.computed)
        return [chance**depth for depth in range(1, max_drafts + 1)]

    def draft(self, schedule: Schedule, counts: Mapping[Sequence, int]) -> Mapping[Sequence, int]:
        # The first step catches up with each sequence, and then samples its first draft.
        first_step = Schedule()
        budget = self._capacity.prefill_tokens
        drafting = {}
        for sequence, count in counts.items():
            if not budget:
                break
            draft_sequence = self._allocate(sequence, count, first_step)
            if not draft_sequence:
                continue
            tokens = min(sequence.computed - draft_sequence.computed, budget)
            budget -= tokens
            has_caught_up = draft_sequence.computed + tokens == sequence.computed
            first_step.spans.append(_advance(draft_sequence, tokens, int(has_caught_up)))
            if has_caught_up:
                drafting[sequence] = count
        if first_step.spans:
            schedule.draft_steps.append(first_step)
        # Each later step samples one more draft for the sequences that want one.
        for depth in range(1, max(drafting.values(), default=0)):
            active = (
                self._draft_sequences[each] for each, count in drafting.items() if count > depth
            )
            schedule.draft_steps.append(Schedule([_advance(each, 1, 1) for each in active]))
        return drafting

    def settle(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        for index in range(min(drafted, accepted + 1)):
            self._rates[sequence].record(index < accepted)
        # There is none if these drafts were made before the draft model was reconnected.
        draft_sequence = self._draft_sequences.get(sequence)
        if draft_sequence:
            draft_sequence.computed = min(draft_sequence.computed, sequence.computed)

    def release(self, sequence: Sequence) -> None:
        self._rates.pop(sequence, None)
        draft_sequence = self._draft_sequences.pop(sequence, None)
        if draft_sequence:
            if self._prefix_cache:
                # Unsettled drafts lie past the known tokens, so the slice leaves them out.
                computed = sequence.tokens[: draft_sequence.computed]
                self._blocks.remember(draft_sequence.blocks, computed, draft_sequence.scope)
            self._blocks.give_back(draft_sequence.blocks)

    def start_over(self) -> None:
        self._blocks = BlockCache(self._capacity.blocks, self._capacity.block_size)
        self._draft_sequences: dict[Sequence, Sequence] = {}
        """Each sequence as the draft model has it: the same tokens and slot, and other blocks."""

    @property
    def _is_full(self) -> bool:
        return len(self._draft_sequences) == self._capacity.max_streams

    def _allocate(self, sequence: Sequence, drafts: int, schedule: Schedule) -> Sequence | None:
        """Return the draft sequence with blocks for this many drafts, or None if they run out."""
        needed = -(-(sequence.computed + drafts) // self._capacity.block_size)
        draft_sequence = self._draft_sequences.get(sequence)
        if draft_sequence:
            missing = needed - len(draft_sequence.blocks)
            if missing > self._blocks.free:
                return None
            draft_sequence.blocks += [self._blocks.take_one() for _ in range(missing)]
            return draft_sequence
        scope = sequence.scope._replace(adapter=BASE)  # The draft model has no adapters.
        prefix = self._blocks.find(sequence.tokens[: sequence.computed - 1], scope)
        if self._is_full or not self._blocks.has_room(prefix, needed):
            return None
        blocks, copies = self._blocks.take(prefix, needed)
        schedule.copies += copies
        draft_sequence = Sequence(
            sequence.tokens,
            sequence.max_length,
            computed=prefix.tokens,
            slot=sequence.slot,
            blocks=blocks,
            scope=scope,
        )
        self._draft_sequences[sequence] = draft_sequence
        return draft_sequence


def _advance(draft_sequence: Sequence, tokens: int, logits: int) -> Span:
    draft_sequence.computed += tokens
    return Span(draft_sequence, draft_sequence.computed - tokens, tokens, logits)
