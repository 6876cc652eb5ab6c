"""Decodes audio files to the samples that a speech model takes, with FFmpeg through PyAV."""

import contextlib
import io
import itertools
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from genloop.protocol.errors import InvalidRequestError, SetupError
from genloop.protocol.request import MAX_AUDIO_SECONDS, SAMPLING_RATE

Samples = NDArray[np.float32]

MAX_PIPED_BYTES = 1 << 30
MAX_RATE = 768_000
MAX_DECODED_SAMPLES = 1 << 30
"""Over all channels, at the file's own rate. It bounds the work that a small file can cause."""

_FORMATS = "WAV, AIFF, FLAC, MP3, AAC, Ogg, MP4 or WebM"
_OPTIONS = {
    # Playlists and the like name other files and URLs, which FFmpeg would open.
    "format_whitelist": "wav,aiff,flac,mp3,aac,ogg,mov,matroska",
    "protocol_whitelist": "none",
    # Opening a file would otherwise decode its first pictures, whatever their size.
    "max_pixels": "1",
}
# These state their duration. For the others, FFmpeg estimates it from the file's size.
_EXACT_FORMATS = ("aiff", "flac", "mov", "matroska")
_SLACK_SECONDS = 0.5
# A program that writes WAV to a pipe cannot know the size, and states about 2 or 4 GiB.
_UNKNOWN_WAV_SIZE = 0x7F00_0000
_SLACK_WAV_BYTES = 64
# A sound file may have a few bad packets, such as the tags between MP3 files that were joined.
_MAX_BAD_PACKETS = 8
_MAX_FORMAT_CHANGES = 256
_BLOCK_SAMPLES = 1 << 14


@contextlib.contextmanager
def needs_audio_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"Reading audio files needs the package {error.name}. Install genloop's audio extra."
        ) from error


def read_audio(path: str | os.PathLike[str]) -> Samples:
    try:
        with Path(path).open("rb") as file:
            return decode_audio(file, os.fspath(path))
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be read: {error.strerror}") from error


def decode_audio(file: BinaryIO, name: str, stop: threading.Event | None = None) -> Samples:
    """The file's first audio stream, as one channel at 16 kHz. An error begins with `name`.

    Another thread may set `stop`, once nobody waits for the result.
    """
    blocks = [np.empty(0, np.float32)]
    for block in _blocks(file, name):
        if stop and stop.is_set():
            break
        blocks.append(block)
    return np.concatenate(blocks)[: MAX_AUDIO_SECONDS * SAMPLING_RATE]


def _blocks(file: BinaryIO, name: str) -> Iterator[Samples]:
    with needs_audio_extra():
        import av

    if not file.seekable():
        file = _read_pipe(file, name)
    _check_size(file, name)
    # Before version 19, PyAV must be told to accept tags that are not UTF-8. Since then it does so
    # by itself, and has no such argument.
    is_strict = int(av.__version__.partition(".")[0]) < 19
    leniency: dict[str, Any] = {"metadata_errors": "replace"} if is_strict else {}
    try:
        container = av.open(file, "r", options=_OPTIONS, **leniency)
    except (av.FFmpegError, OSError, ValueError):
        raise InvalidRequestError(
            f"{name} is not a {_FORMATS} file, or else it is damaged or cut short"
        ) from None
    with container:
        if not container.streams.audio:
            raise InvalidRequestError(f"{name} has no audio stream")
        frames = _whole(_within_limits(_frames(container, name), name), container, name)
        try:
            for number, (_, run) in enumerate(itertools.groupby(frames, _format_of)):
                if number > _MAX_FORMAT_CHANGES:
                    raise InvalidRequestError(
                        f"{name} changes its rate or channels more than {_MAX_FORMAT_CHANGES} times"
                    )
                yield from _resampled(run)
        except av.FFmpegError as error:
            raise InvalidRequestError(
                f"{name} cannot be decoded, and may be damaged or cut short: {error.strerror}"
            ) from None


def _read_pipe(pipe: BinaryIO, name: str) -> BinaryIO:
    """An MP4 file may have its index at its end, so FFmpeg must be able to seek."""
    data = pipe.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise InvalidRequestError(
            f"{name} has more than {MAX_PIPED_BYTES >> 20} MiB, which is the limit for a pipe"
        )
    return io.BytesIO(data)


def _check_size(file: BinaryIO, name: str) -> None:
    """FFmpeg reads a WAV file to its end, and does not say that the header promised more."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = file.read(12)
    file.seek(0)
    if not header:
        raise InvalidRequestError(f"{name} is empty")
    stated = int.from_bytes(header[4:8], "little") + 8
    is_wav = header.startswith(b"RIFF") and header.endswith(b"WAVE")
    if is_wav and size + _SLACK_WAV_BYTES < stated < _UNKNOWN_WAV_SIZE:
        raise InvalidRequestError(f"{name} is cut short: it has {size} of its {stated} bytes")


def _frames(container: Any, name: str) -> Iterator[Any]:
    import av

    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise InvalidRequestError(f"{name} has audio in a codec that FFmpeg cannot decode")
    bad_packets = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad_packets += 1
            if bad_packets > _MAX_BAD_PACKETS:
                raise


def _within_limits(frames: Iterable[Any], name: str) -> Iterator[Any]:
    """A frame is counted before it is resampled, since at a low rate that multiplies its size."""
    seconds, samples = 0.0, 0
    for frame in frames:
        if not 0 < frame.sample_rate <= MAX_RATE:
            raise InvalidRequestError(
                f"{name} has a rate of {frame.sample_rate} Hz; the limit is {MAX_RATE} Hz"
            )
        seconds += frame.samples / frame.sample_rate
        samples += frame.samples * frame.layout.nb_channels
        _check_duration(seconds, name)
        if samples > MAX_DECODED_SAMPLES:
            raise InvalidRequestError(
                f"{name} has more than {MAX_DECODED_SAMPLES} samples in its channels; "
                "convert it to fewer channels or a lower rate"
            )
        yield frame


def _check_duration(seconds: float, name: str) -> None:
    # An encoder pads a recording, so one of just the longest duration decodes to a little more.
    if seconds > MAX_AUDIO_SECONDS + _SLACK_SECONDS:
        raise InvalidRequestError(
            f"{name} lasts longer than the limit of {MAX_AUDIO_SECONDS // 60} minutes; split it"
        )


def _whole(frames: Iterable[Any], container: Any, name: str) -> Iterator[Any]:
    """Refuse a file whose frames end before the time that it states."""
    stated = _stated_seconds(container)
    _check_duration(stated, name)
    end = 0.0
    for frame in frames:
        end = max(end, frame.time or 0) + frame.samples / frame.sample_rate
        yield frame
    if end < stated - _SLACK_SECONDS:
        raise InvalidRequestError(f"{name} is cut short: it has {end:.1f} of its {stated:.1f} s")
    if not end:
        raise InvalidRequestError(f"{name} has no samples, and may be cut short")


def _stated_seconds(container: Any) -> float:
    """This is 0 if the file does not say."""
    stream = container.streams.audio[0]
    if container.format.name.split(",")[0] not in _EXACT_FORMATS:
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # The container's duration is that of its longest stream, in microseconds.
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0


def _format_of(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _resampled(frames: Iterable[Any]) -> Iterator[Samples]:
    """Frames of one format, as one channel at 16 kHz."""
    import av

    blocks = _through(av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES), frames)
    for frame in _through(av.AudioResampler(rate=SAMPLING_RATE), map(_mixed, blocks)):
        yield frame.to_ndarray()[0]


def _mixed(frame: Any) -> Any:
    """The mean of the channels. FFmpeg's own mixing knows only the usual speaker layouts."""
    import av

    mean = frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)
    mixed = av.AudioFrame.from_ndarray(mean[None], "flt", "mono")
    mixed.sample_rate = frame.sample_rate
    return mixed


def _through(resampler: Any, frames: Iterable[Any]) -> Iterator[Any]:
    for frame in itertools.chain(frames, [None]):  # None flushes it.
        yield from resampler.resample(frame)
