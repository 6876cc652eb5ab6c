"""Whisper's log-mel spectrogram, as transformers' feature extractor computes it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_LOG_OF_SILENCE = -10
_DYNAMIC_RANGE = 8
"""In powers of ten below the loudest value. Anything quieter is raised to that level."""
_FRAMES_AT_ONCE = 128
"""Few enough to stay in the processor's cache."""


def log_mel(samples: Floats, filters: Floats, hop: int, least_frames: int) -> Floats:
    """The features as `[mel bins, frames]`. A shorter recording is padded with silence.

    `filters` is `[frequencies, mel bins]`.
    """
    size = 2 * (len(filters) - 1)
    frames = max(len(samples) // hop, least_frames)
    # The frames that would hold only padding need no transform.
    padded_length = max(len(samples), min(len(samples) + size, least_frames * hop))
    samples = np.pad(samples, (0, padded_length - len(samples)))
    windows = sliding_window_view(np.pad(samples, size // 2, "reflect"), size)[::hop][:frames]
    hann = np.hanning(size + 1)[:-1]

    logs = np.full((frames, filters.shape[1]), _LOG_OF_SILENCE, np.float32)
    for start in range(0, len(windows), _FRAMES_AT_ONCE):
        spectrum = np.fft.rfft(windows[start : start + _FRAMES_AT_ONCE] * hann)
        mel = (spectrum.real**2 + spectrum.imag**2) @ filters
        logs[start : start + len(mel)] = np.log10(mel.clip(min=10.0**_LOG_OF_SILENCE))
    features: Floats = (logs.clip(min=logs.max() - _DYNAMIC_RANGE).T + 4) / 4
    return features
