"""The engine's side of a reply that lags, with the test in the worker's place."""

import time

import pytest

from genloop.engine.core import EngineCore
from genloop.engine.pacing import Pacer
from genloop.engine.schedule import Schedule
from genloop.engine.stats import Stats
from genloop.protocol.errors import Failure
from genloop.protocol.limits import Capacity
from genloop.protocol.messages import Abort, Add, GrammarRequest
from genloop.protocol.request import Structure
from genloop.protocol.sampling import SamplingParams
from genloop.protocol.settings import Settings
from genloop.protocol.step import StepReply, StepResult, WorkerInfo

END = 9
PROMPT = [1] * 20
GRAMMAR = GrammarRequest(7, Structure("regex", "a+"))
ONE_STREAM = Capacity(64, 1, 16, 4, 32, 10)


class Driver:
    def __init__(self, capacity=ONE_STREAM, max_steps=4):
        self.stats = Stats()
        worker = WorkerInfo(capacity=capacity, runs_ahead=True, max_steps=max_steps)
        self.core = EngineCore(worker, Settings(), None, self.stats)

    def add(self, sequence_id, prompt=PROMPT, grammar=None):
        params = SamplingParams(prompt_length=len(prompt), end_ids=(END,))
        self.core.receive(Add(sequence_id, prompt, 60, params, grammar, time.perf_counter()))

    def call(self, tokens=None, **reply):
        """Makes the next plan and answers it. A step takes a tenth of a millisecond."""
        plan = self.core.next_plan(self.core.awaits_grammars)
        assert (plan.fetch is None) == (tokens is None)
        result = tokens and StepResult(number=plan.fetch, tokens=[tokens], seconds=1e-4)
        self.core.on_reply(plan, StepReply(result=result, **reply))
        return plan

    def updates(self):
        return [update[:4] for update in self.core.take_outputs().updates]


@pytest.fixture
def driver():
    return Driver()


def test_the_first_token_is_fetched_at_once_and_later_results_a_plan_late(driver):
    driver.add(0)
    plans = [driver.call([2]), driver.call(), driver.call([3]), driver.call([4])]
    assert [(plan.number, plan.fetch) for plan in plans] == [(0, 0), (1, None), (2, 1), (3, 2)]
    assert [plan.batch.starts for plan in plans] == [[0], [20], [21], [22]]
    # Only once a step has been timed are more added to a plan.
    assert [plan.extra_steps for plan in plans] == [[], [], [], [3]]
    assert [len(plan.new_sequences) for plan in plans] == [1, 0, 0, 0]


def test_a_burst_that_arrives_over_several_plans_pauses_a_stream_twice():
    driver = Driver(Capacity(64, 8, 128, 4, 512, 10), max_steps=1)
    core = driver.core
    spans, admitted = {}, []
    for sequence_id in range(5):
        if sequence_id < 4:
            driver.add(sequence_id, [sequence_id] * 20)
        plan = core.next_plan()
        spans[plan.number] = len(plan.batch.slots)
        admitted.append(len(plan.new_sequences))
        result = None
        if plan.fetch is not None:
            result = StepResult(number=plan.fetch, tokens=[[2]] * spans[plan.fetch])
        core.on_reply(plan, StepReply(result=result))
    assert admitted == [1, 1, 0, 0, 2]
    assert [*spans.values()] == [1, 2, 2, 2, 4]


def test_tokens_past_an_end_id_are_neither_sent_counted_nor_cached(driver):
    driver.add(0)
    for tokens in ([2], None, [3], [4], [5, END, 6, 7]):
        driver.call(tokens)
    assert driver.updates()[-1] == (0, [5, END], "stop", None)
    last = driver.call([8, 8, 8, 8])
    assert (last.batch, last.released_slots, driver.updates()) == (None, [0], [])
    assert (driver.core.next_plan(), driver.stats.output_tokens) == (None, 5)
    driver.add(1, [*PROMPT, 2, 3, 4, 5, END, 6, 7, 8, 8, 8, 8, 1])
    assert driver.call([1]).batch.starts[0] <= len(PROMPT) + 5


def test_a_late_result_for_an_aborted_sequence_does_not_reach_the_next_in_its_slot(driver):
    driver.add(0)
    driver.call([2])
    driver.call()
    driver.core.receive(Abort(0))
    driver.add(1, [3, 3])
    driver.updates()
    plan = driver.call([4])
    assert (plan.released_slots, plan.new_sequences[0].slot, driver.updates()) == ([0], 0, [])
    driver.call([5])
    assert driver.updates() == [(1, [5], None, None)]


def test_a_reply_to_another_plan_is_a_failure(driver):
    driver.add(0)
    plan = driver.core.next_plan()
    driver.core.on_reply(plan, StepReply(result=StepResult(number=plan.number + 1, tokens=[[2]])))
    [(_, tokens, _, failure)] = driver.updates()
    assert (tokens, failure.message) == ([], "the worker answered another plan")


def test_a_reloaded_worker_is_sent_the_grammar_the_tokens_and_the_parameters_again(driver):
    driver.add(0, grammar=GRAMMAR)
    assert driver.call().new_grammars == {7: GRAMMAR.structure}
    assert driver.call(grammars={7: None}).batch is None
    first = driver.call([2]).new_sequences[0]
    driver.call()
    driver.core.on_failure(Failure("cache_lost", "reloaded"))
    plan = driver.call(grammars={7: None})
    assert (plan.reset, plan.new_grammars, plan.batch) == (True, {7: GRAMMAR.structure}, None)
    [again] = driver.call([3]).new_sequences
    assert (again.tokens, again.params, again.grammar) == ([*PROMPT, 2], first.params, 7)
    assert driver.updates() == [(0, [2], None, None), (0, [3], None, None)]


@pytest.mark.parametrize(
    ("step_ms", "turnaround_ms", "prompt_tokens", "steps"),
    [
        (1.4, 0.5, 0, 2),
        (1.4, 2.5, 0, 4),
        (1.4, 2.5, 600, 2),
        (1.4, 2.5, 1024, 1),
        (6, 2.5, 0, 1),
        (3.1, 1.7, 0, 2),
        (3.1, 0.5, 0, 1),
        (4.1, 2.5, 0, 1),
        (4.1, 3.5, 0, 2),
        (5, 50, 0, 2),
        (20, 50, 0, 1),
    ],
)
def test_a_plan_outlasts_the_turnaround_and_keeps_no_request_waiting_long(
    step_ms, turnaround_ms, prompt_tokens, steps
):
    pacer = Pacer(max_steps=4)
    pacer.note_result(Schedule(), step_ms / 1000)
    for _ in range(50):
        pacer.note_turnaround(turnaround_ms / 1000)
    assert 1 + pacer.extra_steps(Schedule(prompt_tokens=prompt_tokens)) == steps
