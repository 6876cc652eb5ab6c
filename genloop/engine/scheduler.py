"""Continuous batching, first come first served."""

import functools
import itertools
from collections import deque
from collections.abc import Mapping

from genloop.engine import beam_scheduling
from genloop.engine.block_cache import NO_PREFIX, SHORTEST_REUSE, BlockCache
from genloop.engine.pool import Pool
from genloop.engine.schedule import NO_SLOT, Load, Schedule, Sequence, Span
from genloop.protocol.limits import Capacity

_ENCODER_BUDGET = 4096
"""A step admits no more requests once their encoders have this many tokens to read."""


class Scheduler:
    """Schedules steps so that every decoding sequence advances in each one.

    There are no prefill and decode phases: a prompt is simply a sequence with many tokens left to
    compute. Prompts share a budget of tokens in each step (chunked prefill). When the cache fills,
    the youngest sequence is preempted: it gives up its blocks and is computed again later. The
    oldest always fits, so there is always progress.

    A prompt that is scored needs a row of logits for each token. So it also shares the step's rows,
    and it skips only what it has scored already, whatever else the prefix cache holds.

    The beams of a search are admitted and preempted together. They share their common blocks.

    Every schedule must be run, in order. The next one can be made before this one's tokens are
    known, unless this one has drafts.
    """

    def __init__(
        self,
        capacity: Capacity,
        prefix_cache: bool = False,
        is_paged: bool = True,
        gives_every_position: bool = True,
    ) -> None:
        """The last two are as in `WorkerInfo`. They decide how scored prompts are chunked."""
        self._gives_every_position = gives_every_position
        self._is_paged = is_paged
        self._capacity = capacity
        self._prefix_cache = prefix_cache
        self.blocks = BlockCache(capacity.blocks, capacity.block_size)
        self.slots = Pool(capacity.max_streams)
        # Both are oldest first, and every running sequence is older than every waiting one.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()

    def add(self, sequence: Sequence, first: bool = False) -> None:
        """Queue a sequence. With `first`, it goes ahead of those that are already waiting."""
        if first:
            self.waiting.appendleft(sequence)
        else:
            self.waiting.append(sequence)

    def load(self) -> Load:
        chunked = [each for each in self.running if each.computed + 1 < len(each.tokens)]
        places = max(self._capacity.max_streams - len(self.running), 0)
        prompts = [*chunked, *itertools.islice(self.waiting, places)]
        tokens = sum(len(each.tokens) - each.computed for each in prompts)
        unfinished = sum(len(each.tokens) + each.pending < each.max_length for each in self.running)
        return Load(len(prompts), tokens, unfinished - len(chunked))

    def schedule(self, prompt_budget: int | None = None) -> Schedule:
        """Choose the next step. The schedule has no spans if nothing can run right now."""
        schedule = Schedule()
        whole_budget = self._capacity.prefill_tokens if prompt_budget is None else prompt_budget
        budget = whole_budget
        block_size = self._capacity.block_size
        prompts: list[Sequence] = []
        index = 0
        # Running sequences come first. Waiting ones are then admitted while the budget lasts.
        while index < len(self.running) or (budget and self._admit(schedule, prompts)):
            sequence = self.running[index]
            index += 1
            if sequence.beams:
                free_a_block = functools.partial(self._free_a_block, sequence, schedule)
                if not beam_scheduling.grow(sequence, schedule, self.blocks, free_a_block):
                    break
                budget -= beam_scheduling.add_spans(sequence, schedule, budget, prompts)
                continue
            start = sequence.computed
            length = len(sequence.tokens) + sequence.pending
            if length == sequence.max_length:
                continue
            if start and length == start + 1:  # It is decoding.
                if length > len(sequence.blocks) * block_size:
                    if not self._free_a_block(sequence, schedule):
                        break
                    sequence.blocks.append(self.blocks.take_one())
                tokens = 1
            elif budget:
                tokens = min(length - start, budget)
                if sequence.is_scoring:
                    later = sum(len(each.members) for each in self.running[index:])
                    tokens = self._score(sequence, tokens, schedule, later)
                budget -= tokens
                prompts.append(sequence)
            else:
                continue
            logits = int(start + tokens == length)
            schedule.spans.append(Span(sequence, start, tokens, logits))
            sequence.computed += tokens
            sequence.pending += logits
        schedule.prompt_tokens = whole_budget - budget
        # A step makes its copies before it computes, so only later steps may copy these blocks.
        for sequence in prompts:
            self._remember(sequence)
        return schedule

    def make_room(self, sequence: Sequence, wanted: int) -> int:
        """Return how many more tokens, up to `wanted`, can follow the sequence's scheduled span.

        This allocates blocks for them while any are free. It never preempts another sequence.
        """
        block_size = self._capacity.block_size
        count = min(wanted, sequence.max_length - len(sequence.tokens) - sequence.pending)
        room = len(sequence.blocks) * block_size - sequence.computed
        while room < count:
            if not self.blocks.free:
                return room
            sequence.blocks.append(self.blocks.take_one())
            room += block_size
        return count

    def add_steps(self, schedule: Schedule, steps: int) -> None:
        """Let each span that samples a token go on for up to this many more decode steps."""
        for sequence, _, _, logits in schedule.spans:
            count = self.make_room(sequence, steps) if logits else 0
            schedule.extra_steps.append(count)
            sequence.computed += count
            sequence.pending += count

    def add_drafts(self, schedule: Schedule, counts: Mapping[Sequence, int]) -> None:
        """Lengthen each sequence's span by its number of drafts."""
        for index, (sequence, start, tokens, logits) in enumerate(schedule.spans):
            count = counts.get(sequence)
            if count:
                schedule.spans[index] = Span(sequence, start, tokens + count, logits + count)
                schedule.has_drafts = True
                sequence.computed += count
                sequence.pending += count

    def reject(self, sequence: Sequence, drafts: int) -> None:
        """Take back the sequence's last drafts. Call this before `commit` for the same step."""
        sequence.computed -= drafts
        sequence.pending -= drafts

    def commit(self, sequence: Sequence, tokens: list[int]) -> None:
        """Append sampled tokens, which are the oldest of those that the sequence has pending."""
        sequence.tokens += tokens
        sequence.pending -= len(tokens)

    def release(self, sequence: Sequence) -> None:
        """Stop running the sequence, and free its blocks and its slot.

        Steps in flight may still write to them. That is harmless, because steps run in order.
        """
        if any(member.blocks for member in sequence.members):
            self.running.remove(sequence)
            self._free_cache(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence.slot != NO_SLOT:
            for member in sequence.members:
                self.slots.give_back([member.slot])
                member.slot = NO_SLOT

    def start_over(self) -> list[Sequence]:
        """Forget every block and slot, because the worker has been reset.

        Returns the sequences, oldest first, for the caller to add again. They keep their tokens,
        and expect none from the steps that were scheduled so far.
        """
        sequences = [*self.running, *self.waiting]
        self.blocks = BlockCache(self._capacity.blocks, self._capacity.block_size)
        self.slots = Pool(self._capacity.max_streams)
        self.running.clear()
        self.waiting.clear()
        for member in itertools.chain(*(sequence.members for sequence in sequences)):
            member.blocks, member.forked_block = [], None
            member.computed = member.pending = 0
            member.slot = NO_SLOT
        return sequences

    def _admit(self, schedule: Schedule, prompts: list[Sequence]) -> bool:
        """Start running the oldest waiting sequence if it can start now, and say whether it did."""
        if not self.waiting or schedule.encoder_tokens >= _ENCODER_BUDGET:
            return False
        members = self.waiting[0].members
        if schedule.scored and schedule.rows + len(members) > self._capacity.rows:
            return False
        sequence, *other_beams = (member for member in members if not member.is_idle)
        length = len(sequence.tokens) + sequence.pending
        lacks_slots = sequence.slot == NO_SLOT and self.slots.free < len(members)
        if length == sequence.max_length or lacks_slots:
            return False
        # The last token is always computed, since its logits are needed.
        most = sequence.scored if sequence.is_scoring else length - 1
        reusable = sequence.tokens[:most] if self._prefix_cache else []
        prefix = self.blocks.find(reusable, sequence.scope)
        # Allocate blocks for every known token, so that a prompt never stalls half computed.
        needed = -(-length // self._capacity.block_size)
        if not self.blocks.has_room(prefix, needed * (1 + len(other_beams))):
            return False
        # If a prompt in this step computes more of the same prefix, wait one step and reuse that.
        longer = prefix.tokens + SHORTEST_REUSE
        if self._prefix_cache and longer <= most:
            head = sequence.tokens[:longer]
            peers = (other for other in prompts if other.scope == sequence.scope)
            if any(other.computed >= longer and other.tokens[:longer] == head for other in peers):
                return False
        if sequence.slot == NO_SLOT:
            for member in members:
                [member.slot] = self.slots.take(1)
            schedule.admitted += members
            schedule.encoder_tokens += sequence.encoder_tokens
        sequence.blocks, copies = self.blocks.take(prefix, needed)
        for beam in other_beams:
            beam.blocks, _ = self.blocks.take(NO_PREFIX, needed)
        sequence.computed = prefix.tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = prefix.tokens
        schedule.reused_tokens += prefix.tokens
        schedule.copies += copies
        self.running.append(self.waiting.popleft())
        return True

    def _score(self, sequence: Sequence, tokens: int, schedule: Schedule, later: int) -> int:
        """Have the sequence's next span score its tokens, and return how long that span can be.

        `later` running sequences are yet to get their spans, and each may need a row.
        """
        if not self._gives_every_position:
            tokens = min(tokens, sequence.scored + 1 - sequence.computed)  # It goes like decoding.
        elif self._is_paged:  # Any other model may be unable to take a prompt in smaller chunks.
            free_rows = self._capacity.rows - schedule.rows - later
            rows = max(free_rows - self._rows_for_waiting(), 1)
            tokens = min(tokens, sequence.scored + rows - sequence.computed)
        count = min(sequence.computed + tokens, sequence.to_score) - sequence.scored
        if count > 0:
            schedule.scored[len(schedule.spans)] = count
            sequence.scored += count
        return tokens

    def _rows_for_waiting(self) -> int:
        """The rows to leave, so that ordinary requests can start while a long prompt is scored."""
        most = min(self._capacity.max_streams - len(self.running), self._capacity.rows // 4)
        ordinary = itertools.takewhile(lambda each: not each.is_scoring, self.waiting)
        return len([*itertools.islice(ordinary, most)])

    def _free_a_block(self, sequence: Sequence, schedule: Schedule) -> bool:
        """Preempt the youngest sequences until a block is free.

        Returns False if this sequence was itself preempted.
        """
        # Preempting a sequence frees nothing if it shares all of its blocks.
        while not self.blocks.free:
            youngest = self.running.pop()
            schedule.preemptions += 1
            self._free_cache(youngest)
            self.waiting.appendleft(youngest)
            if youngest is sequence:
                return False
        return True

    def _remember(self, sequence: Sequence) -> None:
        # A sequence that is too short to reuse, such as a health probe, would only evict others.
        if self._prefix_cache and sequence.computed >= SHORTEST_REUSE:
            computed = sequence.tokens[: sequence.computed]
            self.blocks.remember(sequence.blocks, computed, sequence.scope)

    def _free_cache(self, sequence: Sequence) -> None:
        if not sequence.beams:
            self._remember(sequence)
        for member in sequence.members:
            self.blocks.give_back(member.blocks)
            member.blocks, member.computed = [], 0
        # A search cannot fork until its beams are in the cache again, so it awaits no result.
        for beam in sequence.beams:
            beam.pending, beam.forked_block = 0, None
