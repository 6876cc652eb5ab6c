"""Recordings for Whisper. espeak-ng 1.51 spoke them, and they are stored as Opus."""

import functools
from pathlib import Path

import av
import numpy as np

FOLDER = Path(__file__).with_name("recordings")


@functools.cache
def recording(name):
    """The samples of `english` (4 s), `german` (5 s) or `story` (about a minute), at 16 kHz."""
    resampler = av.AudioResampler("flt", "mono", 16000)
    with av.open(str(FOLDER / f"{name}.ogg")) as file:
        frames = [
            out for frame in (*file.decode(audio=0), None) for out in resampler.resample(frame)
        ]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])
