"""Segments as subtitles, in the formats SRT and WebVTT."""

import html
from collections.abc import Iterable, Iterator
from typing import Literal

from genloop.protocol.request import Segment


def subtitles(segments: Iterable[Segment], kind: Literal["srt", "vtt"]) -> Iterator[str]:
    """The file's text, a cue at a time."""
    if kind == "vtt":
        yield "WEBVTT\n\n"
    spoken = (segment for segment in segments if segment.text.strip())
    for number, segment in enumerate(spoken, 1):
        # A blank line would end the cue, and an arrow would begin another.
        text = " ".join(segment.text.split())
        if kind == "vtt":
            yield f"{time_span(segment)}\n{html.escape(text, quote=False)}\n\n"
        else:
            yield f"{number}\n{time_span(segment, ',')}\n{text.replace('-->', '-- >')}\n\n"


def time_span(segment: Segment, decimal_mark: str = ".") -> str:
    return f"{_clock(segment.start)} --> {_clock(segment.end)}".replace(".", decimal_mark)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
