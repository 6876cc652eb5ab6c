"""Sizes the KV cache, and any recurrent state, from the limits and the memory that is free."""

from dataclasses import dataclass, replace

from genloop.device.capability import AMPERE
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import DEFAULT_CPU_STREAMS, DEFAULT_GPU_STREAMS, Capacity, Limits
from genloop.protocol.manifest import StepManifest
from genloop.worker.runtime.state import pool_rows

_LARGE_GPU_BYTES = 40 * 10**9
# On the CPU, a model with more parameters than this gets half the prefill budget.
_LARGE_MODEL = 3 * 10**9


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """How a device lays out its cache, and its defaults for the limits that are not given."""

    block_size: int | None
    """None means that a block is a row that holds one whole context."""
    prefill_tokens: int
    context: int
    streams: int
    memory_share: float
    span_per_token: bool = False
    """Whether attention gets each token of a step as a span of its own, even a prompt's."""


CPU = DeviceProfile(
    block_size=None, prefill_tokens=128, context=4096, streams=DEFAULT_CPU_STREAMS, memory_share=0.5
)
# FlashAttention needs blocks of 256. With smaller ones, a step that holds a prompt falls back to
# a kernel that first gathers every stream's cache.
CUDA = DeviceProfile(
    block_size=256,
    prefill_tokens=2048,
    context=32768,
    streams=DEFAULT_GPU_STREAMS,
    memory_share=0.8,
)
# A large card has room for the activations of more tokens at once.
LARGE_CUDA = replace(CUDA, prefill_tokens=8192)
# Without FlashAttention, a step that has a span of several tokens first copies the cache to a
# buffer of spans x longest context x query heads, which can be larger than the GPU's memory. A step
# of one-token spans reads the cache in place. Each token then reads its whole context, so the
# prefill budget is smaller.
CUDA_BEFORE_AMPERE = replace(CUDA, prefill_tokens=256, span_per_token=True)


def cuda_profile(compute_capability: int, total_memory: int = 0) -> DeviceProfile:
    if compute_capability < AMPERE:
        return CUDA_BEFORE_AMPERE
    return LARGE_CUDA if total_memory >= _LARGE_GPU_BYTES else CUDA


def size_cache(
    model: StepManifest, limits: Limits, profile: DeviceProfile, free_memory: int
) -> Capacity:
    limits.check_context(model.context)
    if limits.cache_memory and limits.cache_memory > free_memory:
        raise SetupError(
            f"cache_memory is {_mebibytes(limits.cache_memory)}, and only "
            f"{_mebibytes(free_memory)} are free beside the weights. Lower it."
        )
    share = min(profile.memory_share, (limits.cache_percent or 100) / 100)
    memory = limits.cache_memory or int(free_memory * share)
    streams = limits.max_streams or profile.streams
    if model.state_tensors:
        streams = _streams_with_state(model, limits, profile, memory)
    state_bytes = _state_bytes(model, profile, streams)
    cache_tokens = max(0, memory - state_bytes) // model.cache_bytes_per_token
    cache_tokens -= cache_tokens % (profile.block_size or 1)
    context = limits.max_context or max(2, min(model.context, profile.context, cache_tokens))
    block_size = profile.block_size or context
    blocks_per_stream = -(-context // block_size)
    if cache_tokens < blocks_per_stream * block_size:
        needed = blocks_per_stream * block_size * model.cache_bytes_per_token + state_bytes
        raise SetupError(
            f"A context of {context} tokens needs {_mebibytes(needed)} of cache, and there are "
            f"{_mebibytes(memory)}. Raise cache_memory or lower max_context."
        )
    blocks = min(cache_tokens // block_size, streams * blocks_per_stream)
    if profile is CPU:
        # A row of the cache has room for one padded span after its context.
        prefill = min(
            profile.prefill_tokens // (2 if model.parameters > _LARGE_MODEL else 1), context
        )
    else:
        prefill = min(profile.prefill_tokens, context * streams)
    return Capacity(
        max_context=context,
        max_streams=min(streams, blocks),
        blocks=blocks,
        block_size=block_size,
        prefill_tokens=prefill,
        vocabulary=model.vocabulary,
        parameters=model.parameters,
        is_recurrent=bool(model.state_tensors),
    )


def _state_bytes(model: StepManifest, profile: DeviceProfile, streams: int) -> int:
    return pool_rows(streams, is_padded=profile is not CPU) * model.state_bytes_per_stream


def _streams_with_state(
    model: StepManifest, limits: Limits, profile: DeviceProfile, memory: int
) -> int:
    """The most streams whose recurrent states leave them enough cache."""
    context = limits.max_context or min(model.context, profile.context)
    block_size = profile.block_size or context
    least_blocks = -(-context // block_size) if limits.max_context else 1
    for streams in range(limits.max_streams or profile.streams, 1, -1):
        state_bytes = _state_bytes(model, profile, streams)
        cache_bytes = max(streams, least_blocks) * block_size * model.cache_bytes_per_token
        if not limits.max_streams and profile is not CPU:
            cache_bytes = max(cache_bytes, memory // 2)
        if state_bytes + cache_bytes <= memory:
            return streams
    return 1


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.2f} MiB"
