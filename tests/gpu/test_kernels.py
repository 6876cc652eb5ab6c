"""The fused kernels and the large-step kernels against their NumPy reference."""

import ml_dtypes
import numpy as np
import pytest

from genloop.device.arrays import to_host
from genloop.worker.kernels import reference
from genloop.worker.kernels.fused import FusedDecoder
from genloop.worker.kernels.large.batch import BatchDecoder
from genloop.worker.kernels.large.prefill import PrefillDecoder
from genloop.worker.runtime.spans import Spans
from tests.support.decoders import ADAPTERS, CAPACITY, SHAPES, random_decoder

pytestmark = pytest.mark.gpu

# Each span's start, its tokens, and how many of those want logits.
STEPS = [
    [(0, 1, 1)],
    [(2303, 1, 1)],
    [(5, 1, 1), (254, 4, 4), (1100, 1, 1), (0, 2, 1)],
    [(250, 16, 0)],
    [(16 * row, 1, 1) for row in range(19)] + [(600, 6, 2)],
    [(3 * row + 1, 1, 1) for row in range(59)],
]
PREFILL_STEPS = [
    [(0, 256, 1)],
    [(2100, 203, 0)],
    [(5, 1, 1), (1100, 1, 1), (200, 131, 3), (0, 77, 1), (700, 40, 0)],
    [(3 * row + 1, 1, 1) for row in range(59)],
    [(2303, 1, 1), (0, 1, 0), (255, 1, 1), (256, 1, 1), (30, 90, 1), (9, 1, 1)],
    [(3 * row + 1, 1, 1) for row in range(59)] + [(0, 256, 0)],
]
PLAIN_SHAPES = [n for n, shape in SHAPES.items() if shape.format == "half" and not shape.lora_rank]
TOLERANCE = {np.float16: 0.006, ml_dtypes.bfloat16: 0.05}


def shuffled_spans(step, chance):
    starts, tokens, logits = np.array(step, np.int32).T
    counts = -(-(starts + tokens) // CAPACITY.block_size)
    blocks = np.full((len(step), counts.max()), -1, np.int32)
    blocks[np.arange(counts.max()) < counts[:, None]] = chance.permutation(CAPACITY.blocks)[
        : counts.sum()
    ]
    adapters = chance.integers(ADAPTERS, size=len(step), dtype=np.int32)
    return Spans(starts, tokens, logits, blocks, adapters=adapters)


def poison_unused(cache, spans):
    """What follows a sequence's tokens in its last block must never be read."""
    for start, blocks in zip(spans.starts, spans.blocks, strict=True):
        cache[blocks[start // CAPACITY.block_size], start % CAPACITY.block_size :] = np.nan


def fused(decoder, tensors, logits, gpu):
    return FusedDecoder(decoder, tensors, logits, CAPACITY, 64, gpu)


def batch(decoder, tensors, logits, gpu):
    return BatchDecoder(decoder, tensors, logits, CAPACITY, [24, 64], gpu)


def prefill(decoder, tensors, logits, gpu):
    return PrefillDecoder(decoder, tensors, logits, CAPACITY, gpu)


def check_against_reference(gpu, shape, half, build, steps):
    decoder, tensors = random_decoder(shape, half)
    chance = np.random.default_rng(1)
    caches = {
        name: tensors[name]
        for each in decoder.layers
        for name in (each.key_cache, each.value_cache)
    }
    on_gpu = {name: gpu.adopt(values.view(np.uint8)) for name, values in tensors.items()}
    logits = gpu.zeros((64, shape.vocabulary), np.float16)
    kernels = build(decoder, {"": None, **on_gpu}, logits, gpu)
    for step in steps:
        spans = shuffled_spans(step, chance)
        ids = chance.integers(shape.vocabulary, size=spans.tokens.sum(), dtype=np.int32)
        for name, cache in caches.items():
            tensors[name] = cache.copy()
            poison_unused(tensors[name], spans)
            gpu.write(on_gpu[name], tensors[name])
        logits[:] = np.nan
        kernels.run(gpu.adopt(ids), spans)
        blocks = spans.blocks.repeat(spans.tokens, axis=0)
        adapters = spans.token_adapters(len(ids))
        expected = reference.step(decoder, tensors, ids, spans.positions, blocks, adapters)
        expected = expected[spans.logit_rows]
        got = to_host(logits)
        errors = np.linalg.norm(got[: len(expected)] - expected, axis=1)
        assert (errors < TOLERANCE[half] * np.linalg.norm(expected, axis=1)).all(), step
        if build is not batch:  # It writes a row for its padding too.
            # A prompt's step writes one row even if none is wanted.
            least_rows = 1 if build is prefill else 0
            assert np.isnan(got[max(len(expected), least_rows) :]).all()
        for name in caches:
            written = to_host(on_gpu[name]).view(half).astype(np.float32)
            wanted = tensors[name].astype(np.float32)
            np.testing.assert_allclose(written, wanted, atol=8 * TOLERANCE[half])


@pytest.mark.parametrize("half", TOLERANCE)
@pytest.mark.parametrize("name", SHAPES)
def test_logits_and_cache_equal_the_reference(cuda, name, half):
    check_against_reference(cuda, SHAPES[name], half, fused, STEPS)


@pytest.mark.parametrize("half", TOLERANCE)
@pytest.mark.parametrize("name", PLAIN_SHAPES)
def test_prefill_equals_the_reference(cuda, name, half):
    check_against_reference(cuda, SHAPES[name], half, prefill, PREFILL_STEPS)


@pytest.mark.parametrize("half", TOLERANCE)
@pytest.mark.parametrize("name", PLAIN_SHAPES)
def test_a_padded_batch_equals_the_reference(cuda, name, half):
    # The largest step comes first, so that the padding of the others has stale rows.
    check_against_reference(cuda, SHAPES[name], half, batch, STEPS[::-1])
