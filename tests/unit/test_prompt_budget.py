import pytest

from genloop.engine.prompt_budget import PromptBudget
from genloop.engine.schedule import Load, Schedule, Sequence
from genloop.engine.scheduler import Scheduler
from genloop.protocol.limits import Capacity


def timed(goal_seconds=None):
    """A decode step takes 1/128 s, and so do 128 prompt tokens."""
    budget = PromptBudget(8192, goal_seconds)
    budget.note_result(Schedule(extra_steps=[1, 0]), 2 / 128)
    budget.note_result(Schedule(prompt_tokens=512), 4 / 128)
    return budget


@pytest.mark.parametrize(
    ("goal_seconds", "prompts", "decoding", "tokens"),
    [
        (None, 1, 0, 8192),
        (None, 1, 32, 1536),
        (None, 64, 32, 1536),
        (None, 192, 32, 4608),
        (None, 200, 2, 8192),
        (1 / 32, 1, 32, 512),
        (1e-6, 1, 32, 256),
    ],
)
def test_the_goal_stretches_with_the_load(goal_seconds, prompts, decoding, tokens):
    assert timed(goal_seconds).tokens(Load(prompts, 4000 * prompts, decoding)) == tokens


def test_a_burst_is_finished_in_one_step_if_that_is_not_much_longer():
    budget = timed()
    assert budget.tokens(Load(24, 24 * 100, decoding=40)) >= 24 * 100
    assert budget.tokens(Load(24, 24 * 110, decoding=40)) == 1536
    assert budget.tokens(Load(1, 2400, decoding=40)) == 1536


def test_short_prompts_and_drafts_teach_nothing():
    budget = timed()
    budget.note_result(Schedule(prompt_tokens=9), 1)
    budget.note_result(Schedule(has_drafts=True), 1)
    assert budget.tokens(Load(1, 4000, 32)) == 1536


def test_the_load_counts_only_prompts_that_have_a_place():
    scheduler = Scheduler(Capacity(512, 3, 6, 256, prefill_tokens=512, vocabulary=9))
    for length in (10, 400, 10, 10, 10):
        scheduler.add(Sequence([1] * length, max_length=512))
    assert scheduler.load() == Load(3, 420, decoding=0)
    assert scheduler.schedule(100).prompt_tokens == 100
    assert scheduler.load() == Load(2, 320, decoding=1)


def test_a_sequence_whose_last_token_is_scheduled_no_longer_counts_as_decoding():
    scheduler = Scheduler(Capacity(512, 3, 6, 256, prefill_tokens=512, vocabulary=9))
    for max_length in (11, 12):
        scheduler.add(Sequence([1] * 10, max_length))
    scheduler.schedule()
    assert scheduler.load() == Load(0, 0, decoding=1)
