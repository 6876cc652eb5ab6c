import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from genloop.limits import Capacity
from genloop.scheduling.plan import NO_SLOT, Sequence
from genloop.scheduling.scheduler import Scheduler


def capacity(context=16, streams=4, blocks=16, block_size=4, prefill=4):
    return Capacity(context, streams, blocks, block_size, prefill, vocabulary=100)


class SchedulerMachine(RuleBasedStateMachine):
    """Runs plans against a pretend cache. No two tokens are alike, so any mix-up shows."""

    @initialize(
        context=st.integers(2, 24),
        streams=st.integers(1, 5),
        block_size=st.sampled_from([1, 2, 4, 24]),
        spare_blocks=st.integers(0, 6),
        prefill=st.integers(1, 10),
    )
    def start(self, context, streams, block_size, spare_blocks, prefill):
        blocks = -(-context // block_size) + spare_blocks
        self.capacity = capacity(context, streams, blocks, block_size, prefill)
        self.scheduler = Scheduler(self.capacity)
        self.fresh = itertools.count()
        self.live, self.stopped = [], []
        self.cache, self.table = {}, {}

    @rule(data=st.data())
    def add(self, data):
        length = data.draw(st.integers(1, self.capacity.max_context - 1))
        self.live.append(Sequence(list(itertools.islice(self.fresh, length))))
        self.scheduler.add(self.live[-1])

    @rule(count=st.integers(1, 8))
    def steps(self, count):
        for _ in range(count):
            self.step()
            self.nothing_is_lost_or_shared()

    @precondition(lambda self: self.live or self.stopped)
    @rule(data=st.data())
    def release(self, data):
        sequence = data.draw(st.sampled_from(self.live + self.stopped))
        (self.live if sequence in self.live else self.stopped).remove(sequence)
        self.table.pop(sequence.slot, None)
        self.scheduler.release(sequence)

    def step(self):
        decoding = [s for s in self.live if 0 < s.computed == len(s.tokens) - 1]
        plan = self.scheduler.plan()
        for sequence in plan.seated:
            assert self.table.setdefault(sequence.slot, sequence) is sequence
        planned = [span.sequence for span in plan.spans]
        assert planned == [sequence for sequence in self.live if sequence in planned]
        # A prompt never stalls a decoding stream. Only preemption does, and never the oldest.
        assert all(sequence in planned or not sequence.blocks for sequence in decoding)
        if self.live and len(self.stopped) < self.capacity.max_streams:
            assert planned[0] is self.live[0]
        prefill = sum(span.tokens for span in plan.spans if span.sequence not in decoding)
        assert prefill <= self.capacity.prefill_tokens

        for sequence, start, tokens, logits in plan.spans:
            assert self.table[sequence.slot] is sequence
            assert (start, logits) == (sequence.computed, start + tokens == len(sequence.tokens))
            assert tokens > 0
            for position in range(start, start + tokens):
                self.cache[self.place(sequence, position)] = sequence.tokens[position]
        for span in plan.spans:
            sequence, end = span.sequence, span.start + span.tokens
            assert [self.cache[self.place(sequence, i)] for i in range(end)] == sequence.tokens[
                :end
            ]
            self.scheduler.commit(span, [next(self.fresh)] if span.logits else [])
            if len(sequence.tokens) == self.capacity.max_context:
                self.scheduler.stop(sequence)
                self.live.remove(sequence)
                self.stopped.append(sequence)

    def place(self, sequence, position):
        block, offset = divmod(position, self.capacity.block_size)
        return sequence.blocks[block], offset

    @invariant()
    def nothing_is_lost_or_shared(self):
        scheduler = self.scheduler
        assert [*scheduler.running, *scheduler.waiting] == self.live
        blocks = [block for sequence in scheduler.running for block in sequence.blocks]
        assert len(set(blocks)) == len(blocks) == self.capacity.blocks - scheduler.blocks.free
        slots = [s.slot for s in self.live + self.stopped if s.slot != NO_SLOT]
        assert len(set(slots)) == len(slots) == self.capacity.max_streams - scheduler.slots.free

    def teardown(self):
        """From any state, every sequence finishes and all is given back."""
        while hasattr(self, "live") and (self.live or self.stopped):
            while self.stopped:
                self.table.pop(self.stopped[-1].slot)
                self.scheduler.release(self.stopped.pop())
            self.step()
            self.nothing_is_lost_or_shared()


TestSchedulerMachine = SchedulerMachine.TestCase
TestSchedulerMachine.settings = settings(max_examples=300, stateful_step_count=40, deadline=None)


def run(scheduler, sequences):
    """One step, as (index, start, tokens, logits) for each span."""
    spans = scheduler.plan().spans
    for span in spans:
        scheduler.commit(span, [0] * span.logits)
    return [(sequences.index(span.sequence), *span[1:]) for span in spans]


def test_a_long_prompt_is_chunked_beside_a_decoding_stream():
    scheduler, sequences = Scheduler(capacity()), [Sequence([0]), Sequence([0] * 9)]
    for sequence in sequences:
        scheduler.add(sequence)
    assert [run(scheduler, sequences) for _ in range(3)] == [
        [(0, 0, 1, 1), (1, 0, 3, 0)],
        [(0, 1, 1, 1), (1, 3, 4, 0)],
        [(0, 2, 1, 1), (1, 7, 2, 1)],
    ]


def test_a_full_cache_preempts_the_youngest_which_later_resumes_in_its_slot():
    scheduler = Scheduler(capacity(context=8, blocks=2, prefill=8))
    sequences = [Sequence([0] * 4), Sequence([0] * 2)]
    for sequence in sequences:
        scheduler.add(sequence)
    assert run(scheduler, sequences) == [(0, 0, 4, 1), (1, 0, 2, 1)]
    assert run(scheduler, sequences) == [(0, 4, 1, 1)]
    scheduler.release(sequences[0])
    assert run(scheduler, sequences) == [(1, 0, 3, 1)]
    assert sequences[1].slot == 1
