"""Whisper through real Triton, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from genloop.frontend.mel import log_mel
from tests.support.oracle import NEAR_TIE
from tests.support.seq2seq import as_transformers
from tests.support.serving import infer, metric, serve
from tests.support.speech import recording

END_ID = 50257


class WhisperOracle:
    def __init__(self, checkpoint):
        import transformers

        self.features = transformers.WhisperFeatureExtractor()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint)

    def input_features(self, samples, kind="pt"):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 480_000 else {}
        return self.features(samples, sampling_rate=16000, return_tensors=kind, **whole)

    def segments(self, samples, timestamps=False, previous_text="", **options):
        """Each as its start, its end and its text's ids."""
        if previous_text:
            options["prompt_ids"] = self.tokenizer.get_prompt_ids(previous_text, "pt")
        output = self._model.generate(
            self.input_features(samples).input_features,
            return_timestamps=timestamps or len(samples) > 480_000,
            return_segments=True,
            **as_transformers(options),
        )
        return [
            (float(each["start"]), float(each["end"]), ids)
            for each in output["segments"][0]
            if (ids := [token for token in each["tokens"].tolist() if token < END_ID])
        ]

    def mean_logprob(self, samples, language, tokens):
        """Of a transcript without timestamps."""
        import torch

        start = f"<|startoftranscript|><|{language}|><|transcribe|><|notimestamps|>"
        prompt = self.tokenizer.encode(start, add_special_tokens=False)
        features = self.input_features(samples).input_features
        with torch.no_grad():
            output = self._model(features, decoder_input_ids=torch.tensor([prompt + tokens]))
        rows = output.logits[0, len(prompt) - 1 :].log_softmax(-1).numpy()
        return rows[np.arange(len(rows)), [*tokens, END_ID]].mean()


@pytest.fixture(scope="module")
def oracle(whisper):
    return WhisperOracle(whisper)


def transcribe(server, samples, stream=False, previous_text="", **options):
    """The responses, each with its text, its ids and its transcript."""
    more = {"text_input": previous_text} if previous_text else {}
    outputs = ["text_output", "token_ids", "transcript", "finish_reason"]
    flags = {f"return_{name}": True for name in outputs[1:]}
    return infer(
        server, outputs, audio=samples, stream=stream, sampling_parameters=options, **flags | more
    )


def segments_of(responses):
    transcripts = [json.loads(response["transcript"][0]) for response in responses]
    return [segment for transcript in transcripts for segment in transcript["segments"]]


CASES = [
    ("german", {}),
    ("english", {"num_beams": 3}),
    ("german", {"task": "translate", "language": "de"}),
    ("german", {"num_beams": 4, "language": "de", "timestamps": True}),
    ("english", {"timestamps": True, "previous_text": "Boats, ferries and islands."}),
    ("story", {}),
]


def test_alone_and_in_a_ragged_batch(speech_server, oracle):
    def ask(case):
        return transcribe(speech_server, recording(case[0]), **case[1])

    alone = [ask(case) for case in CASES[:2]]
    with ThreadPoolExecutor(len(CASES)) as threads:
        together = list(threads.map(ask, CASES))
    expected = [oracle.segments(recording(name), **options) for name, options in CASES]
    results = zip(CASES[:2] + CASES, expected[:2] + expected, alone + together, strict=True)
    for (name, options), segments, [response] in results:
        assert response["token_ids"] == [i for *_, ids in segments for i in ids], (name, options)
        assert response["text_output"][0].decode() == oracle.tokenizer.decode(response["token_ids"])
        assert json.loads(response["transcript"][0])["language"] == {"german": "de"}.get(name, "en")
        if name == "story" or options.get("timestamps"):
            got = segments_of([response])
            assert [each["token_ids"] for each in got] == [ids for *_, ids in segments]
            times = [time for each in got for time in (each["start"], each["end"])]
            assert times == pytest.approx([time for each in segments for time in each[:2]])


@pytest.mark.gpu
def test_in_fp16_a_transcript_scores_as_well(whisper, oracle):
    languages = {"english": "en", "german": "de"}
    cases = [(name, beams) for name in languages for beams in (1, 4)]
    with serve(whisper, "cuda", max_context=448) as server, ThreadPoolExecutor(4) as threads:

        def ask(case):
            return transcribe(server, recording(case[0]), num_beams=case[1])

        results = [*map(ask, cases), *threads.map(ask, cases)]
    for (name, beams), [response] in zip(cases * 2, results, strict=True):
        samples = recording(name)
        expected = [i for *_, ids in oracle.segments(samples, num_beams=beams) for i in ids]
        own, best = (
            oracle.mean_logprob(samples, languages[name], tokens)
            for tokens in (response["token_ids"], expected)
        )
        assert own >= best - NEAR_TIE / 10


@pytest.mark.parametrize(("name", "beams"), [("english", 1), ("story", 2)])
def test_streamed_text_is_never_taken_back(speech_server, name, beams):
    responses = transcribe(
        speech_server, recording(name)[: 35 * 16000], stream=True, num_beams=beams
    )
    text = b"".join(response["text_output"][0] for response in responses).decode()
    assert len(responses) > 2
    assert text == "".join(segment["text"] for segment in segments_of(responses))
    assert {"english": "before dark", "story": "the springs"}[name] in text
    assert responses[-1]["finish_reason"] == [b"stop"]


def test_a_stop_string_ends_a_long_recording(speech_server):
    [response] = transcribe(speech_server, recording("story"), stop="old man")
    assert response["text_output"][0].decode().endswith("there lived an ")
    assert metric(speech_server, "genloop_requests_running") == 0


def test_a_probe_and_one_sample_of_silence(speech_server):
    assert infer(speech_server, probe=True) == [{"text_output": [b""]}]
    [response] = transcribe(speech_server, np.zeros(1, np.float32), max_tokens=3)
    assert response["finish_reason"] in ([b"stop"], [b"length"])


SECOND = np.zeros(16000, np.float32)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (SECOND[:0], {}, "audio is empty"),
        (SECOND + np.nan, {}, "audio must be scaled to run from -1 to 1, and reaches nan"),
        (SECOND - 20000, {}, "audio must be scaled to run from -1 to 1, and reaches 20000"),
        (np.zeros(1801 * 16000, np.float32), {}, "lasts 1801.0 s at 16000 Hz; the limit is 1800 s"),
        (SECOND, {"language": "xx"}, "language cannot be 'xx'; this model has af, am"),
        (SECOND, {"task": "sing"}, "task cannot be 'sing'; this model has transcribe, translate"),
        (SECOND, {"n": 2}, "n cannot go with audio"),
        (SECOND, {"previous_text": "a b " * 200}, "may have 223 tokens at most"),
        (SECOND, {"previous_text": "<|translate|>"}, "holds a special token"),
    ],
    ids=range(9),
)
def test_refusals(speech_server, samples, options, message):
    [refusal] = transcribe(speech_server, samples, **options)
    assert message in refusal


def test_text_alone_is_refused(speech_server):
    [refusal] = infer(speech_server, text_input="Hello")
    assert refusal == "[invalid_request] this is a speech model, and the request has no audio"


@pytest.mark.parametrize("length", [1, 4000, 479_900, 480_000, 500_001])
def test_features_equal_transformers(oracle, length):
    samples = recording("story")[20_000:][:length]
    [expected] = oracle.input_features(samples, "np").input_features
    got = log_mel(samples, oracle.features.mel_filters, 160, 3000)
    np.testing.assert_allclose(got, expected, atol=1e-4)
