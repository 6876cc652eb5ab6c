"""The `transcribe` command."""

import enum
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from genloop.cli import flags
from genloop.cli.console import argument_text, json_line, prepare_streams, progress, show
from genloop.cli.groups import Without
from genloop.cli.source import ModelSource
from genloop.client import Client, Completion, Stream
from genloop.client.audio_files import Samples, decode_audio, read_audio
from genloop.client.prompts import STANDARD_INPUT
from genloop.client.subtitles import subtitles, time_span
from genloop.protocol.errors import SetupError
from genloop.protocol.request import SAMPLING_RATE
from genloop.repository.exports import is_repository
from genloop.repository.source import is_onnx_file, takes_audio

# The smaller ones make many more mistakes outside English, and the larger are slow on a CPU.
DEFAULT_SPEECH_MODEL = "openai/whisper-small"


class Format(enum.StrEnum):
    text = "text"
    srt = "srt"
    vtt = "vtt"
    json = "json"


@dataclass(frozen=True, kw_only=True)
class SpeechSource(ModelSource):
    model: Annotated[str, Option(help=flags.MODEL_HELP)] = DEFAULT_SPEECH_MODEL

    def check(self) -> None:
        """Refuse a text model whose config shows that it is one, before its weights are fetched."""
        is_checkpoint = not (self.url or is_repository(self.model) or is_onnx_file(self.model))
        if is_checkpoint and not takes_audio(self.loading.served(self.model, self.settings).model):
            raise SetupError(
                f"{self.model} is not a speech model. Use one such as {DEFAULT_SPEECH_MODEL}."
            )


def transcribe(
    file: Annotated[
        Path, Argument(help="An audio or video file of up to 30 minutes, or - for standard input.")
    ],
    language: Annotated[
        str | None, Option(help="The spoken language's code, such as de. Default: detect it.")
    ] = None,
    translate: Annotated[
        bool, Option("--translate", help="Write English, whatever is spoken.")
    ] = False,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Write each segment on a line, after its times.")
    ] = False,
    kind: Annotated[
        Format, Option("--format", help="All but text always have timestamps.")
    ] = Format.text,
    prompt: Annotated[
        str | None, Option(help="A text whose spelling and style to follow, such as names.")
    ] = None,
    num_beams: flags.NumBeams = None,
    *,
    source: Annotated[SpeechSource, Without("lora", "speculate", "quantize")],
) -> None:
    """Write down what is said in FILE, as it is recognized."""
    prepare_streams()
    options: dict[str, Any] = flags.given(num_beams=num_beams) | {
        "language": language,
        "task": "translate" if translate else "transcribe",
        "timestamps": timestamps or kind is not Format.text,
        "prompt": prompt and argument_text(prompt),
    }
    samples = _read(file)
    seconds = len(samples) / SAMPLING_RATE
    source.check()
    with (
        source.reach(streams=1, beams=num_beams) as (url, name),
        Client(url, model=name, token_ids=False) as client,
    ):
        start = time.perf_counter()
        if kind is Format.json:
            _show_json(client.transcribe(samples, **options), seconds)
        elif options["timestamps"]:
            _show_segments(client.stream_transcribe(samples, **options), kind)
        else:
            _show_text(client.stream_transcribe(samples, **options))
        progress(f"{seconds:.1f} s of audio in {time.perf_counter() - start:.2f} s")


def _read(file: Path) -> Samples:
    if file != STANDARD_INPUT:
        return read_audio(file)
    if sys.stdin.isatty():
        raise SetupError("Give a file, or pipe a recording in.")
    return decode_audio(sys.stdin.buffer, "Standard input")


def _show_text(stream: Stream) -> None:
    has_begun = False
    try:
        for chunk in stream:
            text = chunk.text if has_begun else chunk.text.lstrip()
            has_begun |= bool(text)
            show(text)
    finally:
        if has_begun:
            show("\n")


def _show_segments(stream: Stream, kind: Format) -> None:
    segments = (segment for chunk in stream for segment in chunk.segments)
    pieces: Iterable[str]
    if kind is Format.text:
        pieces = (f"[{time_span(each)}] {' '.join(each.text.split())}\n" for each in segments)
    else:
        pieces = subtitles(segments, "srt" if kind is Format.srt else "vtt")
    for piece in pieces:
        show(piece)


def _show_json(result: Completion, seconds: float) -> None:
    record = {
        "text": result.text.strip(),
        "language": result.language,
        "duration": seconds,
        "segments": [asdict(segment) for segment in result.segments],
    }
    print(json_line(record, sys.stdout.encoding))
