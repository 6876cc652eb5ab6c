"""Reads the audio of a request, and the options that only a speech model has."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.dialects.options import convert
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import MAX_AUDIO_SECONDS, SAMPLING_RATE, Audio

MAX_SAMPLES = MAX_AUDIO_SECONDS * SAMPLING_RATE
OPTIONS: dict[str, Any] = {"language": str | None, "task": str | None, "timestamps": bool}
# Full scale is 1. A recording may clip a little, but 16-bit values are thousands of times as large.
_MAX_AMPLITUDE = 16


def check_samples(samples: NDArray[Any]) -> None:
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise InvalidRequestError(
            f"audio must be the floats of one channel, not {samples.dtype} {list(samples.shape)}"
        )
    if not samples.size:
        raise InvalidRequestError("audio is empty")
    if samples.size > MAX_SAMPLES:
        raise InvalidRequestError(
            f"audio lasts {samples.size / SAMPLING_RATE:.1f} s at {SAMPLING_RATE} Hz; the limit is "
            f"{MAX_AUDIO_SECONDS} s"
        )
    peak = np.maximum(samples.max(), -samples.min())
    if not peak <= _MAX_AMPLITUDE:
        raise InvalidRequestError(f"audio must be scaled to run from -1 to 1, and reaches {peak}")


def take_audio(samples: NDArray[Any], previous_text: str, given: dict[str, Any]) -> Audio:
    """Check the samples, and take their options out of `given`."""
    check_samples(samples)
    values = {name: given.pop(name, None) for name in OPTIONS}
    options = {
        name: convert(name, value, OPTIONS[name])
        for name, value in values.items()
        if value not in (None, "")
    }
    # A copy, because Triton's tensor lies in shared memory, which a queued request should not hold.
    return Audio(samples.astype(np.float32), previous_text=previous_text, **options)
