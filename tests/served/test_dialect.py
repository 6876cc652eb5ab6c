"""Clients that know nothing of genloop: plain tritonclient, and HTTP."""

import json
import time
import urllib.error

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support.serving import (
    as_dict,
    infer,
    logged_errors,
    plain_stream,
    post,
    steps_run,
    steps_when_idle,
    tensors,
)

OPTIONS = {"seed": 5, "max_tokens": 12, "ignore_eos": True}
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
FLAGS = ["finish_reason", "num_input_tokens", "num_output_tokens", "token_ids"]
EVERYTHING = {f"return_{name}": True for name in FLAGS}


@pytest.fixture
def expected(client):
    return client.generate("Hi", **OPTIONS)


def events(response):
    return (json.loads(line[5:]) for line in response if line.startswith(b"data:"))


def test_by_default_there_is_one_response_with_the_prompt_and_its_text(server, expected):
    responses = infer(server, text_input="Hi", sampling_parameters=OPTIONS)
    assert responses == [{"text_output": [f"Hi{expected.text}".encode()]}]


def test_a_stream_is_deltas_with_a_reason_on_the_last(server, expected):
    responses = infer(
        server, text_input="Hi", stream=True, sampling_parameters=OPTIONS, **EVERYTHING
    )
    columns = {name: [v for r in responses for v in r[name]] for name in ["text_output", *FLAGS]}
    assert b"".join(columns["text_output"]).decode() == expected.text
    assert columns["token_ids"] == expected.token_ids
    assert columns["finish_reason"] == [b"None"] * (len(responses) - 1) + [b"length"]
    assert (set(columns["num_input_tokens"]), sum(columns["num_output_tokens"])) == ({2}, 12)


def test_options_come_from_the_requests_parameters_or_from_tensors(server, expected):
    inputs = {"input_ids": [39, 72], "max_tokens": 12, "ignore_eos": True}
    responses = infer(server, ["token_ids"], parameters={"seed": "5"}, **inputs)
    assert responses == [{"token_ids": expected.token_ids}]


def test_refusals_carry_their_kind(server):
    assert infer(server, stream=True) == [
        "[invalid_request] give exactly one of text_input, input_ids and messages"
    ]
    assert infer(server, text_input=b"\xff") == [
        "[invalid_request] text_input is not valid UTF-8 at byte 0"
    ]
    assert infer(server, text_input="a", sampling_parameters={"語": 1})[0].startswith(
        "[invalid_request] '語' is not an option"
    )


def test_cancelling_an_unknown_key_is_harmless(server):
    assert infer(server, cancel="x" * 16) == [{"text_output": [b""]}]


def test_200_streams_that_each_request_one_output(server):
    names = ["text_output", "token_ids", "finish_reason"]
    inputs = tensors(text_input="a", stream=True, max_tokens=4, ignore_eos=True, **EVERYTHING)
    with plain_stream(server) as (client, results):
        for i in range(200):
            output = triton.InferRequestedOutput(names[i % 3])
            client.async_stream_infer("genloop", inputs, request_id=str(i), outputs=[output])
    finished = set()
    for result in (results.get() for _ in range(results.qsize())):
        response = result.get_response()
        assert list(as_dict(result)) == [names[int(response.id) % 3]]
        if response.parameters["triton_final_response"].bool_param:
            finished.add(response.id)
    assert len(finished) == 200


def test_1000_refusals_at_once_leave_the_log_clean(server, client):
    inputs = tensors(text_input="a", max_tokens=-1)
    with plain_stream(server) as (plain, results):
        for _ in range(1000):
            plain.async_stream_infer("genloop", inputs)
    refusals = [str(results.get()) for _ in range(results.qsize())]
    assert sum("max_tokens must be" in refusal for refusal in refusals) == 1000
    assert client.generate("a", **OPTIONS).finish_reason == "length"
    assert logged_errors(server) == []


@pytest.mark.parametrize("streaming", [True, False])
def test_a_transport_cancel_stops_the_generation(server, streaming):
    before = steps_when_idle(server)
    with plain_stream(server) as (client, _):
        client.async_stream_infer("genloop", tensors(text_input="a", stream=streaming, **ENDLESS))
        while steps_run(server) < before + 2:
            time.sleep(0.01)
        client.stop_stream(cancel_requests=True)
    assert steps_when_idle(server) - before < 1000


def test_generate_stream(server, expected):
    body = {"text_input": "Hi", "stream": True, "return_token_ids": True, "parameters": OPTIONS}
    with post(server, "models/genloop/generate_stream", body) as response:
        chunks = list(events(response))
    assert "".join(chunk["text_output"] for chunk in chunks) == expected.text
    # Triton writes a tensor of one element as a bare value.
    assert np.hstack([chunk["token_ids"] for chunk in chunks]).tolist() == expected.token_ids


@pytest.mark.parametrize(
    "body",
    [
        {"text_input": "Hi", "temperature": 1.0, "stop": ["never", "ever"], **OPTIONS},
        {"text_input": "Hi", "parameters": {"bad_words": [""], "stop_words": [""], **OPTIONS}},
        {"input_ids": [39, 72], "sampling_parameters": json.dumps(OPTIONS)},
    ],
)
def test_generate(server, expected, body):
    with post(server, "models/genloop/generate", body) as response:
        assert json.load(response)["text_output"] == "Hi" + expected.text


def test_an_http_refusal_is_a_400(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        post(server, "models/genloop/generate", {"text_input": "Hi", "top_k": -2})
    with refusal.value as response:
        assert (response.code, json.load(response)["error"][:23]) == (
            400,
            "[invalid_request] top_k",
        )


def test_an_http_disconnect_stops_the_generation(server):
    before = steps_when_idle(server)
    body = {"text_input": "a", "stream": True, **ENDLESS}
    with post(server, "models/genloop/generate_stream", body) as response:
        assert "text_output" in next(events(response))
    assert steps_when_idle(server) - before < 1000
