"""The form of a transcription or a translation, as the answer that it asks for."""

import io
import reprlib
from typing import Any

import msgspec

from genloop.client.speech import SpeechQuestion
from genloop.dialects.options import convert
from genloop.gateway.answers import Answer
from genloop.gateway.audio.answer import FORMATS, StreamedTranscript, WholeTranscript
from genloop.gateway.keys import UnknownKeys
from genloop.gateway.requests import Task, check_options
from genloop.gateway.shapes import Lacking, read_body
from genloop.protocol.errors import InvalidRequestError

_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_NO_SPEAKERS = Lacking("Whisper does not tell speakers apart")
_LACKING = {
    "chunking_strategy": Lacking("a recording is read in Whisper's own windows", ("auto",)),
    "include": Lacking("verbose_json has each segment's avg_logprob"),
    "keywords": Lacking("put them in prompt"),
    "known_speaker_names": _NO_SPEAKERS,
    "known_speaker_references": _NO_SPEAKERS,
    "languages": Lacking("give one language, or leave it to be detected"),
    # These are the names that the Python clients and vLLM have.
    "task": Lacking("the route chooses between transcribing and translating"),
    "timestamps": Lacking("use the response_format verbose_json, srt or vtt"),
    "to_language": Lacking("/v1/audio/translations writes only English", ("en",)),
}


class _Body(msgspec.Struct):
    file: Any = None
    language: str | None = None
    prompt: str | None = None
    response_format: str = "json"
    timestamp_granularities: str | list[str] = []
    stream: str = "false"


def read_transcription(task: str, form: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a form of the route for this task. Its question has yet to be given the recording."""
    body, given = read_body(form, _Body, _LACKING, unknown, {})
    if not isinstance(body.file, io.BytesIO):
        raise InvalidRequestError("file is missing; upload the recording in a field of that name")
    kind, stream = body.response_format, convert("stream", body.stream, bool)
    if kind not in FORMATS:
        raise InvalidRequestError(
            f"response_format cannot be {reprlib.repr(kind)}; use one of {', '.join(FORMATS)}"
        )
    if stream and kind in _TIMED_FORMATS:
        raise InvalidRequestError(f"stream cannot go with {kind}, since its events have only text")
    timestamps = _asks_for_segments(body.timestamp_granularities) or kind in _TIMED_FORMATS
    checked = check_options(given)
    given |= {"language": body.language, "task": task, "timestamps": timestamps}
    if kind == "verbose_json":
        given["logprobs"] = 0
    question = SpeechQuestion(given | {"prompt": body.prompt}, stream, with_ids=False)
    work = Task(model=model, questions=[question], n=1, stop=checked.stop, keys=frozenset(form))
    if stream:
        return StreamedTranscript(work)
    temperature = checked.temperature if "temperature" in given else 0.0
    return WholeTranscript(work, question, kind, task, temperature)


def _asks_for_segments(given: str | list[str]) -> bool:
    for granularity in [given] if isinstance(given, str) else given:
        if granularity != "segment":
            raise InvalidRequestError(
                f"timestamp_granularities cannot have {reprlib.repr(granularity)}; genloop times "
                "segments and not words, so use segment"
            )
    return bool(given)
