"""How the tokens of Whisper's windows become a transcript, and how much audio may be open."""

import numpy as np
import pytest

from genloop.frontend.admission import Admission
from genloop.frontend.recording import Recording
from genloop.frontend.transcription import TranscriptionState
from genloop.protocol.errors import InvalidRequestError, OverloadedError
from genloop.protocol.limits import Capacity
from genloop.protocol.manifest import Seq2Seq, Speech
from genloop.protocol.messages import ResultArrays, Update
from genloop.protocol.request import Audio, FinishReason, Options, Request
from genloop.text.tokenizer import Tokenizer
from tests.support.checkpoints import END_ID, START_ID, byte_tokenizer

GERMAN, FRENCH, TRANSCRIBE, NO_TIMESTAMPS = range(300, 304)


def transcribing(seconds, languages=True, stop=(), **given):
    speech = Speech(
        hop=160,
        window_frames=3000,
        languages={"de": GERMAN, "fr": FRENCH} if languages else {},
        tasks={"transcribe": TRANSCRIBE} if languages else {},
        previous_text_id=None,
        no_timestamps_id=NO_TIMESTAMPS,
        max_initial_timestamp=50,
    )
    seq2seq = Seq2Seq(decoder_start_id=START_ID, speech=speech)
    tokenizer = Tokenizer(byte_tokenizer(), None, (END_ID,), None, None, seq2seq, np.ones((201, 2)))
    request = Request(Audio(np.zeros(seconds * 16000, np.float32), **given), Options(stop=stop))
    recording = Recording(request, tokenizer, Capacity(64, 1, 1, 64, 8, 2000))
    return TranscriptionState(request, recording, 0, tokenizer)


def feed(state, *parts, reason=None):
    """A float is a timestamp in seconds. Returns the new text, and the new segments."""
    tokens = []
    for part in parts:
        if isinstance(part, str):
            tokens += byte_tokenizer().encode(part).ids
        else:
            tokens.append(part if isinstance(part, int) else NO_TIMESTAMPS + 1 + round(part * 50))
    state.add(Update(0, tokens, reason), ResultArrays())
    output = state.take()
    return output.text, [(each.start, each.end, each.text) for each in output.transcript.segments]


def test_an_unfinished_segment_is_left_to_the_next_window():
    state = transcribing(50)
    assert state.recording.window().blanks == [(GERMAN, FRENCH), (TRANSCRIBE,)]
    assert feed(state, FRENCH, TRANSCRIBE, 0.0, "un", 12.0) == ("", [])
    assert feed(state, 12.0, "deux") == ("un", [(0, 12, "un")])
    assert feed(state, "trois", reason=FinishReason.LENGTH) == ("", [])
    assert (state.awaits_window, state.recording.window_seconds) == (True, (12, 42))
    assert state.recording.window().ids == [START_ID, FRENCH, TRANSCRIBE]

    ended = feed(state, 1.0, "deux", 9.0, END_ID, reason=FinishReason.STOP)
    assert ended == ("deux", [(13, 21, "deux")])
    assert state.recording.window_seconds == (42, 50)
    assert feed(state, 0.0, "fin", END_ID, reason=FinishReason.STOP) == ("fin", [(42, 50, "fin")])
    assert (state.awaits_window, state.finish_reason) == (False, "stop")


def test_without_timestamps_each_token_is_final():
    state = transcribing(3, language="de")
    assert state.recording.window().ids == [START_ID, GERMAN, TRANSCRIBE, NO_TIMESTAMPS]
    assert feed(state, "a", 1.0) == ("a", [])
    assert feed(state, "b", reason=FinishReason.LENGTH) == ("b", [(0, 3, "ab")])
    assert state.finish_reason == "length"


def test_a_stop_string_cuts_the_segments_too():
    state = transcribing(50, language="de", stop=("cd",))
    cut = feed(state, 0.0, "a", 1.0, 1.0, "bcde", 2.0, 2.0, "f", 3.0, 3.0)
    assert cut == ("ab", [(0, 1, "a"), (1, 2, "b")])
    assert (state.awaits_window, state.finish_reason) == (False, "stop")
    assert feed(transcribing(3, language="de", stop=("cd",)), "bcde") == ("b", [(0, 3, "b")])


def test_a_model_for_english_alone_takes_no_other_language_or_task():
    recording = transcribing(1, languages=False, language="en").recording
    assert (recording.window().ids, recording.language) == ([START_ID, NO_TIMESTAMPS], "en")
    for given in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(InvalidRequestError, match="cannot be"):
            transcribing(1, languages=False, **given)


def test_open_requests_hold_four_hours_of_audio_at_most():
    admission = Admission(100)
    tickets = [admission.reserve(1, audio_seconds=1800) for _ in range(8)]
    with pytest.raises(OverloadedError, match="hold 14400 s of audio"):
        admission.reserve(1, audio_seconds=1)
    admission.give_back(tickets[0], 1)
    assert admission.reserve(1, audio_seconds=1800)
