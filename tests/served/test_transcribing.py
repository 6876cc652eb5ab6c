"""Recordings from the Python clients, OpenAI's SDK and the terminal, through real Triton."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest

from genloop import AsyncClient, Client, InvalidRequestError
from genloop.client.speech import SpeechQuestion
from genloop.dialects import vllm
from genloop.doctor.server import check_server
from genloop.gateway.audio import decoder
from tests.support.serving import eventually, gateway, metric
from tests.support.speech import FOLDER, encoded, recording, wav

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Its /v1/audio/translations.

KEY = "secret"
ENGLISH, GERMAN = FOLDER / "english.ogg", FOLDER / "german.ogg"
WORDS = "before dark"


def connect(base, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=base, api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def base(speech_server):
    with gateway(speech_server, KEY) as url:
        yield url


@pytest.fixture
def api(base):
    with connect(base) as client:
        yield client


def transcribe(api, file=ENGLISH, **more):
    return api.audio.transcriptions.create(**{"model": "genloop", "file": file} | more)


def genloop(*arguments, typed=b"", **environment):
    command = [sys.executable, "-m", "genloop", *map(str, arguments)]
    result = subprocess.run(command, input=typed, capture_output=True, env=os.environ | environment)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def test_the_blocking_client(speech_server):
    with Client(speech_server.url) as client:
        whole = client.transcribe(ENGLISH, timestamps=True)
        chunks = list(client.stream_transcribe(recording("english").astype(float), timestamps=True))
        for audio, message in (([0.5], "not a list"), (np.ones(9, np.int16), "must be the floats")):
            with pytest.raises(InvalidRequestError, match=message):
                client.transcribe(audio)
    assert (WORDS in whole.text, whole.language, whole.finish_reason) == (True, "en", "stop")
    assert whole.text == "".join(segment.text for segment in whole.segments)
    assert whole.segments == tuple(segment for chunk in chunks for segment in chunk.segments)


async def test_the_async_client(speech_server):
    async with AsyncClient(speech_server.url) as client:
        result = await client.transcribe(GERMAN.read_bytes(), max_tokens=3)
        with pytest.raises(InvalidRequestError, match="audio is not a WAV"):
            await anext(client.stream_transcribe(b"Hello"))
        stream = client.stream_transcribe(FOLDER / "story.ogg")
        stream.cancel()
        assert [chunk async for chunk in stream][-1].finish_reason == "cancelled"
    assert (result.language, result.num_output_tokens) == ("de", 3)


def test_the_longest_recording_fits_in_a_request(speech_server):
    """The model reads the language only once the samples have arrived."""
    samples = np.zeros(1800 * 16000, np.float32)
    with Client(speech_server.url) as client, pytest.raises(InvalidRequestError, match="be 'xx'"):
        client.transcribe(samples, language="xx")


def test_a_config_without_the_audio_input():
    older = {name: tensor for name, tensor in vllm.INPUTS.items() if name != "audio"}
    with pytest.raises(InvalidRequestError, match="guard takes no audio"):
        SpeechQuestion({}, False, False).check_model("guard", older, vllm.OUTPUTS)


def test_json_text_and_a_stream_agree(api):
    file = ("a.m4a", encoded(recording("english"), "ipod", "aac", 44100, "stereo"))
    whole = transcribe(api, file)
    *deltas, done = transcribe(api, file, stream=True)
    assert WORDS in whole.text
    assert whole.usage.type == "duration"
    assert transcribe(api, file, response_format="text") == f"{whole.text}\n"
    assert {delta.type for delta in deltas} == {"transcript.text.delta"}
    assert done.type == "transcript.text.done"
    assert "".join(delta.delta for delta in deltas) == done.text == whole.text


def test_verbose_json_with_options_of_genloops_own(api):
    result = transcribe(
        api,
        response_format="verbose_json",
        timestamp_granularities=["segment"],
        language="en",
        prompt="Boats.",
        temperature=0,
        extra_body={"num_beams": 2, "logit_bias": {"13": -100}, "stop": ["zz", "qq"], "tag": 1},
    )
    assert result.language == "en"
    assert result.duration == pytest.approx(len(recording("english")) / 16000, abs=0.01)
    assert "".join(segment.text for segment in result.segments).strip() == result.text
    for segment in result.segments:
        assert 13 not in segment.tokens
        assert segment.start < segment.end
        assert -2 < segment.avg_logprob < 0


def test_a_translation_as_subtitles(api, speech_server):
    cues = api.audio.translations.create(model="genloop", file=GERMAN, response_format="vtt")
    with Client(speech_server.url) as client:
        expected = client.transcribe(GERMAN, task="translate", timestamps=True)
    assert cues.startswith("WEBVTT\n\n00:00:00.000 --> 00:00:0")
    assert re.findall(r"-->.*\n(.*)", cues) == [each.text.strip() for each in expected.segments]


@pytest.mark.parametrize(
    ("more", "status", "message"),
    [
        ({"model": "whisper-1"}, 404, "This server has: genloop"),
        ({"file": b""}, 400, "file is empty"),
        ({"file": b"Dear reader"}, 400, "file is not a WAV"),
        ({"file": wav(bytes(4000), rate=1)}, 400, "file lasts longer than the limit of 30 minutes"),
        ({"file": bytes((25 << 20) + 1)}, 413, "the limit of 25 MiB"),
        ({"timestamp_granularities": ["word"]}, 400, "segments and not words"),
        ({"response_format": "diarized_json"}, 400, "use one of json, text"),
        ({"response_format": "srt", "stream": True}, 400, "stream cannot go with srt"),
        ({"language": "German", "stream": True}, 400, "language cannot be 'German'"),
        ({"temperature": -1}, 400, "temperature must be from 0"),
        ({"prompt": "a b " * 200}, 400, "prompt may have 223 tokens"),
        ({"include": ["logprobs"]}, 400, "include = ['logprobs'] is not supported"),
        ({"extra_body": {"langauge": "de"}}, 400, "did you mean language?"),
    ],
    ids=range(13),
)
def test_refusals(api, more, status, message):
    with pytest.raises(openai.APIStatusError) as caught:
        transcribe(api, **more)
    assert caught.value.status_code == status
    assert message in caught.value.body["message"]


FORM = {"Content-Type": "multipart/form-data; boundary=x"}
FIELD = b'--x\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n--x--\r\n'


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (b"", FORM | {"Authorization": ""}, 401, "API key"),
        (b"", FORM | {"Content-Length": str(1 << 30)}, 413, "the limit of 25 MiB"),
        (b"{}", {"Content-Type": "application/json"}, 400, "must be multipart/form-data"),
        (b"", {"Content-Type": "multipart/form-data"}, 400, "not a valid multipart form"),
        (FIELD % (b"language", b"de"), FORM, 400, "file is missing"),
        (FIELD % (b"file", b"a.wav"), FORM, 400, "-F file=@PATH"),
        (FIELD % (b"prompt", b"\xff"), FORM, 400, "'prompt' is not valid UTF-8"),
    ],
    ids=range(7),
)
def test_bad_forms(base, body, headers, status, message):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(base).netloc, timeout=30)) as web:
        headers = {"Authorization": f"Bearer {KEY}"} | headers
        web.request("POST", "/v1/audio/transcriptions", body, headers)
        response = web.getresponse()
        assert response.status == status
        assert message in json.load(response)["error"]["message"]


def test_each_kind_of_model_refuses_the_others_routes(api, server):
    with pytest.raises(openai.BadRequestError, match="send a recording to /v1/audio/transcr"):
        api.chat.completions.create(model="genloop", messages=[{"role": "user", "content": "Hi"}])
    with (
        gateway(server, KEY) as base,
        connect(base) as text_api,
        pytest.raises(openai.BadRequestError, match="this model takes text, and no audio"),
    ):
        transcribe(text_api)


def test_a_disconnect_cancels_and_frees_the_budget(api, speech_server, monkeypatch):
    def cancelled():
        return metric(speech_server, "genloop_requests_total", outcome="cancelled")

    story = np.tile(recording("story"), 4)
    monkeypatch.setattr(decoder, "MAX_OPEN_SECONDS", len(story) / 16000 + 1)
    before = cancelled()
    with transcribe(api, encoded(story, "wav", "pcm_s16le"), stream=True) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError, match="s of audio in open requests"):
            transcribe(api)
    eventually(lambda: cancelled() == before + 1)
    cues = transcribe(api, response_format="srt")
    assert cues.startswith("1\n00:00:00,000 --> 00:00:0")


def test_the_command(speech_server):
    url = f"--url={speech_server.url}"
    status, text, _ = genloop("transcribe", "-", url, typed=ENGLISH.read_bytes())
    assert status == 0
    assert re.fullmatch(rf"\S.*{WORDS}.*\n", text)
    record = json.loads(genloop("transcribe", GERMAN, url, "--format=json", "--translate")[1])
    assert (record["language"], record["segments"][0]["start"]) == ("de", 0)


def test_the_commands_for_text(speech_server):
    status, _, error = genloop("generate", "Hi", "--url", speech_server.url)
    assert (status, "Give it a recording with `genloop transcribe FILE`" in error) == (1, True)
    assert {level for level, _ in check_server(speech_server.url, "genloop")} == {"ok"}


def test_the_command_checks_the_file_and_the_model_first(tmp_path):
    status, _, error = genloop("transcribe", __file__, HF_HUB_OFFLINE="1")
    assert status == 1
    assert error.startswith(f"genloop: {__file__} is not a WAV")
    (tmp_path / "config.json").write_text('{"model_type": "t5", "is_encoder_decoder": true}')
    assert "is not a speech model" in genloop("transcribe", ENGLISH, "--model", tmp_path)[2]
