"""The exported graph and its cache, in this process, against transformers' logits."""

import numpy as np
import pytest

from genloop import InvalidRequestError
from genloop.device.arrays import to_host
from genloop.device.choice import open_device
from genloop.export.quantize import BLOCK, quantize
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import StepManifest, Target, read_manifest
from genloop.repository.cache import cached_export
from genloop.worker.runtime.host import ExportedModel
from tests.support.checkpoints import TINY, VOCABULARY
from tests.support.families import save_variant
from tests.support.oracle import Oracle

# Of the logits' spread: the mean error allowed in each precision.
TOLERANCE = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.08, "int8": 0.08, "int4": 0.6, "fp8": 0.25}
gpu = pytest.mark.gpu


class Stepper:
    """Runs spans of known texts, with each text's blocks in shuffled order."""

    def __init__(self, checkpoint, precision, lengths, quantization=None, original=None, **limits):
        """transformers loads `original` in place of the checkpoint, if it is given."""
        device, gpu = ("cpu", None) if precision == "fp32" else ("cuda", 0)
        target = Target(device, precision, quantization=quantization)
        folder = cached_export(str(checkpoint), target) / "genloop_step" / "1"
        limits = Limits(**{"max_context": 768, "max_streams": 6} | limits)
        self.host = ExportedModel(
            folder, read_manifest(folder, StepManifest), limits, open_device(gpu)
        )
        random = np.random.default_rng(0)
        self.texts = [random.integers(VOCABULARY, size=length).tolist() for length in lengths]
        blocks = random.permutation(self.host.capacity.blocks)
        self.blocks = blocks.reshape(limits.max_streams, -1).tolist()
        self.oracle = Oracle(original or checkpoint)
        self._tolerance = TOLERANCE[precision] + TOLERANCE.get(quantization, 0)

    def run(self, *spans, **inputs):
        """Each span is (text, start, tokens, logits)."""
        ids = [
            token for text, start, n, _ in spans for token in self.texts[text][start : start + n]
        ]
        table = [[*span, *self.blocks[text]] for text, *span in spans]
        inputs |= {"input_ids": ids, "spans": table, "slots": [span[0] for span in spans]}
        return self.host({name: np.array(v, np.int32) for name, v in inputs.items()})["logits"]

    def check(self, *spans, **inputs):
        logits = self.run(*spans, **inputs)
        expected = np.concatenate(
            [
                self.oracle.logits(self.texts[text][: start + n])[start + n - wanted :]
                for text, start, n, wanted in spans
            ]
        )
        assert logits.shape == expected.shape
        for row, expected_row in zip(to_host(logits), expected, strict=True):
            assert np.abs(row - expected_row).mean() < self._tolerance * expected_row.std()


@pytest.fixture(params=["fp32", pytest.param("fp16", marks=gpu), pytest.param("bf16", marks=gpu)])
def precision(request):
    return request.param


@pytest.mark.parametrize("name", TINY)
def test_ragged_steps_give_the_logits_of_transformers(tiny, name, precision):
    stepper = Stepper(tiny(name), precision, lengths=[8, 16, 520])
    stepper.check((0, 0, 2, 1), (1, 0, 9, 1))
    stepper.check((2, 0, 128, 0))
    stepper.check((0, 2, 1, 1), (2, 128, 127, 0), (1, 9, 1, 1))
    for i in range(3):  # Three rows in a graph for four, across the end of a block.
        stepper.check((0, 3 + i, 1, 1), (1, 10 + i, 1, 1), (2, 255 + i, 1, 1))
    stepper.check((2, 258, 128, 8))
    stepper.check((2, 386, 125, 1))
    for i in range(3):  # Into the graphs for long contexts.
        stepper.check((2, 511 + i, 1, 1), (1, 13 + i, 1, 1))
    stepper.check((0, 6, 1, 1))


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("start", [1, 250, 507, 700])
def test_a_few_tokens_in_one_span_see_each_other(tiny, name, precision, start):
    stepper = Stepper(tiny(name), precision, lengths=[start + 40, 30])
    for done in range(0, start, 128):
        stepper.check((0, done, min(128, start - done), 0))
    stepper.check((0, start, 16, 16), (1, 0, 20, 1))
    stepper.check((1, 20, 1, 1), (0, start + 16, 3, 3))


@gpu
@pytest.mark.parametrize("half", ["fp16", "bf16"])
@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
def test_the_fused_kernels_are_used_and_share_the_cache(tiny, caplog, half, quantization):
    caplog.set_level("INFO", "genloop")
    stepper = Stepper(tiny("qwen3"), half, [60], quantization)
    assert "The fused kernels run steps of up to" in caplog.text
    for start, tokens in ((0, 3), (3, 20), (23, 1), (24, 4), (28, 30), (58, 1)):
        stepper.check((0, start, tokens, 1))


@gpu
def test_the_fused_kernels_run_gemma3(tmp_path, caplog):
    caplog.set_level("INFO", "genloop")
    save_variant("gemma3", tmp_path)
    stepper = Stepper(tmp_path, "bf16", [200, 9])
    assert "The fused kernels run steps of up to" in caplog.text
    stepper.check((0, 0, 190, 1))
    stepper.check((0, 190, 3, 3), (1, 0, 9, 1))


@gpu
@pytest.mark.parametrize("half", ["fp16", "bf16"])
def test_the_large_step_kernels_run_prompts_and_share_the_cache(tiny, caplog, monkeypatch, half):
    # They are otherwise kept for much larger models.
    monkeypatch.setattr("genloop.worker.kernels.large.prefill._LEAST_PRODUCTS", 0)
    caplog.set_level("INFO", "genloop")
    stepper = Stepper(tiny("qwen3"), half, [600, 9])
    assert "The large-step kernels run prompts" in caplog.text
    stepper.check((1, 0, 8, 1), (0, 0, 300, 0))
    stepper.check((1, 8, 1, 1), (0, 300, 290, 2))
    stepper.check((0, 590, 1, 1))


@gpu
@pytest.mark.parametrize("half", ["fp16", "bf16"])
def test_the_large_step_kernels_run_batches_and_share_the_cache(tiny, caplog, half):
    caplog.set_level("INFO", "genloop")
    stepper = Stepper(tiny("qwen3"), half, [600] * 6, max_streams=24)
    assert "The large-step kernels run batches of up to 128 tokens" in caplog.text
    stepper.check((0, 0, 500, 1))
    stepper.check((0, 500, 16, 1), *((text, 0, 13, 2) for text in range(1, 6)))
    stepper.check((0, 516, 1, 1), *((text, 13, 16, 16) for text in range(1, 6)))
    stepper.check((3, 29, 1, 1))


@gpu
def test_the_fused_kernels_can_be_turned_off(tiny, caplog):
    caplog.set_level("INFO", "genloop")
    Stepper(tiny(), "fp16", [9], fused_kernels=False).check((0, 0, 9, 1))
    assert "without the fused kernels: fused_kernels is off" in caplog.text


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("name", ["gpt2", "llama3-tied-sharded", "llama-biased-linear-rope"])
def test_quantized_logits_stay_near(tiny, name, precision, quantization):
    stepper = Stepper(tiny(name), precision, [9, 41], quantization)
    stepper.check((0, 0, 7, 1), (1, 0, 40, 1))
    stepper.check((0, 7, 1, 1), (1, 40, 1, 1))
    stepper.check((0, 8, 1, 1))


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.09)])
def test_quantized_weights_are_within_rounding(bits, error):
    matrix = np.random.default_rng(0).normal(size=(50, 3 * BLOCK - 5))
    matrix[0] = 0
    levels, scales = quantize(matrix, bits)
    if bits == 4:
        levels = np.stack([levels & 15, levels >> 4], axis=-1).reshape(50, 3, BLOCK)
    restored = ((levels - 2.0 ** (bits - 1)) * scales[..., None]).reshape(50, -1)[:, :-5]
    assert not restored[0].any()
    assert (restored - matrix).std() < error


def test_long_streams_beside_a_prompt(tiny, precision):
    """On a GPU this step runs as two passes, as the streams' cache outweighs a tiny model."""
    stepper = Stepper(tiny(), precision, lengths=[642, 642, 642, 128])
    for start in range(0, 640, 128):
        for text in range(3):
            stepper.check((text, start, 128, 0))
    stepper.check((0, 640, 1, 1), (1, 640, 1, 1), (2, 640, 1, 1), (3, 0, 120, 2))
    stepper.check((0, 641, 1, 1), (3, 120, 1, 1))


def test_cache_past_a_spans_start_is_void(tiny, precision):
    stepper = Stepper(tiny(), precision, lengths=[20])
    stepper.check((0, 0, 20, 1))
    stepper.texts[0][10:] = range(10)
    stepper.check((0, 10, 1, 1))
    stepper.check((0, 11, 5, 5))


def test_a_copied_prefix_needs_no_computing_and_leaves_its_source_whole(tiny, precision):
    stepper = Stepper(tiny(), precision, lengths=[41, 33])
    stepper.texts[1][:30] = stepper.texts[0][:30]
    stepper.check((0, 0, 40, 1))
    copies = [[stepper.blocks[0][0], stepper.blocks[1][0], 30]]
    stepper.check((1, 30, 3, 3), (0, 40, 1, 1), copies=copies)


@pytest.mark.parametrize(
    "inputs",
    [
        {"spans": [[0, 2, 1, 0]]},
        {"spans": [[0, 1, 2, 0]]},
        {"spans": [[-1, 1, 1, 0]]},
        {"spans": [[768, 1, 1, 0]]},
        {"spans": [[2**31 - 1, 1, 1, 0]]},
        {"spans": [[0, 1, 1, 6]]},
        {"spans": [[0, 1, 1, -1]]},
        {"spans": [[0, 1, 1]]},
        {"spans": [[0, 1, 1, 0]], "copies": [[0, 6, 1]]},
        {},
    ],
)
def test_a_step_outside_the_cache_is_refused(tiny, inputs):
    host = Stepper(tiny(), "fp32", lengths=[]).host
    with pytest.raises(InvalidRequestError, match=r"spans|copies"):
        host({name: np.array(v, np.int32) for name, v in (inputs | {"input_ids": [1]}).items()})
