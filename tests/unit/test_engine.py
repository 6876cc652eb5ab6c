"""The engine on a pretend network, whose logits depend on all that its cache holds."""

import contextlib
import queue
import threading
import time

import numpy as np
import pytest

from genloop import GenerationError, InvalidRequestError, OverloadedError, UnavailableError
from genloop.device.host import HostDevice
from genloop.engine.breakdown import Breakdown
from genloop.engine.intake import Engine
from genloop.engine.loop import Policy
from genloop.engine.runner import Runner, runner_thread
from genloop.engine.stats import Stats
from genloop.errors import CacheLostError
from genloop.limits import Capacity
from genloop.request import Options, Request
from genloop.sampling import reference
from genloop.steps.paged import PagedStep
from genloop.text.tokenizer import Tokenizer
from genloop.wire.step import Spans
from tests.support.checkpoints import START_ID, VOCABULARY, byte_tokenizer

END_IDS = (2, 7)
TOKENIZER = Tokenizer(byte_tokenizer(), START_ID, END_IDS)
KEY = "k" * 16


class Network:
    def __init__(self, capacity, logits):
        self._capacity, self._logits = capacity, logits
        self._cache = np.zeros((capacity.blocks, capacity.block_size), int)
        self.steps = self.tokens = 0
        self.lost = False
        self.allowed = threading.Semaphore(10**9)

    def __call__(self, inputs):
        self.allowed.acquire()
        if self.lost:
            self.lost, self._cache[:] = False, 0
            raise CacheLostError("gone")
        for source, target, count in inputs.get("copies", ()):
            self._cache[target, :count] = self._cache[source, :count]
        spans = Spans.decode(inputs["spans"], len(inputs["input_ids"]), self._capacity)
        pieces = np.split(inputs["input_ids"], spans.offsets[1:-1])
        self.steps += 1
        self.tokens += len(inputs["input_ids"])
        rows = []
        for start, count, wanted, blocks, ids in zip(*spans, pieces, strict=True):
            block, offset = np.divmod(np.arange(start + count), self._capacity.block_size)
            self._cache[blocks[block[start:]], offset[start:]] = ids
            rows += [self._logits(self._cache[blocks[block], offset].tolist())] * wanted
        return {"logits": np.array(rows, np.float32).reshape(-1, VOCABULARY)}


def chaotic(history):
    return np.random.default_rng(history).normal(size=VOCABULARY)


def reciting(*script):
    """Logits that make a one-token prompt continue with these texts and ids."""
    ids = [
        i for part in script for i in (TOKENIZER.encode(part) if isinstance(part, str) else [part])
    ]
    return lambda history: np.eye(VOCABULARY)[ids[(len(history) - 1) % len(ids)]] * 99


class Recorder:
    def __init__(self):
        self.events = queue.SimpleQueue()
        self.may_send = threading.Event()
        self.may_send.set()
        self.cancelled = self.ended = False

    def send(self, output):
        assert not self.ended
        self.may_send.wait()
        self.ended = output.finish_reason is not None
        self.events.put((output.text, output.token_ids.tolist(), output.finish_reason))

    def fail(self, error):
        assert not self.ended
        self.ended = True
        self.events.put(error)

    def is_cancelled(self):
        assert not self.ended
        return self.cancelled

    def outputs(self):
        outputs = []
        while not outputs or not outputs[-1][2]:
            outputs.append(self.events.get(timeout=30))
            if isinstance(outputs[-1], Exception):
                raise outputs[-1]
        return outputs

    def result(self):
        texts, ids, reasons = zip(*self.outputs(), strict=True)
        return "".join(texts), [i for part in ids for i in part], reasons[-1]


class Rig:
    def __init__(
        self,
        logits,
        context=64,
        streams=4,
        blocks=64,
        queue=64,
        tokenizer=TOKENIZER,
        size=4,
        inline=False,
        **modes,
    ):
        capacity, device = Capacity(context, streams, blocks, size, 8, VOCABULARY), HostDevice()
        self.network = Network(capacity, logits)
        self.stats = Stats()
        step = PagedStep(self.network, capacity)
        runner = Runner(
            step,
            device,
            reference.sampler,
            runner_thread(device),
            Breakdown(),
            self.stats,
            inline=inline,
            step_is_queued=inline,
        )
        self.engine = Engine(runner, tokenizer, Policy(max_queue=queue, **modes))

    def submit(self, prompt="a", sink=None, streaming=True, echo=False, key=None, **options):
        sink = sink or Recorder()
        self.engine.submit([Request(prompt, Options(**options), streaming, echo, key)], sink)
        return sink

    @contextlib.contextmanager
    def limited_to(self, steps):
        self.network.allowed = allowed = threading.Semaphore(steps)
        try:
            yield
        finally:
            self.network.allowed = threading.Semaphore(10**9)
            allowed.release()


@pytest.fixture(
    params=[{}, {"look_ahead": True}, {"look_ahead": True, "inline": True}],
    ids=["in turn", "looking ahead", "inline"],
)
def rig(request, caplog):
    rigs = []

    def make(logits=chaotic, **limits):
        rigs.append(Rig(logits, **request.param | limits))
        return rigs[-1]

    yield make
    for made in rigs:
        made.engine.close()
    assert "AssertionError" not in "".join(str(r.exc_info) for r in caplog.get_records("call"))


@pytest.mark.parametrize(
    ("script", "options", "text", "count", "reason"),
    [
        (["ok", 7, "x"], {}, "ok", 3, "stop"),
        (["ok", 2, "x"], {}, "ok", 3, "stop"),
        (["ok", 7], {"max_tokens": 3}, "ok", 3, "stop"),
        (["ok", 7, "x"], {"ignore_eos": True, "max_tokens": 4}, "ok(x", 4, "length"),
        (["okENDx"], {"stop": ("END",)}, "ok", 5, "stop"),
        (["okENDx"], {"stop": ("END",), "max_tokens": 5}, "ok", 5, "stop"),
        (["okENDx"], {"stop": ("END",), "max_tokens": 4}, "okEN", 4, "length"),
        (["okEN", 7], {"stop": ("END",)}, "okEN", 5, "stop"),
        (["okENDx"], {"stop": ("END",), "include_stop_str_in_output": True}, "okEND", 5, "stop"),
        (["a.b.c"], {"stop": (".",), "min_tokens": 2}, "a.b", 4, "stop"),
        (["a🦩語b"], {"stop": ("語",)}, "a🦩", 8, "stop"),
        (["a🦩"], {"max_tokens": 3}, "a\ufffd", 3, "length"),
        (["ok", 0, "x"], {"stop_token_ids": (0,), "ignore_eos": True}, "ok", 3, "stop"),
        (["ok", 0], {"stop_token_ids": (0,), "include_stop_str_in_output": True}, "ok!", 3, "stop"),
        (["a", START_ID, "b"], {"max_tokens": 3}, "ab", 3, "length"),
        (
            ["a", START_ID, "b"],
            {"max_tokens": 3, "skip_special_tokens": False},
            "a<s>b",
            3,
            "length",
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("streaming", [True, False])
def test_endings(rig, script, options, text, count, reason, streaming):
    got_text, ids, got_reason = (
        rig(reciting(*script)).submit(streaming=streaming, **options).result()
    )
    assert (got_text, len(ids), got_reason) == (text, count, reason)


def test_an_end_token_that_comes_first_gives_one_empty_final_response(rig):
    assert rig(reciting(7)).submit().outputs() == [("", [7], "stop")]


def test_min_tokens_bans_every_end_id_until_it_is_reached(rig):
    logits = np.zeros(VOCABULARY)
    logits[[7, 2, 9, 40]] = [4, 3, 2, 1]
    sink = rig(lambda _: logits).submit(temperature=0, min_tokens=3, stop_token_ids=(9,))
    assert sink.result()[1:] == ([40, 40, 40, 7], "stop")


def test_without_streaming_there_is_one_response_which_can_echo_the_prompt(rig):
    sink = rig(reciting("bc")).submit("a", streaming=False, echo=True, max_tokens=2)
    assert sink.outputs() == [("abc", TOKENIZER.encode("bc"), "length")]


def test_prompts_at_the_edge_of_the_context(rig):
    edge = rig(context=16)
    neighbour = edge.submit(max_tokens=10, ignore_eos=True)
    _, ids, reason = edge.submit([9] * 15, max_tokens=10, ignore_eos=True).result()
    assert (len(ids), reason) == (1, "length")
    for length in (16, 17):
        with pytest.raises(InvalidRequestError, match=f"input_ids has {length} tokens.* is 15 "):
            edge.submit([9] * length, max_tokens=10)
    with pytest.raises(InvalidRequestError, match="text_input has 1000000 characters"):
        edge.submit("x" * 10**6).result()
    assert len(neighbour.result()[1]) == 10


def test_an_empty_prompt_begins_from_the_start_token_or_is_refused(rig):
    results = [rig().submit(prompt, seed=1).result() for prompt in ("", [], [START_ID])]
    assert results[0] == results[1] == results[2]
    with pytest.raises(InvalidRequestError, match="text_input is empty"):
        rig(tokenizer=Tokenizer(byte_tokenizer(), None, ())).submit("")


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_ids_outside_the_vocabulary_are_refused(rig, token):
    with pytest.raises(InvalidRequestError, match=f"input_ids holds the token id {token}.* 259"):
        rig().submit([1, token])
    with pytest.raises(InvalidRequestError, match=f"stop_token_ids holds the token id {token}"):
        rig().submit(stop_token_ids=(token,))


def test_a_cache_that_fills_changes_no_token(rig):
    cases = [
        {"prompt": [i] * (1 + 3 * i), "seed": i, "max_tokens": 30, "frequency_penalty": 1.0}
        for i in range(10)
    ]
    roomy, tight = rig(), rig(blocks=16)
    alone = [roomy.submit(**case).result() for case in cases]
    with tight.limited_to(0):
        sinks = [tight.submit(**case) for case in cases]
    assert [sink.result() for sink in sinks] == alone
    assert tight.network.tokens > roomy.network.tokens  # Some were preempted and computed again.


@pytest.mark.parametrize(("size", "blocks"), [(4, 100), (4, 16), (24, 12), (24, 4), (64, 4)])
def test_shared_prefixes_are_computed_once_and_change_no_token(rig, size, blocks):
    cases = [
        {"prompt": [*range(40), *[i] * (i % 4)], "seed": i, "max_tokens": 9} for i in range(12)
    ]
    plain, cached = rig(), rig(prefix_cache=True, size=size, blocks=blocks)
    alone = [plain.submit(**case).result() for case in cases]
    with cached.limited_to(0):
        sinks = [cached.submit(**case) for case in cases]
    assert [sink.result() for sink in sinks] == alone
    assert cached.network.tokens < plain.network.tokens - 11 * 32


@pytest.mark.parametrize("size", [4, 24, 64])
def test_a_chats_earlier_turns_are_not_computed_again(rig, size):
    plain, cached, history = rig(), rig(prefix_cache=True, size=size), [9] * 10
    for _ in range(3):
        options = {"seed": 1, "max_tokens": 14, "ignore_eos": True}
        result = cached.submit(history, **options).result()
        assert result == plain.submit(history, **options).result()
        history = [*history, *result[1], 5, 6]
    assert cached.network.tokens <= len(history) + (3 * 16 if size < 64 else 0)


def test_streams_are_computed_again_when_the_cache_is_lost(rig):
    engine = rig(prefix_cache=True)
    cases = [{"prompt": [1] * 30, "seed": i, "ignore_eos": True} for i in range(3)]
    alone = [engine.submit(**case).result() for case in cases]
    steps = engine.network.steps
    with engine.limited_to(6):
        sinks = [engine.submit(**case) for case in cases]
        while engine.network.steps < steps + 6:
            time.sleep(0.01)
        engine.network.lost = True
    assert [sink.result() for sink in sinks] == alone
    assert not engine.network.lost


def test_what_a_failed_step_should_have_cached_is_not_reused(rig):
    engine = rig(prefix_cache=True, size=64)
    working, engine.network._cache = engine.network._cache, None
    with pytest.raises(GenerationError):
        engine.submit([3] * 30).result()
    engine.network._cache = working
    assert engine.submit([3] * 30, seed=1).result() == rig().submit([3] * 30, seed=1).result()


def test_unseeded_requests_differ(rig):
    engine = rig()
    assert engine.submit(ignore_eos=True).result() != engine.submit(ignore_eos=True).result()


def test_nan_logits_fail_only_their_own_request(rig):
    engine = rig(lambda ids: chaotic(ids) * (np.nan if ids[0] == 0 and len(ids) == 4 else 1))
    alone = engine.submit(seed=1).result()
    with engine.limited_to(0):
        bad, good = engine.submit([0], ignore_eos=True), engine.submit(seed=1)
    assert good.result() == alone
    with pytest.raises(GenerationError, match="NaN"):
        bad.result()


def test_a_failed_step_fails_its_requests_and_the_engine_carries_on(rig):
    engine = rig(lambda ids: chaotic(ids) if ids[0] else 1 / 0, streams=1)
    bad, queued = engine.submit([0]), engine.submit([1], ignore_eos=True)
    with pytest.raises(GenerationError, match="division by zero"):
        bad.result()
    assert len(queued.result()[1]) == 16


def test_a_step_that_hangs_fails_only_its_own_requests_and_leaves_no_trace(rig):
    engine = rig(streams=1, step_timeout=0.3, inline=False, prefix_cache=True)
    alone = rig().submit([2] * 20, seed=1).result()
    with engine.limited_to(2):
        stuck, queued = engine.submit(ignore_eos=True), engine.submit([2] * 20, seed=1)
        with pytest.raises(GenerationError, match=r"did not end within 0\.3 s"):
            stuck.result()
    assert queued.result() == alone


def test_a_request_that_waits_too_long_is_turned_away(rig):
    engine = rig(streams=1, queue_timeout=0.2)
    with engine.limited_to(1):
        running, queued = (engine.submit(ignore_eos=True) for _ in range(2))
        time.sleep(0.3)
    with pytest.raises(OverloadedError, match=r"waited for 0\.2 s"):
        queued.result()
    assert len(running.result()[1]) == 16


def test_a_large_prompt_holds_its_place_and_up_no_one_while_it_is_tokenized(rig):
    class Slow(Tokenizer):
        def encode(self, text, **more):
            if len(text) > 9000:
                assert go_on.wait(30)
            return super().encode(text[:3], **more)

    go_on = threading.Event()
    engine = rig(context=256, streams=1, queue=1, tokenizer=Slow(byte_tokenizer(), None, ()))
    large = engine.submit("x" * 10000, key=KEY, max_tokens=250)
    assert engine.submit().result()[2] == "length"
    with pytest.raises(OverloadedError):
        engine.submit("x" * 10000, n=2)
    engine.engine.cancel(KEY)
    go_on.set()
    assert large.result()[2] == "cancelled"
    with pytest.raises(InvalidRequestError, match="characters"):
        engine.submit("x" * 10**6).result()


def test_a_probe_is_answered_past_a_full_queue_and_a_long_prompt_but_not_without_a_step(rig):
    engine, probe = rig(streams=1, queue=1), Recorder()
    with engine.limited_to(0):
        sinks = [engine.submit([1] * 60) for _ in range(2)]
        engine.engine.probe(probe)
        time.sleep(0.1)
        assert not probe.ended
        engine.network.allowed.release(2)
        assert probe.result()
        assert all(sink.events.empty() for sink in sinks)


def test_the_queue_is_bounded(rig):
    engine = rig(streams=2, queue=3)
    with engine.limited_to(0):
        sinks = [engine.submit(ignore_eos=True) for _ in range(5)]
        with pytest.raises(OverloadedError, match="5 requests"):
            engine.submit()
    assert [len(sink.result()[1]) for sink in sinks] == [16] * 5
    assert engine.submit(ignore_eos=True).result()[2] == "length"


@pytest.mark.parametrize("in_band", [True, False])
@pytest.mark.parametrize("streaming", [True, False])
def test_cancelling_ends_running_and_queued_requests_and_frees_the_slot(rig, in_band, streaming):
    engine = rig(streams=1)
    with engine.limited_to(2):
        sinks = [engine.submit(streaming=streaming, key=KEY, ignore_eos=True) for _ in range(2)]
        bystander = engine.submit(key="b" * 16, max_tokens=5, ignore_eos=True)
        for sink in sinks:
            sink.cancelled = not in_band
        if in_band:
            engine.engine.cancel(KEY)
        assert [sink.result()[2] for sink in sinks] == ["cancelled"] * 2
    assert bystander.result()[2] == "length"
    assert engine.network.steps <= 4 + 2 + 5


def test_a_lagging_sender_merges_tokens_and_its_slot_is_not_reused_under_it(rig):
    engine = rig(streams=1)
    alone = engine.submit(seed=1, ignore_eos=True).result()
    slow = Recorder()
    slow.may_send.clear()
    engine.submit(sink=slow, seed=1, ignore_eos=True)
    follower = engine.submit([5] * 30, max_tokens=1)
    while engine.network.steps < 32:
        time.sleep(0.01)
    time.sleep(0.1)
    assert engine.network.steps == 32
    slow.may_send.set()
    outputs = slow.outputs()
    assert len(outputs) <= 2
    assert [i for _, ids, _ in outputs for i in ids] == alone[1]
    assert len(follower.result()[1]) == 1


def test_a_first_token_goes_ahead_of_other_streams_waiting_tokens(rig):
    engine, order = rig(look_ahead=False), queue.SimpleQueue()
    gate = threading.Semaphore(0)

    class Gated(Recorder):
        def send(self, output):
            order.put(self)
            gate.acquire()
            super().send(output)

    def step_and_settle():
        engine.network.allowed.release()
        time.sleep(0.2)

    with engine.limited_to(0):
        old = engine.submit(sink=Gated(), ignore_eos=True)
        step_and_settle()  # The sender is now stuck in the old stream's first token.
        new = engine.submit(sink=Gated(), ignore_eos=True)
        step_and_settle()  # The old stream alone: its plan was made before the new one came.
        step_and_settle()
        gate.release(100)
        assert [order.get(timeout=30) for _ in range(3)] == [old, new, old]


def test_a_sink_that_breaks_harms_no_other(rig):
    class Broken(Recorder):
        def send(self, output):
            raise OSError("gone")

    engine = rig(streams=1)
    engine.submit(sink=Broken(), ignore_eos=True)
    good = engine.submit(ignore_eos=True)
    assert len(good.result()[1]) == 16


def test_closing_ends_open_requests():
    engine = Rig(chaotic, context=10**5, blocks=10**5)
    sink = engine.submit(max_tokens=10**5, ignore_eos=True)
    engine.engine.close()
    with pytest.raises(UnavailableError, match="shutting down"):
        sink.result()
    with pytest.raises(UnavailableError, match="shutting down"):
        engine.submit()
