"""Whisper's log-mel spectrogram, as transformers' feature extractor computes it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_LOG_OF_SILENCE = -10
_DYNAMIC_RANGE = 8
"""In powers of ten below the loudest value. Anything quieter is raised to that level."""
_FRAMES_AT_ONCE = 192
"""Few enough to stay in the processor's cache."""
_threads = ThreadPoolExecutor(6, "genloop-mel")
"""One core takes longer over a window than a GPU takes to encode it."""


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
    bands, weights = _bands(filters)
    logs = np.full((filters.shape[1], frames), _LOG_OF_SILENCE, np.float32)

    def transform(start: int) -> None:
        spectrum = np.fft.rfft(windows[start : start + _FRAMES_AT_ONCE] * hann)
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T, np.float32)
        # A matrix product would wake BLAS's threads, which spin on every core and slow the server.
        mel = np.einsum("bk,bkt->bt", weights, power[bands])
        logs[:, start : start + len(spectrum)] = np.log10(mel.clip(min=10.0**_LOG_OF_SILENCE))

    list(_threads.map(transform, range(0, len(windows), _FRAMES_AT_ONCE)))
    features: Floats = (logs.clip(min=logs.max() - _DYNAMIC_RANGE) + 4) / 4
    return features


def _bands(filters: Floats) -> tuple[NDArray[np.intp], Floats]:
    """The few neighbouring frequencies that each filter spans, and its weights for them.

    Both are `[mel bins, width]`. A narrower filter has weights of zero to spare.
    """
    is_spanned = filters.T != 0
    width = is_spanned.sum(axis=1).max()
    lowest = is_spanned.argmax(axis=1).clip(max=len(filters) - width)
    bands = lowest[:, None] + np.arange(width)
    return bands, np.take_along_axis(filters.T, bands, axis=1).astype(np.float32)
