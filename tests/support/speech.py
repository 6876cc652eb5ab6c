"""Recordings for Whisper. espeak-ng 1.51 spoke them, and they are stored as Opus."""

import functools
import io
import wave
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


def encoded(samples, container, codec, rate=16000, layout="mono", title="", **options):
    """A file of these 16 kHz samples, with the same in each of its channels."""
    file = io.BytesIO()
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = 16000
    resampler = av.AudioResampler("flt", "mono", rate)
    blocks = [out.to_ndarray() for each in (frame, None) for out in resampler.resample(each)]
    interleaved = np.concatenate(blocks, 1).repeat(av.AudioLayout(layout).nb_channels, 1)
    frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file, "w", container, options=options) as output:
        output.metadata.update({"title": title} if title else {})
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def wav(data, rate=16000, channels=1):
    """A WAV file of these 16-bit samples, whatever its header then claims."""
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((channels, 2, rate, 0, "NONE", ""))
        output.writeframes(data)
    return file.getvalue()
