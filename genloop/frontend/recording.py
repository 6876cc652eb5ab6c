"""A recording as Whisper reads it: one window after another, each from where the last left off."""

import reprlib
from typing import NamedTuple

import numpy as np

from genloop.frontend.mel import log_mel
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.limits import Capacity
from genloop.protocol.manifest import FRAMES_PER_TOKEN
from genloop.protocol.request import SAMPLING_RATE, Audio, Request
from genloop.protocol.sampling import TimestampRules
from genloop.text.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer


class Window(NamedTuple):
    """The input for one run of the encoder and the decoder."""

    features: bytes
    ids: list[int]
    blanks: list[tuple[int, ...]]
    """For each further token of the decoder's prompt, the ids from which the model chooses it.

    The language is detected in this way, so that the encoder need not run twice.
    """
    timestamps: TimestampRules | None


class Recording:
    def __init__(self, request: Request, tokenizer: Tokenizer, capacity: Capacity) -> None:
        audio = request.prompt
        assert isinstance(audio, Audio)
        if not (tokenizer.seq2seq and (speech := tokenizer.seq2seq.speech)):
            raise InvalidRequestError("this model takes text, and no audio")
        self._speech = speech
        self._start_id = tokenizer.seq2seq.decoder_start_id
        self._audio = audio
        _check_options(request)
        self._check_language_and_task()
        self.language = audio.language if speech.languages else "en"
        self.text_ids = min(tokenizer.end_ids)
        """The ids below this one are text."""
        self._previous_ids = self._encode_previous_text(tokenizer, capacity)
        self._features = log_mel(
            audio.samples, tokenizer.mel_filters, speech.hop, speech.window_frames
        )
        self._frames = len(audio.samples) // speech.hop
        self._first_frame = 0
        self.has_timestamps = audio.timestamps or self._frames > speech.window_frames

    @property
    def is_read(self) -> bool:
        return self._first_frame >= self._frames

    @property
    def window_seconds(self) -> tuple[float, float]:
        """When the current window starts and ends."""
        end = min(self._first_frame + self._speech.window_frames, self._frames)
        return self._seconds(self._first_frame), self._seconds(end)

    def window(self) -> Window:
        speech = self._speech
        part = self._features[:, self._first_frame :][:, : speech.window_frames]
        features = np.pad(part, [(0, 0), (0, speech.window_frames - part.shape[1])])
        ids = [*(() if self._first_frame else self._previous_ids), self._start_id]
        tail = [] if self.has_timestamps else [speech.no_timestamps_id]
        blanks = []
        if speech.languages:
            tail.insert(0, speech.tasks[self._audio.task])
            if self.language:
                ids.append(speech.languages[self.language])
            else:
                blanks = [tuple(speech.languages.values()), *((token,) for token in tail)]
        timestamps = TimestampRules(
            first_id=speech.no_timestamps_id + 1,
            text_ids=self.text_ids,
            max_initial=speech.max_initial_timestamp,
        )
        ids += [] if blanks else tail
        return Window(features.tobytes(), ids, blanks, timestamps if self.has_timestamps else None)

    def note_language(self, token: int) -> None:
        """If the language is still unknown and this token names one, take it."""
        codes = (code for code, own in self._speech.languages.items() if own == token)
        self.language = self.language or next(codes, None)

    def is_timestamp(self, token: int) -> bool:
        return token > self._speech.no_timestamps_id

    def time_of(self, timestamp: int) -> float:
        """The seconds from the recording's start to this timestamp of the current window."""
        return self._seconds(self._first_frame + self._frames_to(timestamp))

    def advance(self, timestamp: int | None = None) -> None:
        """Start the next window at this timestamp, or else at the end of the current one."""
        frames = self._frames_to(timestamp) if timestamp else 0
        self._first_frame += frames or self._speech.window_frames

    def _frames_to(self, timestamp: int) -> int:
        return (timestamp - self._speech.no_timestamps_id - 1) * FRAMES_PER_TOKEN

    def _seconds(self, frames: int) -> float:
        return frames * self._speech.hop / SAMPLING_RATE

    def _check_language_and_task(self) -> None:
        languages, tasks = self._speech.languages or ["en"], self._speech.tasks or ["transcribe"]
        for name, value, known in (
            ("language", self._audio.language, languages),
            ("task", self._audio.task, tasks),
        ):
            if value is not None and value not in known:
                raise InvalidRequestError(
                    f"{name} cannot be {reprlib.repr(value)}; this model has {', '.join(known)}"
                )

    def _encode_previous_text(self, tokenizer: Tokenizer, capacity: Capacity) -> list[int]:
        """As in Whisper's training, it may fill half of the context."""
        text, limit = self._audio.previous_text.strip(), capacity.max_context // 2 - 1
        if not text:
            return []
        if self._speech.previous_text_id is None:
            raise InvalidRequestError("this model takes no text beside the audio")
        ids = tokenizer.encode(f" {text[: limit * MAX_CHARACTERS_PER_TOKEN]}", False)
        if len(ids) > limit or len(text) > limit * MAX_CHARACTERS_PER_TOKEN:
            raise InvalidRequestError(f"the text beside the audio may have {limit} tokens at most")
        if max(ids) >= self.text_ids:
            raise InvalidRequestError("the text beside the audio holds a special token")
        return [self._speech.previous_text_id, *ids]


def _check_options(request: Request) -> None:
    options = request.options
    for name, is_given in (
        ("n", options.n > 1),
        ("structured_outputs", options.structured_outputs),
        ("return_logits", request.return_logits),
        ("max_tokens = 0", not options.max_tokens),
    ):
        if is_given:
            raise InvalidRequestError(f"{name} cannot go with audio")
