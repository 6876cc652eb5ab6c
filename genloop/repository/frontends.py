"""How many frontend processes a replica on a GPU gets when the operator does not say."""

import os

from genloop.device.driver import gpu_count, total_memory
from genloop.protocol.limits import DEFAULT_GPU_STREAMS
from genloop.protocol.settings import Settings

_MAX_BY_DEFAULT = 4
_CORES_PER_FRONTEND = 4
_STREAMS_PER_FRONTEND = 16
_RECORDINGS_PER_FRONTEND = 8
"""A spectrogram takes a frontend several times as long as the GPU takes to encode it."""
# Each frontend holds a CUDA context of about 0.5 GiB, which a small card cannot spare.
_GPU_BYTES_PER_FRONTEND = 8 << 30


def frontends_for_this_machine(settings: Settings, is_speech: bool = False) -> int:
    """An export for GPUs that this machine lacks gets one, which fits anywhere."""
    if max(settings.gpus) >= gpu_count():
        return 1
    cores = len(os.sched_getaffinity(0)) // len(settings.gpus)
    memory = min(total_memory(gpu) // settings.gpus.count(gpu) for gpu in settings.gpus)
    streams = settings.limits.max_streams or DEFAULT_GPU_STREAMS
    return choose_frontends(cores, memory, streams, is_speech)


def choose_frontends(cores: int, gpu_bytes: int, streams: int, is_speech: bool = False) -> int:
    """The arguments are one replica's share."""
    affordable = min(cores // _CORES_PER_FRONTEND, gpu_bytes // _GPU_BYTES_PER_FRONTEND)
    useful = streams // (_RECORDINGS_PER_FRONTEND if is_speech else _STREAMS_PER_FRONTEND)
    return max(1, min(affordable, useful, _MAX_BY_DEFAULT))
