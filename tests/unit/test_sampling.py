"""Both samplers: the NumPy reference here, and the CUDA kernel where there is a GPU."""

import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from genloop.device.arrays import to_host
from genloop.device.host import HostDevice
from genloop.protocol.request import Options
from genloop.protocol.sampling import SamplingParams
from genloop.worker.sampling.base import NO_TOKEN, Masks, SampleRows
from genloop.worker.sampling.choice import make_sampler
from genloop.worker.sampling.fused import KERNELS, kernel_source

inf, nan = np.inf, np.nan


class Row(NamedTuple):
    slot: int
    position: int
    params: SamplingParams
    is_drafted: bool = False


def params_of(options, seed, prompt_length=0, end_ids=(), bad_sequences=()):
    return SamplingParams.from_options(
        options, prompt_length, seed=seed, end_ids=end_ids, bad_sequences=bad_sequences
    )


def prepared(device, rows):
    """A sampler that knows these rows' slots, and the rows as columns."""
    slots, positions, _, is_drafted = zip(*rows, strict=True)
    sampler = make_sampler(device, max(slots) + 1)
    for row in rows:
        sampler.add(row.slot, row.params)
    return sampler, SampleRows(np.int32(slots), np.int32(positions), np.array(is_drafted))


def runner(device):
    def run(logits, rows, histories=(), with_logprobs=False, masks=None):
        table = np.zeros((len(rows), max(row.position for row in rows) + 1), np.int32)
        for slot, history in enumerate(histories):
            table[slot, : len(history)] = history
        expected, table = table.copy(), device.adopt(table)
        sampler, columns = prepared(device, rows)
        output = sampler(device.adopt(logits), columns, table, masks)
        tokens = output.tokens().tolist()
        assert output.on_device.tolist() == [max(token, 0) for token in tokens]
        assert output.confirmed().tolist() == [
            row.is_drafted and token == expected[row.slot, row.position]
            for row, token in zip(rows, tokens, strict=True)
        ]
        for row, token in zip(rows, tokens, strict=True):
            expected[row.slot, row.position] = max(token, 0)
        assert (to_host(table) == expected).all()
        return (tokens, output.logprobs()) if with_logprobs else tokens

    return run


@pytest.fixture
def sample(device, request):
    if device == "cpu":
        return runner(HostDevice())
    return runner(request.getfixturevalue("cuda"))


def many(sample, row, count, history=(), prompt_length=0, banned=(), dtype=np.float32, **options):
    """`count` draws from one row, each with its own seed."""
    options = Options(**options)
    draws = [
        Row(i, len(history), params_of(options, i, prompt_length, (0,), banned))
        for i in range(count)
    ]
    return sample(np.tile(np.array(row, dtype), (count, 1)), draws, [history] * count)


def transformers_probabilities(row, history, options):
    import torch
    import transformers as t

    steps = [t.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))]
    steps += [
        warper(options[name])
        for name, warper in [
            ("temperature", t.TemperatureLogitsWarper),
            ("min_p", t.MinPLogitsWarper),
            ("top_k", t.TopKLogitsWarper),
            ("top_p", t.TopPLogitsWarper),
        ]
        if name in options
    ]
    scores = t.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(row)[None])
    return scores[0].softmax(0).numpy()


def assert_distributed_as(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    expected = len(tokens) * probabilities[possible]
    chi_square, freedom = ((counts[possible] - expected) ** 2 / expected).sum(), possible.sum() - 1
    assert freedom > 1
    assert chi_square < freedom + 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 3.0},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"repetition_penalty": 1.8},
        {"temperature": 1.5, "min_p": 0.1, "top_k": 12, "top_p": 0.8, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(sample, options):
    row = np.random.default_rng(1).normal(size=24).astype(np.float32)
    history = [int(row.argmax()), int(row.argmin()), 3]
    tokens = many(sample, row, 6000, history, prompt_length=2, **options)
    assert_distributed_as(tokens, transformers_probabilities(row, history, options))


def test_one_seed_gives_independent_draws_at_successive_positions(sample):
    draws = [Row(0, position, params_of(Options(), 7)) for position in range(3000)]
    tokens = np.array(sample(np.zeros((3000, 5), np.float32), draws))
    assert_distributed_as(tokens[::2] * 5 + tokens[1::2], np.full(25, 1 / 25))


def test_a_seeded_row_does_not_depend_on_its_neighbours(sample):
    logits = np.random.default_rng(2).normal(size=(8, 1000)).astype(np.float32)
    for position in range(20):
        seeded = Row(0, position, params_of(Options(top_p=0.9), 11))
        others = [Row(i, i, params_of(Options(top_k=i), 100 + i)) for i in range(1, 8)]
        assert sample(logits[-1:], [seeded]) == sample(logits, [*others, seeded])[-1:]


@pytest.mark.parametrize(
    ("row", "options", "allowed"),
    [
        ([1, 3, 2.9], {"top_p": 1e-9}, {1}),
        ([1, 3, 2.9], {"top_p": 1e-60}, {1}),
        ([1, 1.5, 2], {"top_p": 1.0}, {0, 1, 2}),
        ([1, 3, 2.9], {"top_k": 1}, {1}),
        ([1, 1.5, 2], {"top_k": -1}, {0, 1, 2}),
        ([1, 1.5, 2], {"top_k": 2**40}, {0, 1, 2}),
        ([2, 1, 2, 2], {"top_k": 2}, {0, 2, 3}),
        ([0.0, -0.0, -1], {"top_k": 1}, {0, 1}),
        ([1, 3, 2.9], {"min_p": 1.0}, {1}),
        ([40, 39], {"temperature": 1e-4, "dtype": np.float16}, {0}),
        ([3e38, -3e38], {"temperature": 1e-5}, {0}),
        ([1, 3, 3], {"temperature": 0}, {1}),
        ([-inf, 0, -inf, 0], {"top_k": 3, "top_p": 0.99}, {1, 3}),
        ([9, 1, 1, 9], {"banned": ((0,), (3,))}, {1, 2}),
        ([9, 1], {"banned": ((0,), (1,))}, {NO_TOKEN}),
        ([1, 1, 1], {"banned": ((2, 1, 0), (0, 1), (2, 2, 1, 2)), "history": [2, 1]}, {1, 2}),
        ([50, 1], {"min_tokens": 2, "history": [1, 1], "prompt_length": 1}, {1}),
        ([50, 1], {"min_tokens": 2, "history": [1, 1, 1], "prompt_length": 1}, {0}),
        ([50, 1, 1], {"logit_bias": {0: -100, 2: 0.5}}, {1, 2}),
        ([2, 1], {"logit_bias": {1: 1.5}, "repetition_penalty": 2, "temperature": 0}, {1}),
        (
            [2, 1],
            {"logit_bias": {1: 2}, "repetition_penalty": 2, "temperature": 0, "history": [1]},
            {0},
        ),
    ],
    ids=str,
)
def test_edges(sample, row, options, allowed):
    assert set(many(sample, row, 100, **options)) == allowed


@pytest.mark.parametrize(
    ("row", "options", "token"),
    [
        ([3, 2.9, 2.8, 2], {"repetition_penalty": 2.0}, 3),
        ([-1, -1.1, -1.2, -1.5], {"repetition_penalty": 2.0}, 3),
        ([2.5, 3, 2.9, 2], {"presence_penalty": 1.0}, 0),
        ([0, 3, 2.4, 0], {"presence_penalty": 1.0}, 1),
        ([0, 3, 2.4, 0], {"frequency_penalty": 1.0}, 2),
        ([3, 2, 2, 0], {"frequency_penalty": -0.6}, 1),
    ],
    ids=str,
)
def test_only_the_repetition_penalty_sees_the_prompt(sample, row, options, token):
    history = [0, 0, 1, 2, 1]
    assert many(sample, row, 1, history, prompt_length=2, temperature=0, **options) == [token]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [[nan] * 3, [1, nan, 2], [1, inf, 2], [-inf] * 3])
def test_only_the_row_without_a_distribution_fails(sample, bad, temperature):
    logits = np.array([[-inf, 1, -inf], bad, [-inf, -inf, 0]], np.float16)
    draws = [Row(i, 0, params_of(Options(temperature=temperature, top_p=0.5), i)) for i in range(3)]
    assert sample(logits, draws) == [1, NO_TOKEN, 2]


def test_a_mask_is_applied_before_the_filters_and_only_to_its_row(sample):
    logits = np.tile(np.arange(40, dtype=np.float32), (4, 1))
    draws = [Row(i, 0, params_of(Options(top_k=1), i)) for i in range(4)]
    masks = Masks([0, 2, 3], np.array([[0b101, 0], [1, 0b10], [0, 0]], np.uint32))
    assert sample(logits, draws, masks=masks) == [2, 39, 33, NO_TOKEN]


def test_each_drafted_row_is_penalized_for_the_drafts_before_it(sample):
    params = params_of(Options(temperature=0, presence_penalty=2), 0, prompt_length=1)
    draws = [Row(0, position, params, is_drafted=position < 4) for position in (1, 2, 3, 4)]
    logits = np.tile(np.array([0, 1.4, 1.3, 1.2, 1.1], np.float32), (4, 1))
    assert sample(logits, draws, [[0, 1, 2, 3]]) == [1, 2, 3, 4]


def test_logprobs_are_of_the_logits_as_they_came(sample):
    logits = np.array([[0, 0, 0, 0], [*np.log([0.2, 0.6, 0.2]), -inf], [1, 2, 3, 4]], np.float32)
    options = Options(logprobs=20, logit_bias={2: 100}, temperature=0.5)
    draws = [Row(i, 0, params_of(o, 0)) for i, o in enumerate([Options(), options, Options()])]
    tokens, logprobs = sample(logits, draws, with_logprobs=True)
    assert (tokens[1], list(logprobs)) == (2, [1])
    logprob, rank, top = logprobs[1]
    assert (np.exp(logprob), rank) == (pytest.approx(0.2), 2)
    assert [token for token, _ in top] == [1, 0, 2, 3]
    assert [value for _, value in top] == pytest.approx([*np.log([0.6, 0.2, 0.2]), -9999])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("vocabulary", [7, 1000, 50257, 128256])
def test_the_kernel_equals_the_reference(cuda, vocabulary, dtype):
    random = np.random.default_rng(vocabulary)
    rows = 256
    choices = {
        "temperature": [0, 0.3, 0.8, 1, 2],
        "top_k": [0, 0, 1, 5, 50, 600, 20000],
        "top_p": [1, 1, 0.95, 0.5, 0.01],
        "min_p": [0, 0, 0.05],
        "repetition_penalty": [1, 1, 1.3],
        "presence_penalty": [0, 0, 0.7],
        "frequency_penalty": [0, 0, -0.3, 0.4],
        "min_tokens": [0, 0, 700],
        "logprobs": [None, None, 0, 1, 20],
    }
    logits = random.normal(size=(rows, vocabulary)) * random.choice([0.1, 1, 4], (rows, 1))
    logits[random.random(logits.shape) < 0.05] = -inf
    logits = logits.astype(dtype)
    # Histories and bans are of likely tokens, so that they change the result.
    likely = np.argsort(-logits.astype(np.float32))[:, :30]
    histories = [random.choice(row, random.integers(1, 1500)) for row in likely]

    def draw(slot, history):
        options = {name: values[random.integers(len(values))] for name, values in choices.items()}
        biased = random.permutation(vocabulary)[: random.choice([0, 0, 3, 1024])].tolist()
        biases = dict(zip(biased, random.normal(0, 3, len(biased)).tolist(), strict=True))
        first, second, third = likely[slot, :3].tolist()
        bad = ((second,), (*history[-2:].tolist(), first), (first, second, third))
        params = params_of(
            Options(max_tokens=700, logit_bias=biases, **options),
            int(random.integers(2**64, dtype=np.uint64)),
            int(random.integers(len(history))),
            (first, third)[: random.integers(3)],
            bad[: random.choice([0, 0, 1, 3])],
        )
        return Row(slot, len(history), params, is_drafted=bool(slot % 2))

    draws = [draw(*each) for each in enumerate(histories)]
    drafted = [[*history, row[0]] for history, row in zip(histories, likely, strict=True)]
    masked = np.flatnonzero(random.random(rows) < 1 / 3).tolist()
    bits = random.integers(2**32, size=(len(masked), -(-vocabulary // 32)), dtype=np.uint32)
    arguments = (logits, draws, drafted, True, Masks(masked, bits))
    expected, logprobs = runner(HostDevice())(*arguments)
    tokens, got = runner(cuda)(*arguments)
    assert tokens == expected
    assert logprobs
    for row, (logprob, rank, top) in logprobs.items():
        assert (got[row].logprob, got[row].rank) == (near(logprob), rank)
        assert got[row].top == [(token, near(value)) for token, value in top]


def near(logprob):
    return pytest.approx(logprob, abs=1e-4)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize("half_logits", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_the_kernels_compile_without_warnings(tmp_path, name, half_logits):
    (tmp_path / "kernel.cu").write_text(kernel_source(name, half_logits))
    command = ["nvcc", "-std=c++17", "-Werror=all-warnings", "-ptx", "kernel.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert f".entry {name}(" in (tmp_path / "kernel.ptx").read_text()


def test_among_many_bad_words_exactly_those_that_would_be_completed_are_banned(sample):
    chance, count = np.random.default_rng(0), 200
    prefixes = [chance.integers(4, size=chance.integers(7)).tolist() for _ in range(1024)]
    words = tuple((*prefix, int(chance.integers(4, 400))) for prefix in prefixes)
    histories = [chance.integers(4, size=i % 9).tolist() for i in range(count)]
    params = params_of(Options(temperature=0), 0, bad_sequences=words)
    logits = chance.normal(size=(count, 400)).astype(np.float32)
    expected = logits.copy()
    for row, history in zip(expected, histories, strict=True):
        for *prefix, last in words:
            if not prefix or history[-len(prefix) :] == prefix:
                row[last] = -inf
    draws = [Row(i, len(history), params) for i, history in enumerate(histories)]
    assert sample(logits, draws, histories) == expected.argmax(axis=1).tolist()


def test_the_work_of_a_step_does_not_grow_with_bad_words_biases_or_end_ids():
    def lines_run(count):
        options = Options(logit_bias=dict.fromkeys(range(count), 1), min_tokens=9)
        words = tuple((5, 6 + i % 2, i) for i in range(count))
        params = params_of(options, 0, 0, (*range(count),), words)
        sample, rows = prepared(HostDevice(), [Row(0, 2, params)])
        logits, table = np.zeros((1, 2048), np.float32), np.array([[5, 6, 0]], np.int32)
        sample(logits, rows, table)
        events, previous = [], sys.gettrace()

        def trace(frame, event, arg):
            events.append(event)
            return trace

        sys.settrace(trace)
        try:
            sample(logits, rows, table)
        finally:
            sys.settrace(previous)
        return len(events)

    assert lines_run(1024) == lines_run(2)
