"""Turns the tokens of a recording's windows into one transcript."""

from typing import NamedTuple

from genloop.frontend.output_state import OutputState
from genloop.frontend.recording import Recording
from genloop.protocol.messages import ResultArrays, TokenDetails, Update
from genloop.protocol.request import FinishReason, Output, Request, Segment, Transcript
from genloop.protocol.sampling import TokenLogprobs
from genloop.text.tokenizer import Tokenizer


class _Token(NamedTuple):
    id: int
    logprobs: list[TokenLogprobs]
    """It has one entry if the request wants them."""


class TranscriptionState(OutputState):
    """An `OutputState` that is given only the text which no later window will replace.

    With timestamps, that is each segment once the next has begun. A window that ends within a
    segment leaves it to the next window, which starts where that segment does.
    """

    def __init__(
        self, request: Request, recording: Recording, index: int, tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, [], index, tokenizer)
        self.recording = recording
        self.awaits_window = False
        """Whether a window has ended, and the next is yet to be sent to the engine."""
        self._open: list[_Token] = []
        """The tokens of the segment that has not ended."""
        self._last_end: int | None = None
        """The timestamp that ended this window's last segment."""
        self._segments: list[Segment] = []
        self._emitted: list[str] = []
        self._segmented_characters = self._segmented_tokens = 0

    @property
    def has_news(self) -> bool:
        return super().has_news or bool(self._segments)

    def add(self, update: Update, arrays: ResultArrays) -> None:
        if self.finish_reason or self.error:
            return
        logprobs = update.details.logprobs if update.details else []
        ends_with_end_id = update.finish_reason is FinishReason.STOP
        for place, token in enumerate(update.tokens[: -1 if ends_with_end_id else None]):
            self._push(_Token(token, logprobs[place : place + 1]))
            if self.finish_reason or self.error:
                return
        if update.finish_reason:
            self._end_window(update.finish_reason)

    def take(self) -> Output:
        output = super().take()
        output.transcript = Transcript(self.recording.language, self._segments)
        self._segments = []
        return output

    def _push(self, token: _Token) -> None:
        recording = self.recording
        recording.note_language(token.id)
        if token.id < recording.text_ids:
            self._open.append(token)
            if not recording.has_timestamps:
                self._release([token])
            if self.finish_reason:
                self._end_segment(*recording.window_seconds)
        elif recording.has_timestamps and recording.is_timestamp(token.id):
            if self._open and recording.is_timestamp(self._open[-1].id):
                self._end_timed_segment()
            self._open.append(token)

    def _end_window(self, reason: FinishReason) -> None:
        recording = self.recording
        last_stamps = [recording.is_timestamp(token.id) for token in self._open[-2:]]
        if last_stamps == [False, True]:
            self._end_timed_segment()  # No speech follows in this window.
            recording.advance()
        elif self._last_end is None:
            self._end_segment(*recording.window_seconds)
            recording.advance()
        else:
            recording.advance(self._last_end)
        self._open, self._last_end = [], None
        if recording.is_read:
            self.finish(reason)
        self.awaits_window = not (self.finish_reason or self.error)

    def _end_timed_segment(self) -> None:
        first, self._last_end = self._open[0].id, self._open[-1].id
        self._end_segment(self.recording.time_of(first), self.recording.time_of(self._last_end))

    def _end_segment(self, start: float, end: float) -> None:
        words = [token for token in self._open if token.id < self.recording.text_ids]
        self._open = []
        if self.recording.has_timestamps:
            self._release(words)
        ids = [token.id for token in words]
        text = self._tokenizer.decode(ids)
        if self.finish_reason:  # A stop string or a stop rule has cut it short.
            ids = ids[: self._length - self._segmented_tokens]
            text = "".join(self._emitted)[self._segmented_characters :]
        self._segmented_characters += len(text)
        self._segmented_tokens += len(ids)
        if text:
            self._segments.append(Segment(start, end, text, ids))

    def _emit(self, text: str) -> None:
        self._emitted.append(text)
        super()._emit(text)

    def _release(self, tokens: list[_Token]) -> None:
        logprobs = [each for token in tokens for each in token.logprobs]
        details = TokenDetails(logprobs, [], None)
        super().add(Update(0, [token.id for token in tokens], details=details), ResultArrays())
