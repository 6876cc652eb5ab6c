import pytest

from genloop.engine.bursts import BurstGatherer
from genloop.engine.schedule import Load, Schedule

DECODE = Schedule()
SEVERAL_DECODES = Schedule(extra_steps=[3])
CHUNK = Schedule(prompt_tokens=1024)
LAST_CHUNK = Schedule(prompt_tokens=100, finishes_prompts=True)


def holds(running, waiting, decoding=8):
    """For each step in turn, whether the prompts that are waiting then are held back."""
    bursts = BurstGatherer()
    steps = zip(running, waiting, strict=True)
    return [bursts.holds(Load(count, 100 * count, decoding), step) for step, count in steps]


def test_a_lone_prompt_starts_at_once():
    assert holds([DECODE] * 3, waiting=[0, 1, 1]) == [False, False, False]


def test_a_burst_is_held_until_it_stops_growing():
    assert holds([DECODE] * 3, waiting=[2, 3, 3]) == [True, True, False]


def test_a_burst_that_goes_on_growing_is_held_for_four_steps():
    assert holds([DECODE] * 5, waiting=[2, 4, 6, 8, 10]) == [True, True, True, True, False]


def test_prompts_that_come_during_a_prompt_step_are_awaited():
    assert holds([LAST_CHUNK, DECODE, DECODE], waiting=[1, 9, 9]) == [True, True, False]


def test_a_small_model_holds_prompts_for_one_plan_at_most():
    assert holds([SEVERAL_DECODES], waiting=[9]) == [False]
    assert holds([LAST_CHUNK, SEVERAL_DECODES], waiting=[1, 9]) == [True, False]


def test_a_backlog_is_not_held():
    assert holds([CHUNK] * 2, waiting=[5, 9]) == [False, False]


@pytest.mark.parametrize(("running", "decoding"), [(None, 8), (LAST_CHUNK, 0), (DECODE, 0)])
def test_nothing_is_held_if_the_device_would_idle(running, decoding):
    assert holds([running], waiting=[9], decoding=decoding) == [False]
