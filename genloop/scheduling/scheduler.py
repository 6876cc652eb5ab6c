"""Continuous batching, first come first served."""

from collections import deque

from genloop.limits import Capacity
from genloop.scheduling.plan import NO_SLOT, Plan, Sequence, Span
from genloop.scheduling.pool import Pool


class Scheduler:
    """Plans steps so that every decoding sequence advances in each one.

    Prompts share a budget of tokens a step. When the cache fills, the youngest sequence gives up
    its blocks and is computed again later. The oldest always fits, so there is always progress.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.blocks = Pool(capacity.blocks)
        self.slots = Pool(capacity.max_streams)
        # Both are oldest first, and every running sequence is older than every waiting one.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def plan(self) -> Plan:
        """The next step. It has no spans when nothing can run until an `add` or a `release`."""
        plan = Plan()
        budget = self._capacity.prefill_tokens
        index = 0
        while index < len(self.running) or (budget and self._admit(plan)):
            sequence = self.running[index]
            index += 1
            gap = len(sequence.tokens) - sequence.computed
            if gap == 1 and sequence.computed:
                tokens = 1 if self._grow(sequence) else 0
            else:
                tokens = min(gap, budget)
                budget -= tokens
            if tokens:
                plan.spans.append(Span(sequence, sequence.computed, tokens, int(tokens == gap)))
        return plan

    def commit(self, span: Span, new_tokens: list[int]) -> None:
        """Record that `span` ran, and the tokens that were drawn from its logits."""
        span.sequence.computed = span.start + span.tokens
        span.sequence.tokens += new_tokens

    def stop(self, sequence: Sequence) -> None:
        """Run it no more and free its cache. It keeps its slot, which may hold unsent tokens."""
        if sequence.blocks:
            self.running.remove(sequence)
            self._free_cache(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def release(self, sequence: Sequence) -> None:
        """Free all that it holds."""
        self.stop(sequence)
        if sequence.slot != NO_SLOT:
            self.slots.give_back([sequence.slot])
            sequence.slot = NO_SLOT

    def _admit(self, plan: Plan) -> bool:
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        # Blocks for every known token, so that a prompt never stalls half computed.
        needed = -(-len(sequence.tokens) // self._capacity.block_size)
        if needed > self.blocks.free or (sequence.slot == NO_SLOT and not self.slots.free):
            return False
        if sequence.slot == NO_SLOT:
            [sequence.slot] = self.slots.take(1)
            plan.seated.append(sequence)
        sequence.blocks = self.blocks.take(needed)
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Make room for its newest token. False if it was itself the youngest, and had to wait."""
        if len(sequence.tokens) <= len(sequence.blocks) * self._capacity.block_size:
            return True
        if not self.blocks.free:
            youngest = self.running.pop()
            self._free_cache(youngest)
            self.waiting.appendleft(youngest)
            if youngest is sequence:
                return False
        sequence.blocks += self.blocks.take(1)
        return True

    def _free_cache(self, sequence: Sequence) -> None:
        self.blocks.give_back(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0
