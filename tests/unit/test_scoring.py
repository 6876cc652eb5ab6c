"""`prompt_logprobs`, `max_tokens: 0` and cached tokens, on the pretend network."""

import queue

import numpy as np
import pytest

from genloop.engine.schedule import Sequence
from genloop.engine.scheduler import Scheduler
from genloop.frontend import scores_budget
from genloop.protocol.errors import GenerationError, InvalidRequestError, OverloadedError
from genloop.protocol.limits import Capacity
from genloop.protocol.request import Structure
from tests.support.checkpoints import VOCABULARY
from tests.support.rig import chaotic


class Outputs:
    def __init__(self):
        self._events = queue.SimpleQueue()
        self.send = self.fail = self._events.put

    def is_cancelled(self):
        return False

    def all(self, n=1):
        """Each sequence's outputs."""
        outputs = [[] for _ in range(n)]
        while not all(each and each[-1].finish_reason for each in outputs):
            event = self._events.get(timeout=30)
            if isinstance(event, Exception):
                raise event
            outputs[event.index].append(event)
        return outputs


def ask(rig, prompt, **options):
    return rig.submit(prompt, Outputs(), **{"ignore_eos": True, "temperature": 0} | options)


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(10, 200, length).tolist()


def tokens_of(outputs):
    return [token for output in outputs for token in output.token_ids.tolist()]


def check_scores(outputs, prompt, top):
    first, *scores = [each for output in outputs for each in output.prompt_logprobs]
    assert first is None
    assert outputs[0].first_prompt_token.token_id == prompt[0]
    assert [each.token_id for each in scores] == prompt[1:]
    for position, score in enumerate(scores, 1):
        logits = chaotic(prompt[:position])
        expected = logits - np.log(np.exp(logits).sum())
        assert score.logprob == pytest.approx(expected[score.token_id], abs=1e-4)
        assert score.rank == 1 + (logits > logits[score.token_id]).sum()
        assert [each.token_id for each in score.top] == np.argsort(-logits)[:top].tolist()


@pytest.mark.parametrize("length", [1, 2, 8, 9, 10, 40])
def test_scores_cover_the_prompt_and_leave_the_output_as_it_was(rig, length):
    rig, prompt = rig(prefix_cache=True), prompt_of(length)
    [plain] = ask(rig, prompt, max_tokens=6).all()
    for streaming in (True, False):
        [scored] = ask(rig, prompt, max_tokens=6, prompt_logprobs=3, streaming=streaming).all()
        check_scores(scored, prompt, 3)
        assert tokens_of(scored) == tokens_of(plain)
        assert scored[-1].num_cached_tokens == 0
    [again] = ask(rig, prompt, max_tokens=6).all()
    assert plain[-1].num_cached_tokens == 0
    assert again[-1].num_cached_tokens == (36 if length == 40 else 0)


@pytest.mark.parametrize("speculate", [None, "ngram", chaotic])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_scores_survive_preemption_among_other_streams(rig, speculate, prefix_cache):
    rig = rig(blocks=18, prefix_cache=prefix_cache, speculate=speculate)
    prompts = [prompt_of(length, length) for length in (3, 4, 58, 5, 33, 20)]
    with rig.limited_to(0):
        sinks = [ask(rig, each, max_tokens=24, prompt_logprobs=1, n=2) for each in prompts[:1]]
        sinks += [ask(rig, each, max_tokens=24, prompt_logprobs=1) for each in prompts[1:]]
    for prompt, sink, n in zip(prompts, sinks, [2, 1, 1, 1, 1, 1], strict=True):
        for outputs in sink.all(n):
            check_scores(outputs, prompt, 1)
            tokens = tokens_of(outputs)
            assert tokens == [chaotic(prompt + tokens[:i]).argmax() for i in range(len(tokens))]
    assert rig.stats.preemptions


def test_a_lost_cache_neither_repeats_nor_skips_a_score(rig):
    def losing(history):
        if len(history) == 20 and not losses:
            losses.append(history)
            made.network.lost = True
        return chaotic(history)

    losses, prompt = [], prompt_of(50)
    made = rig(losing, prefix_cache=True)
    [outputs] = ask(made, prompt, max_tokens=2, prompt_logprobs=0).all()
    check_scores(outputs, prompt, 0)
    assert made.network.tokens > 51


def test_processors_grammars_and_biases_do_not_touch_the_prompt(rig):
    def flatten(logits, rows):
        seen.append(len(logits))
        return logits * 0

    seen, prompt = [], prompt_of(30)
    rig = rig(processors=[flatten])
    options = {"logit_bias": {prompt[3]: 50}, "repetition_penalty": 2, "prompt_logprobs": 2}
    [outputs] = ask(rig, prompt, max_tokens=0, **options).all()
    check_scores(outputs, prompt, 2)
    assert (tokens_of(outputs), outputs[-1].finish_reason, seen) == ([], "length", [])
    choice = Structure("choice", '["yes"]')
    [outputs] = ask(rig, prompt, structured_outputs=choice, ignore_eos=False, **options).all()
    check_scores(outputs, prompt, 2)
    assert "".join(output.text for output in outputs) == "yes"
    assert set(seen) == {1}


def test_max_tokens_0_returns_nothing_and_fills_the_prefix_cache(rig):
    rig, prompt = rig(prefix_cache=True), prompt_of(63)
    [[output]] = ask(rig, prompt, max_tokens=0, logprobs=1).all()
    assert (output.text, len(output.token_ids), output.logprobs) == ("", 0, [])
    assert (output.finish_reason, rig.stats.output_tokens) == ("length", 0)
    assert ask(rig, prompt).all()[0][-1].num_cached_tokens == 60


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_fail_only_their_request(rig, bad):
    broken, sound = prompt_of(12, 1), prompt_of(12, 2)
    rig = rig(lambda ids: np.full(VOCABULARY, bad) if ids == broken[:10] else chaotic(ids))
    sinks = [ask(rig, each, prompt_logprobs=0) for each in (broken, sound)]
    with pytest.raises(GenerationError, match="NaN or infinity"):
        sinks[0].all()
    check_scores(sinks[1].all()[0], sound, 0)


def test_scores_are_limited_for_one_request_and_for_all(rig, monkeypatch):
    monkeypatch.setattr(scores_budget, "MAX_REQUEST_ENTRIES", 100)
    monkeypatch.setattr(scores_budget, "MAX_TOTAL_ENTRIES", 150)
    rig, prompt = rig(), prompt_of(20)
    with pytest.raises(InvalidRequestError, match=r"120 entries.*the limit is 100"):
        ask(rig, prompt, prompt_logprobs=2, n=2)
    with rig.limited_to(0):
        first = ask(rig, prompt, prompt_logprobs=4)
        with pytest.raises(OverloadedError, match="reserved 100 entries"):
            ask(rig, prompt, prompt_logprobs=4)
    first.all()
    check_scores(ask(rig, prompt, prompt_logprobs=4).all()[0], prompt, 4)


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_a_step_never_has_more_rows_than_the_logits_buffer(seed, prefix_cache):
    """Each position is also scored once and in order, though prompts are preempted midway."""
    capacity = Capacity(1024, 160, 300, 4, 2048, VOCABULARY)
    scheduler, random = Scheduler(capacity, prefix_cache), np.random.default_rng(seed)
    unscored = {}
    for index in range(300):
        length = int(random.integers(2, 900 if index % 30 == 29 else 6))
        sequence = Sequence(prompt_of(length, index % 3), length + int(random.integers(1, 30)))
        sequence.to_score = length - 1 if length > 5 or index % 4 == 0 else 0
        unscored[sequence] = list(range(sequence.to_score))
        scheduler.add(sequence)
    while scheduler.running or scheduler.waiting:
        schedule = scheduler.schedule()
        assert schedule.spans
        assert schedule.rows <= capacity.rows
        for index, (sequence, start, tokens, logits) in enumerate(schedule.spans):
            count, end = schedule.scored.get(index, 0), start + tokens - logits
            assert unscored[sequence][:count] == list(range(end - count, end))
            assert count <= tokens - logits
            del unscored[sequence][:count]
            scheduler.commit(sequence, [5] * logits)
            if len(sequence.tokens) == sequence.max_length:
                scheduler.release(sequence)
    assert not any(unscored.values())


def test_an_ordinary_request_starts_while_a_long_prompt_is_scored():
    scheduler = Scheduler(Capacity(4096, 256, 64, 256, 8192, VOCABULARY))
    scored, ordinary = Sequence(prompt_of(4000), 4001, to_score=3999), Sequence([1, 2, 3], 9)
    scheduler.add(scored)
    assert scheduler.schedule().scored == {0: 256}
    scheduler.add(ordinary)
    schedule = scheduler.schedule()
    assert [(span.tokens, span.logits) for span in schedule.spans] == [(255, 0), (3, 1)]
