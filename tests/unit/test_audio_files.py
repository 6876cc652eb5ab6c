"""Decoding audio files, and writing subtitles."""

import io
import os
import sys
import threading

import av
import numpy as np
import pytest

from genloop import InvalidRequestError, Segment, SetupError
from genloop.client import audio_files
from genloop.client.audio_files import decode_audio, read_audio
from genloop.client.subtitles import subtitles
from tests.support.speech import FOLDER, encoded, wav

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(32000) / 16000)).astype(np.float32)
PCM = (TONE * 32767).astype("<i2").tobytes()


def decode(data):
    return decode_audio(io.BytesIO(data), "file")


def refusal(data):
    with pytest.raises(InvalidRequestError) as caught:
        decode(data)
    return str(caught.value)


def check_tone(samples, seconds=2):
    assert samples.dtype == np.float32
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.1 * seconds)
    middle = samples[8000:24000]
    assert np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(TONE.std(), rel=0.15)


def video(container, codec, with_sound):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        pictures = output.add_stream("mpeg4", 1, width=64, height=64)
        if with_sound:
            sound = output.add_stream(codec, 16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(TONE[None], "flt", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            output.mux([*sound.encode(frame), *sound.encode(None)])
        for _ in range(5):
            black = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
            output.mux(pictures.encode(black))
        output.mux(pictures.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_s16le", 16000, "mono"),
        ("wav", "pcm_u8", 8000, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_s24le", 96000, "5.1"),
        ("wav", "pcm_f32le", 16000, "mono"),
        ("aiff", "pcm_s16be", 22050, "stereo"),
        ("flac", "flac", 44100, "7.1"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("adts", "aac", 32000, "mono"),
        ("ogg", "libopus", 48000, "stereo"),
        ("ipod", "aac", 44100, "stereo"),
        ("mp4", "aac", 48000, "7.1"),
        ("webm", "libopus", 48000, "mono"),
    ],
    ids=str,
)
def test_formats_rates_and_channels(kind):
    check_tone(decode(encoded(TONE, *kind)))


@pytest.mark.parametrize("kind", [("wav", "pcm_s16le"), ("mp3", "libmp3lame")], ids=str)
def test_a_title_in_latin_1(kind):
    data = encoded(TONE, *kind, title="cafe noir")
    assert b"cafe" in data
    check_tone(decode(data.replace(b"cafe", "café".encode("latin-1"))))


def test_channels_that_have_no_layout():
    check_tone(decode(wav(np.frombuffer(PCM, "<i2").repeat(11).tobytes(), channels=11)))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_the_sound_of_a_longer_video(container):
    check_tone(decode(video(container, "aac", with_sound=True)))


def test_files_that_were_written_as_a_stream():
    check_tone(decode(encoded(TONE, "webm", "libopus", 48000, live="1")))
    check_tone(decode(encoded(TONE, "mp4", "aac", movflags="frag_keyframe+empty_moov")))
    whole, unknown = wav(PCM), b"\xff" * 4
    check_tone(decode(whole[:4] + unknown + whole[8:40] + unknown + whole[44:]))


def test_joined_files_of_two_rates():
    parts = [encoded(TONE, "mp3", "libmp3lame", rate) for rate in (44100, 22050)]
    check_tone(decode(b"".join(parts)), seconds=4)


def test_a_pipe(monkeypatch):
    def piped(data):
        reader, writer = os.pipe()
        os.write(writer, data)
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            return decode_audio(pipe, "file")

    data = encoded(TONE, "ipod", "aac")
    check_tone(piped(data))
    monkeypatch.setattr(audio_files, "MAX_PIPED_BYTES", 100)
    with pytest.raises(InvalidRequestError, match="the limit for a pipe"):
        piped(data)


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_s16le"),
        ("aiff", "pcm_s16be"),
        ("flac", "flac"),
        ("ipod", "aac"),
        ("webm", "libopus"),
    ],
    ids=str,
)
def test_half_a_file_is_refused(kind):
    data = encoded(TONE, *kind)
    assert "cut short" in refusal(data[: len(data) // 2])


def test_files_without_audio(tmp_path):
    assert refusal(b"") == "file is empty"
    assert refusal(b"Dear reader,\n" * 100).startswith("file is not a WAV, AIFF, FLAC, MP3")
    assert refusal(video("mp4", None, with_sound=False)) == "file has no audio stream"
    assert refusal(wav(b"")).startswith("file has no samples")
    with pytest.raises(InvalidRequestError, match="cannot be read: No such file"):
        read_audio(tmp_path / "missing.wav")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile tone.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\ntone.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tone.mp3").write_bytes(encoded(TONE, "mp3", "libmp3lame"))
    (tmp_path / name).write_text(text)
    with av.open(name) as followed:
        assert followed.streams.audio
    assert refusal(text.encode()).startswith("file is not a WAV")
    with pytest.raises(InvalidRequestError, match="is not a WAV"):
        read_audio(name)


def test_a_small_file_cannot_expand_without_bound(monkeypatch):
    assert "longer than the limit of 30 minutes" in refusal(wav(PCM, rate=1))
    assert "the limit is 768000 Hz" in refusal(wav(PCM, rate=100_000_000))
    monkeypatch.setattr(audio_files, "MAX_DECODED_SAMPLES", 1000)
    assert "more than 1000 samples" in refusal(wav(PCM))


def test_padding_does_not_take_a_file_past_the_limit(monkeypatch):
    monkeypatch.setattr(audio_files, "MAX_AUDIO_SECONDS", 2)
    assert len(decode(encoded(TONE, "adts", "aac"))) == len(TONE)


def test_decoding_can_be_stopped():
    stop = threading.Event()
    stop.set()
    assert not decode_audio(io.BytesIO(wav(PCM)), "file", stop).size


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SetupError, match="Install genloop's audio extra"):
        read_audio(FOLDER / "english.ogg")


def test_subtitles_keep_their_text_as_text():
    segments = [Segment(0, 1, " ", []), Segment(59.9996, 3661.5, " a <b>\n\n1 --> 2.", [])]
    assert "".join(subtitles(segments, "srt")) == (
        "1\n00:01:00,000 --> 01:01:01,500\na <b> 1 -- > 2.\n\n"
    )
    assert "".join(subtitles(segments, "vtt")) == (
        "WEBVTT\n\n00:01:00.000 --> 01:01:01.500\na &lt;b&gt; 1 --&gt; 2.\n\n"
    )
