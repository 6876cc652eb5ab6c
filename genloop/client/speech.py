"""A recording as a request, and its transcript as the fields of chunks."""

import io
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from genloop.client.audio_files import decode_audio, read_audio
from genloop.client.protobuf import output_values
from genloop.client.question import Inputs, Question, SamplingOptions
from genloop.client.results import Chunk
from genloop.dialects.audio import check_samples
from genloop.dialects.options import convert
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import SAMPLING_RATE, Transcript
from genloop.protocol.tensor import Signature

Recording = str | os.PathLike[str] | bytes | bytearray | NDArray[np.floating[Any]]
"""A file's path, a file's contents, or the samples of one channel at 16 kHz."""

_decode_transcript = msgspec.json.Decoder(Transcript).decode


class SpeechOptions(SamplingOptions, total=False):
    """The keyword arguments of `transcribe`. docs/speech.md describes these four."""

    language: str | None
    task: Literal["transcribe", "translate"]
    timestamps: bool
    prompt: str | None


class SpeechQuestion(Question):
    """A request that is ready to be sent once it has been given its recording."""

    def __init__(self, options: Mapping[str, object], streaming: bool, with_ids: bool) -> None:
        rest = dict(options)
        prompt = convert("prompt", rest.pop("prompt", None), str | None)
        previous: Inputs = {"text_input": [prompt.encode()]} if prompt else {}
        super().__init__(previous, rest, streaming, with_ids)
        self.seconds = 0.0

    def load(self, recording: Recording) -> None:
        """Decode and check the recording, which may take seconds."""
        samples = _samples_of(recording)
        check_samples(samples)
        self.inputs["audio"] = samples
        self.seconds = len(samples) / SAMPLING_RATE

    @property
    def outputs(self) -> list[str]:
        return [*super().outputs, "transcript"]

    def check_model(self, name: str, inputs: Signature, outputs: Signature) -> None:
        super().check_model(name, inputs, outputs)
        if "audio" not in inputs or "transcript" not in outputs:
            raise InvalidRequestError(
                f"{name} takes no audio: its config lacks the input audio or the output "
                "transcript. It is a text model that an older genloop exported, or a model in "
                "front whose config must be written again with genloop front --overwrite"
            )

    def take_inputs(self) -> Inputs:
        # The request has its own copy of the samples, which may be 115 MB.
        inputs = dict(self.inputs)
        del self.inputs["audio"]
        return inputs

    def chunks(self, response: Any) -> list[Chunk]:
        transcript = _decode_transcript(output_values(response)["transcript"][0])
        return [
            replace(chunk, language=transcript.language, segments=tuple(transcript.segments))
            for chunk in super().chunks(response)
        ]


def _samples_of(recording: Recording) -> NDArray[Any]:
    if isinstance(recording, str | os.PathLike):
        return read_audio(recording)
    if isinstance(recording, bytes | bytearray):
        return decode_audio(io.BytesIO(recording), "audio")
    if isinstance(recording, np.ndarray):
        return recording
    raise InvalidRequestError(
        "audio must be a path, a file's bytes or a NumPy array of samples, "
        f"not a {type(recording).__name__}"
    )
