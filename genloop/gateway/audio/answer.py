"""A transcript in each of OpenAI's response formats, and as its events."""

import itertools
import math
import statistics
import zlib
from collections.abc import Iterator

from genloop.client import Chunk
from genloop.client.speech import SpeechQuestion
from genloop.client.subtitles import subtitles
from genloop.gateway.answers import Json, StreamedAnswer, WholeAnswer, event, to_json
from genloop.gateway.errors import ApiError
from genloop.gateway.requests import Task

FORMATS = {
    "json": b"application/json",
    "text": b"text/plain; charset=utf-8",
    "verbose_json": b"application/json",
    "srt": b"text/plain; charset=utf-8",
    "vtt": b"text/vtt; charset=utf-8",
}
"""Each response format, with its content type."""
_FRAMES_PER_SECOND = 100
_DONE = event("[DONE]")


class StreamedTranscript(StreamedAnswer):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._deltas: list[str] = []

    def encode_chunk(self, index: int, chunk: Chunk) -> bytes:
        # Whisper begins its text with a space.
        delta = chunk.text if self._deltas else chunk.text.lstrip()
        if not delta:
            return b""
        self._deltas.append(delta)
        return event(to_json({"type": "transcript.text.delta", "delta": delta}))

    def ending(self) -> bytes:
        done = {"type": "transcript.text.done", "text": "".join(self._deltas)}
        return event(to_json(done)) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(to_json(error.body)) + _DONE


class WholeTranscript(WholeAnswer):
    """The model is not asked to stream, so it sends one chunk."""

    def __init__(
        self, task: Task, question: SpeechQuestion, kind: str, action: str, temperature: float
    ) -> None:
        """`kind` is one of `FORMATS`, and `action` is transcribe or translate."""
        super().__init__(task)
        self.content_type = FORMATS[kind]
        self._question = question
        self._kind = kind
        self._action = action
        self._temperature = temperature
        self._body = ""

    def keep_chunk(self, index: int, chunk: Chunk) -> None:
        match self._kind:
            case "text":
                self._body = f"{chunk.text.strip()}\n"
            case "srt" | "vtt" as kind:
                self._body = "".join(subtitles(chunk.segments, kind))
            case _:
                self._body = to_json(self._as_json(chunk))

    def pieces(self) -> Iterator[bytes]:
        yield self._body.encode()

    def _as_json(self, chunk: Chunk) -> Json:
        seconds = self._question.seconds
        usage = {"type": "duration", "seconds": math.ceil(seconds)}
        body = {"text": chunk.text.strip(), "usage": usage}
        if self._kind == "json":
            return body
        about = {"task": self._action, "language": chunk.language, "duration": seconds}
        return about | body | {"segments": [*self._segments(chunk)]}

    def _segments(self, chunk: Chunk) -> Iterator[Json]:
        logprobs = (token.logprob for token in chunk.logprobs or ())
        for number, segment in enumerate(chunk.segments):
            own = [*itertools.islice(logprobs, len(segment.token_ids))]
            data = segment.text.encode()
            yield {
                "id": number,
                "seek": round(segment.start * _FRAMES_PER_SECOND),
                "start": segment.start,
                "end": segment.end,
                "text": segment.text,
                "tokens": segment.token_ids,
                "temperature": self._temperature,
                "avg_logprob": statistics.fmean(own) if own else None,
                "compression_ratio": len(data) / len(zlib.compress(data)),
                "no_speech_prob": None,
            }
