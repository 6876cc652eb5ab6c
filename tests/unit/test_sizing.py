import pytest
from msgspec.structs import replace

from genloop import SetupError
from genloop.protocol.declaration import SIZE
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import CacheTensor, StepManifest
from genloop.worker.runtime.sizing import CPU, CUDA, size_cache

# 1 KiB of cache a token.
MODEL = StepManifest(
    device="cuda",
    precision="fp16",
    parameters=10**9,
    layers=2,
    kv_heads=2,
    head_size=64,
    vocabulary=9,
    context=8192,
)
MIB = 2**20


@pytest.mark.parametrize(
    ("profile", "limits", "context", "streams", "blocks"),
    [
        (CPU, Limits(), 4096, 16, 16),
        (CPU, Limits(cache_memory=9 * MIB), 4096, 2, 2),
        (CPU, Limits(cache_memory=MIB), 1024, 1, 1),
        (CPU, Limits(max_context=8192, max_streams=3), 8192, 3, 3),
        (CUDA, Limits(), 8192, 256, 3200),
        (CUDA, Limits(max_context=300, max_streams=5), 300, 5, 10),
        (CUDA, Limits(cache_memory=MIB + 5000), 1024, 4, 4),
    ],
)
def test_capacity(profile, limits, context, streams, blocks):
    got = size_cache(MODEL, limits, profile, free_memory=1000 * MIB)
    assert (got.max_context, got.max_streams, got.blocks) == (context, streams, blocks)
    assert got.blocks * got.block_size >= got.max_context


def test_cache_tensors_may_differ_in_shape_and_number():
    tensors = (CacheTensor("a", 2, 64), CacheTensor("b", 1, 512), CacheTensor("c", 3, 128))
    model = replace(MODEL, cache_tensors=tensors)  # 2 KiB a token.
    assert size_cache(model, Limits(cache_memory=MIB), CPU, 1000 * MIB).max_context == 512


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(max_context=8193), "the model's 8192, not 8193"),
        (
            Limits(max_context=2048, cache_memory=MIB),
            "2048 tokens needs 2.00 MiB.* Raise cache_memory",
        ),
        (Limits(cache_memory=10), "Raise cache_memory"),
        (Limits(cache_memory=2000 * MIB), "only 1,000.00 MiB are free"),
    ],
)
@pytest.mark.parametrize("profile", [CPU, CUDA])
def test_limits_that_cannot_be_met(profile, limits, message):
    with pytest.raises(SetupError, match=message):
        size_cache(MODEL, limits, profile, free_memory=1000 * MIB)


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("5MB", 5 * 10**6), ("1.5 GiB", 3 * 2**29), ("2g", 2 * 10**9)],
)
def test_sizes(text, size):
    assert SIZE.parse("size", text) == size


@pytest.mark.parametrize("text", ["", "0", "-1", "lots", "0.9", "1,5GB"])
def test_bad_sizes(text):
    with pytest.raises(SetupError, match="size must be a size"):
        SIZE.parse("size", text)


@pytest.mark.parametrize("limits", [Limits(), Limits(10, 2, 3 * MIB)])
def test_limits_survive_the_config(limits):
    assert Limits.from_parameters(limits.to_parameters()) == limits
