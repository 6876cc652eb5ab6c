"""Prompt logprobs and cached tokens through Triton, against transformers."""

import contextlib
import http.client
import json
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pytest

from genloop import Client, Logprob
from genloop.gateway import scores
from tests.support.checkpoints import START_ID
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.serving import gateway, infer, metric


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny())


def prompt_of(length, seed):
    return np.random.default_rng(seed).integers(10, 250, length).tolist()


@pytest.mark.parametrize("placement", ["server", "dlpack_server"])
def test_a_cached_prompt_of_several_chunks_has_transformers_scores(
    request, placement, oracle, device
):
    server, prompt = request.getfixturevalue(placement), prompt_of(700, 1)
    options = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
    with Client(server.url) as client:
        cold, warm = (client.generate(prompt, **options) for _ in range(2))
        whole = client.generate(prompt, prompt_logprobs=3, n=2, **options)
        chunks = list(client.stream(prompt, prompt_logprobs=0, max_tokens=0))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 699)
    assert cold.prompt_logprobs is None
    for each in (whole, *whole.alternatives):
        oracle.check_scores(device, prompt, each.prompt_logprobs)
        oracle.check_greedy(device, prompt, each.token_ids, 3)
        assert {len(score.top) for score in each.prompt_logprobs[1:]} == {3}
        assert each.num_cached_tokens == 0
    oracle.check_scores(device, prompt, [s for chunk in chunks for s in chunk.prompt_logprobs])
    assert sum(chunk.num_output_tokens for chunk in chunks) == 0
    assert chunks[-1].finish_reason == "length"
    assert device == "cpu" or metric(server, "genloop_host_fallbacks_total") == 0


def test_the_tensors_have_the_shape_of_vllm(server, oracle):
    prompt = prompt_of(40, 2)
    flags = {"return_num_cached_tokens": True, "exclude_input_in_output": True}
    asked = {"input_ids": prompt, "max_tokens": 0, **flags}
    [scored] = infer(server, sampling_parameters={"prompt_logprobs": 1}, **asked)
    first, second, *_ = positions = json.loads(scored.pop("prompt_logprobs")[0])
    assert scored == {"text_output": [b""], "num_cached_tokens": [0]}
    assert (first, len(positions), next(iter(second))) == (None, 40, str(prompt[1]))
    assert second[str(prompt[1])].keys() >= {"logprob", "rank", "decoded_token"}
    assert min(entry["rank"] for entry in second.values()) == 1
    assert infer(server, **asked) == [{"text_output": [b""], "num_cached_tokens": [39]}]
    [refusal] = infer(server, ["text_output"], {"prompt_logprobs": 1}, **asked)
    assert "prompt_logprobs needs the output of that name" in refusal


class Response(NamedTuple):
    status_code: int
    text: str

    def json(self):
        return json.loads(self.text)


@pytest.fixture(scope="module")
def post(server):
    def send(route="completions", **body):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(base).netloc)) as connection:
            connection.request("POST", f"/v1/{route}", json.dumps(body))
            response = connection.getresponse()
            return Response(response.status, response.read().decode())

    with gateway(server) as base:
        yield send


def events_of(response):
    *events, done = (each.removeprefix("data: ") for each in response.text.strip().split("\n\n"))
    assert done == "[DONE]"
    return [*map(json.loads, events)]


def test_the_request_of_lm_evaluation_harness(post, oracle, device):
    prompts = [prompt_of(300, 3), [START_ID, *prompt_of(9, 4)], [65]]
    body = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    choices = post(prompt=prompts, **body).json()["choices"]
    tolerance = 1e-3 if device == "cpu" else NEAR_TIE
    for prompt, choice in zip(prompts, choices, strict=True):
        lists = choice["logprobs"]
        assert {len(each) for each in lists.values()} == {len(prompt) + 1}
        assert (lists["token_logprobs"][0], lists["top_logprobs"][0]) == (None, None)
        assert lists["tokens"][0] == oracle.tokenizer.decode(prompt[:1])
        assert choice["text"].startswith(oracle.tokenizer.decode(prompt, skip_special_tokens=True))
        rows = oracle.logprobs(prompt[:1], [*prompt[1:], 0])
        expected = [*rows[np.arange(len(prompt) - 1), prompt[1:]], rows[-1].max()]
        assert lists["token_logprobs"][1:] == pytest.approx(expected, abs=tolerance)
        best = [max(top.values()) for top in lists["top_logprobs"][1:]]
        assert best == pytest.approx(rows.max(axis=1), abs=tolerance)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_has_the_offsets_of_its_text_whole_and_streamed(post, oracle, max_tokens):
    prompt = "a🦩語b " * 30
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "n": 2, "max_tokens": max_tokens}
    body["logit_bias"] = {oracle.tokenizer.encode("x")[-1]: 100}
    whole, events = post(**body).json(), events_of(post(**body, stream=True))
    assert whole["usage"]["completion_tokens"] == 2 * max_tokens
    for index, choice in enumerate(whole["choices"]):
        text, lists = choice["text"], choice["logprobs"]
        assert (text, choice["finish_reason"]) == (prompt + "x" * max_tokens, "length")
        assert len(lists["tokens"]) == whole["usage"]["prompt_tokens"] + max_tokens
        for token, offset in zip(lists["tokens"], lists["text_offset"], strict=True):
            assert text[offset] in ("🦩語" if token == "\ufffd" else token)
        own = [event["choices"][0] for event in events if event["choices"][0]["index"] == index]
        assert "".join(each["text"] for each in own) == text
        for name in ("tokens", "text_offset"):
            assert [item for each in own for item in each["logprobs"][name]] == lists[name]


def test_prompt_logprobs_are_where_vllm_has_them(post, oracle, device):
    def check(positions, prompt, top):
        entries = [
            [Logprob(int(i), "", each["logprob"], each["rank"]) for i, each in position.items()]
            for position in positions[1:]
        ]
        assert {len(each) for each in entries} <= {top, top + 1}
        found = [replace(own, top=tuple(others)) for own, *others in entries]
        oracle.check_scores(device, prompt, [positions[0], *found])

    prompt, messages = prompt_of(200, 5), [{"role": "user", "content": "Hi"}]
    for more in ({}, {"echo": True}, {"echo": True, "logprobs": 5}, {"echo": True, "logprobs": 0}):
        [choice] = post(prompt=prompt, prompt_logprobs=2, max_tokens=0, **more).json()["choices"]
        check(choice["prompt_logprobs"], prompt, 2)
    assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} == {1}
    chat = post("chat/completions", messages=messages, prompt_logprobs=1, max_tokens=2, n=2).json()
    check(chat["prompt_logprobs"], oracle.chat_ids(messages), 1)
    assert "prompt_logprobs" not in post(prompt="a", echo=True, logprobs=0).text
    refusal = post(prompt="a", prompt_logprobs=1, stream=True).json()["error"]
    assert refusal["param"] == "prompt_logprobs"


def test_usage_has_the_cached_tokens(post):
    body = {"prompt": prompt_of(100, 6), "max_tokens": 2, "n": 2}
    cold, warm = (post(**body).json() for _ in range(2))
    streamed = events_of(post(**body, stream=True, stream_options={"include_usage": True}))[-1]
    details = [each["usage"]["prompt_tokens_details"] for each in (cold, warm, streamed)]
    assert details == [{"cached_tokens": count} for count in (0, 99, 99)]
    chat = {"messages": [{"role": "user", "content": "Count these. " * 5}], "max_tokens": 1}
    total = post("chat/completions", **chat).json()["usage"]["prompt_tokens"]
    assert post("messages", **chat).json()["usage"]["cache_read_input_tokens"] == total - 1


def test_the_gateway_limits_the_scores_that_it_holds(post, monkeypatch):
    body = {"echo": True, "logprobs": 20, "max_tokens": 0}
    refusal = post(prompt=[[65] * 4000] * 30, **body)
    assert (refusal.status_code, "2520000 entries" in refusal.text) == (400, True)
    monkeypatch.setattr(scores, "MAX_HELD_ENTRIES", 1000)
    assert post(prompt=["a" * 30] * 2, **body).status_code == 429
    assert [post(prompt="a" * 30, **body).status_code for _ in range(3)] == [200] * 3
