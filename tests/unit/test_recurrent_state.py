"""Qwen3.5's graph and its pool of recurrent states, in this process, against transformers."""

import numpy as np
import pytest

from genloop import InvalidRequestError
from genloop.device.arrays import to_host
from genloop.device.choice import open_device
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import StepManifest, Target, read_manifest
from genloop.repository.cache import cached_export
from genloop.worker.runtime.host import ExportedModel
from genloop.worker.runtime.state import StatePool
from tests.support.checkpoints import VOCABULARY
from tests.support.hybrid import HYBRIDS
from tests.support.oracle import Oracle
from tests.support.quantized import RECIPES, save_quantized
from tests.unit.test_runtime import TOLERANCE

STREAMS, CONTEXT = 8, 768
gpu = pytest.mark.gpu


@pytest.fixture(params=["fp32", pytest.param("fp16", marks=gpu), pytest.param("bf16", marks=gpu)])
def precision(request):
    return request.param


class Slots:
    """Feeds a known text to each slot, and notes how far the logits are from transformers'."""

    def __init__(self, checkpoint, precision="fp32", quantization=None, oracle=None):
        device, gpu = ("cpu", None) if precision == "fp32" else ("cuda", 0)
        target = Target(device, precision, quantization=quantization)
        folder = cached_export(str(checkpoint), target) / "genloop_step" / "1"
        limits = Limits(max_context=CONTEXT, max_streams=STREAMS)
        self.host = ExportedModel(
            folder, read_manifest(folder, StepManifest), limits, open_device(gpu)
        )
        self.random = np.random.default_rng(0)
        self._blocks = self.random.permutation(self.host.capacity.blocks).reshape(STREAMS, -1)
        self._oracle = Oracle(oracle or checkpoint)
        self._tolerance = TOLERANCE[precision] + TOLERANCE.get(quantization, 0)
        self._texts, self._expected, self.done = {}, {}, {}
        self._errors = []

    def begin(self, slot, length):
        self._texts[slot] = self.random.integers(VOCABULARY, size=length).tolist()
        self._expected[slot] = self._oracle.logits(self._texts[slot])
        self.done[slot] = 0

    def left(self, slot):
        return len(self._texts[slot]) - self.done[slot]

    def step(self, *spans):
        """Each span is (slot, tokens, logits)."""
        ids, table, expected = [], [], []
        for slot, tokens, logits in spans:
            start, end = self.done[slot], self.done[slot] + tokens
            ids += self._texts[slot][start:end]
            table.append([start, tokens, logits, *self._blocks[slot]])
            expected += list(self._expected[slot][end - logits : end])
            self.done[slot] = end
        inputs = {"input_ids": ids, "spans": table, "slots": [span[0] for span in spans]}
        answer = self.host({name: np.array(values, np.int32) for name, values in inputs.items()})
        for row, expected_row in zip(to_host(answer["logits"]), expected, strict=True):
            self._errors.append(np.abs(row - expected_row).mean() / expected_row.std())

    def check(self):
        assert np.median(self._errors) < self._tolerance
        assert max(self._errors) < 4 * self._tolerance


@pytest.mark.parametrize("name", HYBRIDS)
def test_streams_that_come_go_wait_and_restart_give_the_logits_of_transformers(
    hybrid, name, precision
):
    slots = Slots(hybrid(name), precision)
    random = slots.random
    for slot in range(STREAMS):
        slots.begin(slot, 600 if slot == 3 else 60)
    for tokens, logits in ((128, 0), (127, 1), (128, 0), (122, 3)):
        slots.step((3, tokens, logits))
    for step in range(60):
        spans = []
        for slot in random.permutation(STREAMS)[: random.integers(1, STREAMS + 1)].tolist():
            if not slots.left(slot):
                slots.begin(slot, random.integers(1, 40))  # Another request takes the slot.
            elif slot != 3 and random.random() < 0.05:
                slots.done[slot] = 0  # It was preempted, and is computed again.
            is_prompt = step % 3 == 0 and random.random() < 0.5
            tokens = min(random.integers(2, 20) if is_prompt else 1, slots.left(slot))
            spans.append((slot, tokens, random.integers(0, 2) if is_prompt else 1))
        slots.step(*spans)
    slots.check()


def test_quantized_logits_stay_near(hybrid, precision):
    slots = Slots(hybrid(), precision, "int8")
    slots.begin(0, 41)
    slots.step((0, 40, 4))
    slots.step((0, 1, 1))
    slots.check()


@pytest.mark.parametrize("recipe", ["awq", "fp8-block"])
def test_a_quantized_checkpoint_equals_its_dequantized_weights(hybrid, tmp_path, precision, recipe):
    quantized, floats = save_quantized(hybrid("qwen3_5-vision"), RECIPES[recipe], tmp_path)
    slots = Slots(quantized, precision, oracle=floats)
    slots.begin(0, 41)
    slots.step((0, 40, 4))
    slots.step((0, 1, 1))
    slots.check()


def test_a_state_moves_only_when_the_batch_changes(hybrid, monkeypatch):
    slots, moves, copy = Slots(hybrid()), [], StatePool._copy
    monkeypatch.setattr(StatePool, "_copy", lambda *given: (moves.append(given), copy(*given)))
    order = list(range(STREAMS))
    for slot in order:
        slots.begin(slot, 9)
    for _ in range(4):
        slots.step(*((slot, 1, 1) for slot in order))
        order.reverse()
    assert not moves
    for _ in range(4):
        slots.step(*((slot, 1, 1) for slot in order[1:]))
    assert len(moves) == 2  # The oldest makes way, and the last takes its row.
    slots.check()


@pytest.mark.parametrize(
    ("spans", "numbers", "message"),
    [
        ([[0, 1, 1, 1]], None, "needs slots"),
        ([[0, 1, 1, 1]], [STREAMS], "its own number below 8"),
        ([[0, 1, 1, 1]], [-1], "its own number"),
        ([[0, 1, 1, 1]], [], "its own number"),
        ([[0, 1, 1, 1], [0, 1, 1, 2]], [1, 1], "its own number"),
        ([[4, 1, 1, 1]], [0], "cannot be rolled back"),
        ([[6, 1, 1, 1]], [0], "cannot be rolled back"),
        ([[5, 1, 1, 1]], [1], "cannot be rolled back"),
    ],
)
def test_a_step_that_the_state_cannot_follow_is_refused(hybrid, spans, numbers, message):
    slots = Slots(hybrid())
    slots.begin(0, 6)
    slots.step((0, 5, 1))
    inputs = {"input_ids": [1] * len(spans), "spans": spans, "slots": numbers}
    with pytest.raises(InvalidRequestError, match=message):
        slots.host({name: np.array(v, np.int32) for name, v in inputs.items() if v is not None})
    slots.step((0, 1, 1))
    slots.check()
