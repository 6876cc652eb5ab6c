"""Beam search in the engine, on a network whose logits depend on all that its cache holds."""

import queue

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genloop.engine.beam_search import BeamSearch, Candidate, Hypothesis
from genloop.protocol.errors import GenerationError, InvalidRequestError
from genloop.protocol.request import Options, Request
from tests.support.checkpoints import VOCABULARY
from tests.support.rig import END_IDS, KEY, Rig, chaotic


def peaked(history):
    """Only a few tokens are likely, so beams part, agree and end often."""
    logits = np.full(VOCABULARY, -30.0)
    logits[[*END_IDS, 40, 41, 42, 43, 44]] = chaotic(history)[:7] * 2 - [3, 3, 0, 0, 0, 0, 0]
    return logits


def searched(prompt, num_beams, max_tokens, length_penalty=1.0, early_stopping=False, n=1):
    """The same search with no cache, no batch and every candidate."""
    search = BeamSearch(num_beams, END_IDS, max_tokens, length_penalty, early_stopping)
    beams = [Hypothesis()]
    while beams:
        candidates = []
        for beam in beams:
            logits = peaked([*prompt, *beam.tokens])
            scores = beam.score + logits - np.logaddexp.reduce(logits)
            likely = np.flatnonzero(logits > -30).tolist()
            candidates += [Candidate(0, beam.extended(i, scores[i], 0)) for i in likely]
        beams = [each.hypothesis for each in search.step(candidates)]
    return [list(each.tokens) for each in search.finished[:n]]


class Outputs:
    """A sink for a request of several sequences."""

    def __init__(self, count):
        self._events, self._count = queue.SimpleQueue(), count
        self.send = self.fail = self._events.put
        self.chunks = []

    def is_cancelled(self):
        return False

    def tokens(self):
        tokens, open_count = [[] for _ in range(self._count)], self._count
        while open_count:
            output = self._events.get(timeout=30)
            if isinstance(output, Exception):
                raise output
            self.chunks.append(output)
            tokens[output.index] += output.token_ids.tolist()
            open_count -= output.finish_reason is not None
        return tokens


def submit(rig, prompt, **options):
    sink = Outputs(options.get("n", 1))
    rig.engine.submit([Request(prompt, Options(**options), True, cancel_key=KEY)], sink)
    return sink


searches = st.fixed_dictionaries(
    {
        "num_beams": st.integers(2, 4),
        "max_tokens": st.integers(1, 20),
        "length_penalty": st.sampled_from([0.0, 1.0, 2.0]),
        "early_stopping": st.sampled_from([True, False, "never"]),
        "n": st.integers(1, 2),
    }
)
prompts = st.lists(st.integers(40, 41), min_size=1, max_size=28)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(prompts, searches), min_size=1, max_size=4),
    st.sampled_from([48, 200]),
    st.booleans(),
    st.sampled_from([{}, {"runs_ahead": True, "max_steps": 3}, {"speculate": "ngram"}]),
)
def test_searches_share_a_batch_and_a_small_cache(requests, blocks, prefix_cache, mode):
    rig = Rig(peaked, streams=12, blocks=blocks, prefix_cache=prefix_cache, **mode)
    try:
        plain = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
        alone = submit(rig, [44], **plain).tokens()
        sinks = [(submit(rig, [44], **plain), submit(rig, p, **own)) for p, own in requests]
        for (other, sink), (prompt, options) in zip(sinks, requests, strict=True):
            assert sink.tokens() == searched(prompt, **options)
            assert other.tokens() == alone
    finally:
        rig.close()


@pytest.fixture
def rig():
    rig = Rig(peaked, streams=8, blocks=24)
    yield rig
    rig.close()


LONG = {"num_beams": 3, "max_tokens": 24, "early_stopping": "never", "length_penalty": 2.0}


def test_a_search_that_is_preempted_ends_as_it_would_have(rig):
    with rig.limited_to(0):
        others = [submit(rig, [44, i], max_tokens=30, ignore_eos=True) for i in range(3)]
        sink = submit(rig, [40] * 8, **LONG)
    assert sink.tokens() == searched([40] * 8, **LONG)
    assert [len(other.tokens()[0]) for other in others] == [30] * 3
    assert rig.stats.preemptions


def test_a_search_outlives_the_loss_of_the_cache(rig):
    def losing_once(history):
        rig.network.lost |= len(history) == 6 and not losses and not losses.append(1)
        return peaked(history)

    losses, rig.network._logits = [], losing_once
    assert submit(rig, [40], **LONG).tokens() == searched([40], **LONG)
    assert losses


def test_beams_compute_and_hold_their_prompt_once():
    rig = Rig(peaked, streams=4, blocks=64)
    try:
        with rig.limited_to(100):
            submit(rig, [40] * 40, num_beams=4, max_tokens=3, ignore_eos=True).tokens()
        assert rig.network.tokens == 40 + 2 * 4
        assert rig.network._cache.any(axis=1).sum() <= 10 + 2 * 4
    finally:
        rig.close()


def test_a_stream_gets_agreed_tokens_before_the_end(rig):
    sink = submit(rig, [40], **LONG | {"ignore_eos": True})
    with rig.limited_to(20):
        first = sink._events.get(timeout=30)
    assert not first.finish_reason
    assert len(first.token_ids) + len(sink.tokens()[0]) == 24


def test_logprobs_add_up_to_each_hypothesis_score(rig):
    sink = submit(rig, [41], num_beams=3, n=2, logprobs=0, length_penalty=0)
    for index, tokens in enumerate(sink.tokens()):
        rows = [peaked([41, *tokens[:i]]) for i in range(len(tokens))]
        expected = [row[i] - np.logaddexp.reduce(row) for row, i in zip(rows, tokens, strict=True)]
        got = [each for chunk in sink.chunks if chunk.index == index for each in chunk.logprobs]
        assert [each.logprob for each in got] == pytest.approx(expected, abs=1e-4)
        assert [each.rank for each in got] == [
            1 + (row > row[i]).sum() for row, i in zip(rows, tokens, strict=True)
        ]


def test_a_cancelled_search_frees_every_slot_and_block(rig):
    for _ in range(4):
        with rig.limited_to(3):
            sink = submit(rig, [40], num_beams=8, n=2, max_tokens=10, ignore_eos=True)
            rig.engine.cancel(KEY)
            sink.tokens()
        assert sink.chunks[-1].finish_reason == "cancelled"
    assert submit(rig, [40], num_beams=8, max_tokens=4).tokens()


def test_logits_that_are_not_finite_fail_every_output(rig):
    rig.network._logits = lambda history: peaked(history) * (np.nan if len(history) > 2 else 1)
    with pytest.raises(GenerationError, match="NaN"):
        submit(rig, [40], num_beams=2, n=2, ignore_eos=True).tokens()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([40], {"num_beams": 9}, "num_beams cannot be 9, because each takes one of the 8 max"),
        ([40] * 12, {"num_beams": 8}, "the cache cannot hold this prompt for each of them"),
        ([40], {"num_beams": 2, "n": 3}, "n = 3 cannot go with num_beams = 2"),
        ([40], {"num_beams": 2, "logprobs": 1}, "logprobs above 0 cannot go with"),
        ([40], {"num_beams": 33}, "num_beams must be from 1 to 32"),
    ],
)
def test_refusals(rig, prompt, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        submit(rig, prompt, **options)


def test_a_recurrent_model_cannot_fork():
    rig = Rig(peaked, is_recurrent=True)
    try:
        with pytest.raises(InvalidRequestError, match="recurrent state"):
            submit(rig, [40], num_beams=2)
    finally:
        rig.close()
