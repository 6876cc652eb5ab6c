"""The worker's rules and its choice of beams, against transformers' processors, on each device."""

from types import SimpleNamespace

import numpy as np
import pytest

from genloop.device.arrays import to_host
from genloop.device.choice import open_device
from genloop.protocol.sampling import SamplingParams, TimestampRules, TokenRules
from genloop.protocol.step import Batch, BeamSpan, Fork
from genloop.worker.beams import BeamChooser
from genloop.worker.step import Step
from genloop.worker.token_rules import RuleEnforcer
from genloop.worker.token_table import TokenTable

VOCABULARY, END_ID, FIRST_STAMP = 24, 8, 12


@pytest.fixture
def place(device):
    return open_device(0 if device == "cuda" else None)


def step_after(histories, place, beams=()):
    """A table that holds these sequences, and the step that decodes their next tokens."""
    table, slots = TokenTable(place, len(histories), 32), [*range(len(histories))]
    for slot, history in enumerate(histories):
        table.write(slot, history + [FIRST_STAMP + 9] * 3)  # What follows must not be read.
    ones = [1] * len(slots)
    batch = Batch(slots, [len(each) - 1 for each in histories], ones, ones, [[0]] * len(slots))
    batch.beams = list(beams)
    return table, Step.from_batch(batch)


def enforced(histories, logits, rules, place):
    table, step = step_after(histories, place)
    scores = place.adopt(logits.copy())
    RuleEnforcer(table, place)(scores, step.sample_rows, dict(enumerate(rules)))
    place.synchronize()
    return to_host(scores)


def processed(processor, history, logits):
    import torch

    return processor(torch.tensor([history]), torch.tensor(logits[None]))[0].numpy()


def test_repeated_ngrams(place):
    from transformers import NoRepeatNGramLogitsProcessor

    chance = np.random.default_rng(0)
    histories = [chance.integers(0, 3, size).tolist() for size in [*range(1, 25)] * 4]
    sizes = np.repeat([1, 2, 3, 5], 24).tolist()
    logits = chance.normal(size=(len(sizes), VOCABULARY)).astype(np.float32)
    got = enforced(histories, logits, [TokenRules(no_repeat_ngram_size=n) for n in sizes], place)
    for history, size, row, own in zip(histories, sizes, logits, got, strict=True):
        assert (own == processed(NoRepeatNGramLogitsProcessor(size), history, row)).all()


def test_timestamps_along_sampled_outputs(place):
    from transformers import WhisperTimeStampLogitsProcessor

    config = SimpleNamespace(
        no_timestamps_token_id=FIRST_STAMP - 1, eos_token_id=END_ID, max_initial_timestamp_index=2
    )
    stamps = TimestampRules(first_id=FIRST_STAMP, text_ids=END_ID, max_initial=2)
    chance = np.random.default_rng(0)
    histories = [[9] * (1 + row % 3) for row in range(30)]
    starts = [*map(len, histories)]
    rules = [
        TokenRules(text_start=start, suppressed=(FIRST_STAMP - 1,), timestamps=stamps)
        for start in starts
    ]
    for _ in range(10):
        logits = chance.normal(size=(30, VOCABULARY)).astype(np.float32) * 2
        logits[:, FIRST_STAMP:] -= 2
        got = enforced(histories, logits, rules, place)
        for history, start, row, own in zip(histories, starts, logits, got, strict=True):
            expected = processed(WhisperTimeStampLogitsProcessor(config, start), history, row)
            assert (own == expected).all()
            history.append(int(own.argmax()))


def test_a_forced_token_is_the_likeliest_choice_and_overrules_bans(place):
    logits = np.tile(np.arange(VOCABULARY, dtype=np.float32), (3, 1))
    rules = TokenRules(forced={1: (3, 7, 5)}, suppressed=(7,), suppressed_first=(2,), text_start=2)
    got = enforced([[0], [0, 0], [0, 0, 0]], logits, [rules] * 3, place)
    assert np.flatnonzero(got[0] == 0).tolist() == np.flatnonzero(got[0] > -np.inf).tolist() == [7]
    assert [np.flatnonzero(np.isinf(row)).tolist() for row in got[1:]] == [[2, 7], [7]]


def test_each_search_gets_its_own_best_candidates(place):
    """The first row is no beam. Two searches of different widths follow it."""
    beams = [BeamSpan(span, int(span > 2), -span / 3) for span in range(1, 6)]
    table, step = step_after([[1, 2]] * 6, place, beams)
    chooser = BeamChooser(table, place)
    for beam in beams:
        own = {"num_beams": 2 + beam.search, "end_ids": (END_ID,), "min_length": 3}
        chooser.add(beam.span, SamplingParams(**own))
    logits = np.random.default_rng(0).normal(size=(6, VOCABULARY)).astype(np.float32)
    logits[:, END_ID] = 9
    scores = place.adopt(logits.copy())
    chooser.normalize(scores, step)
    pending = chooser(scores, step)
    place.synchronize()
    assert (to_host(scores)[0] == logits[0]).all()

    totals = logits - np.logaddexp.reduce(logits, axis=1)[:, None] - np.arange(6)[:, None] / 3
    totals[:, END_ID] = -np.inf
    found = pending.by_span()
    for spans, width in (([1, 2], 2), ([3, 4, 5], 3)):
        own = [(score, span, token) for span in spans for token, score in found.get(span, [])]
        assert all(score == pytest.approx(totals[span, i], abs=1e-4) for score, span, i in own)
        best = np.sort(totals[spans].ravel())[::-1][:width]
        assert sorted((score for score, *_ in own), reverse=True)[:width] == pytest.approx(best)


def test_a_fork_copies_the_parents_tokens(place):
    table, _ = step_after([[1, 2, 3], [4, 5, 6], [7, 8, 9]], place)
    table.fork([Fork(0, 0, 3, 10), Fork(0, 2, 3, 11), Fork(1, 1, 3, 12)])
    place.synchronize()
    assert to_host(table.ids)[:, :4].tolist() == [[1, 2, 3, 10], [4, 5, 6, 12], [1, 2, 3, 11]]
