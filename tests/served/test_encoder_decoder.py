"""T5 and BART through real Triton, against transformers."""

import functools
from pathlib import Path

import numpy as np
import pytest

from genloop import Client
from genloop.protocol.errors import InvalidRequestError
from tests.support import hub
from tests.support.agreement import TEXT, check_near_ties_with_encoder, check_with_encoder
from tests.support.seq2seq import Seq2SeqOracle, save_tiny_seq2seq
from tests.support.serving import infer, logged_errors, serve

TASKS = [
    "translate English to German: The house is wonderful.",
    f"summarize: {TEXT * 3}",
    "Write a sentence about a lighthouse and the keeper who lives there.",
]


@pytest.fixture(scope="module")
def tiny_seq2seq(tmp_path_factory):
    return functools.cache(lambda name: save_tiny_seq2seq(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def flan_t5(request):
    if given := request.config.getoption("--flan-t5"):
        return Path(given)
    return hub.download("google/flan-t5-small", "google/flan-t5-base")


@pytest.fixture(scope="module")
def flan_server(flan_t5):
    with serve(flan_t5, "cpu", max_streams=24, max_context=256) as server:
        yield server
        assert logged_errors(server) == []


async def test_flan_t5(flan_server, flan_t5):
    await check_with_encoder(flan_server, flan_t5, TASKS[:2], max_tokens=16)


def test_a_plain_request_gets_the_whole_answer_and_not_its_prompt(flan_server, flan_t5):
    oracle = Seq2SeqOracle(flan_t5)
    [tokens] = oracle.generate(TASKS[0], max_tokens=32)
    answer = oracle.tokenizer.decode(tokens, skip_special_tokens=True)
    [response] = infer(flan_server, text_input=TASKS[0])
    assert response == {"text_output": [answer.encode()]}
    if "flan-t5-small" in str(flan_t5):
        assert answer == "Das Haus ist schön."


def test_streamed_beams(flan_server):
    with Client(flan_server.url) as client:
        chunks = list(client.stream(TASKS[1], num_beams=3, max_tokens=24))
        whole = client.generate(TASKS[1], num_beams=3, max_tokens=24)
    assert len(chunks) > 1
    assert "".join(chunk.text for chunk in chunks) == whole.text


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (TEXT * 9, {}, r"text_input has \d+ tokens; the limit is 256 tokens$"),
        ("a", {"prompt_logprobs": 1}, "prompt_logprobs cannot be had for the input of an encoder"),
    ],
)
def test_refusals(flan_server, prompt, options, message):
    with Client(flan_server.url) as client, pytest.raises(InvalidRequestError, match=message):
        client.generate(prompt, **options)


def test_a_text_model_refuses_audio(flan_server):
    refusal = infer(flan_server, audio=np.zeros(1600, np.float32))
    assert refusal == ["[invalid_request] this model takes text, and no audio"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("t5", {"in_process": True}), ("flan-t5", {}), ("bart", {"frontends": 2})],
)
async def test_tiny_checkpoints(tiny_seq2seq, name, settings):
    texts = [TEXT[:size] for size in (1, 120)]
    with serve(tiny_seq2seq(name), "cpu", max_context=128, **settings) as server:
        await check_with_encoder(server, tiny_seq2seq(name), texts, max_tokens=30)
        if name == "bart":
            check_defaults(server, Seq2SeqOracle(tiny_seq2seq(name)))


def check_defaults(server, oracle):
    with Client(server.url) as client:
        usual, short = client.generate(TEXT[:50]), client.generate(TEXT[:50], max_tokens=4)
        sampled = [client.generate("a", temperature=2, seed=seed).token_ids for seed in (1, 2)]
        choice = client.generate("a", structured_outputs={"choice": ["yes", "no"]})
    assert [usual.token_ids] == oracle.generate(TEXT[:50])
    assert [short.token_ids] == oracle.generate(TEXT[:50], max_tokens=4)
    assert short.finish_reason == "length"  # Its end token was forced.
    # The default beams and least length give way to these two.
    assert sampled[0] != sampled[1]
    assert choice.text in ("yes", "no")


@pytest.mark.gpu
async def test_flan_t5_on_a_gpu(flan_t5):
    with serve(flan_t5, "cuda", "fp32", max_streams=24, max_context=256) as server:
        await check_with_encoder(server, flan_t5, TASKS)


@pytest.mark.gpu
async def test_bart_in_fp16(tiny_seq2seq):
    texts = [TEXT[:size] for size in (1, 50, 120)]
    with serve(tiny_seq2seq("bart"), "cuda", max_context=128) as server:
        await check_near_ties_with_encoder(server, tiny_seq2seq("bart"), texts, max_tokens=20)
