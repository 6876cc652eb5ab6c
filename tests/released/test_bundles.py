"""A bundled export runs the release's model code, under today's launcher, gateway and clients.

That code refuses any input, output or sampling option that it does not know.
"""

import contextlib
import json
import signal
from pathlib import Path

import pytest

from genloop import AsyncClient, Client, InvalidRequestError, UnavailableError
from genloop.protocol.model_config import read_config
from genloop.repository.front_models import write_front_model
from tests.released import repositories
from tests.released.repositories import fetch, genloop, recorded
from tests.released.test_exports import CHAT, COMPLETION, GREEDY
from tests.support.serving import eventually, stub

each_dialect = pytest.mark.parametrize("model", ["bundled", "bundled_trtllm"])
# A value for each released option. None of them changes the greedy answer.
OPTIONS = {
    **GREEDY,
    "min_tokens": 1,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.001,
    "presence_penalty": 0.001,
    "frequency_penalty": 0.001,
    "seed": 1,
    "stop": ["never"],
    "stop_token_ids": [256],
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "n": 2,
    "logprobs": 2,
    "logit_bias": {256: -1},
    "bad_words": ["never"],
}


@each_dialect
def test_the_model_is_the_released_code(cpu_server, model):
    """Its bundle must win over the installed genloop, or the other tests here prove nothing."""
    source = next(word for word in stub(cpu_server.process.pid, model).cmdline() if ".py" in word)
    with Client(cpu_server.url, model=model) as client:
        assert client.generate("a", structured_outputs={"regex": "ok"}).text == "ok"
    [helper] = stub(cpu_server.process.pid, model).children()
    assert str(Path(source).with_name("packages")) in helper.cmdline()[-1]


@each_dialect
def test_the_client_with_every_released_option(cpu_server, model):
    with Client(cpu_server.url, model=model) as client:
        first = client.generate(COMPLETION["prompt"], **OPTIONS)
        assert client.generate("a", schema={"const": 7}).text == "7"
        messages = [{"role": "user", "content": "a"}]
        plain = client.chat(messages, max_tokens=1)
        varied = client.chat(messages, max_tokens=1, chat_template_kwargs={"mood": "!!"})
        with pytest.raises(InvalidRequestError, match="top_p"):
            client.generate("a", top_p=2)
    assert varied.num_input_tokens == plain.num_input_tokens + 2
    [second] = first.alternatives
    for answer in (first, second):
        assert (answer.text, answer.finish_reason) == (COMPLETION["text"], "length")
        assert [entry.token_id for entry in answer.logprobs] == COMPLETION["token_ids"]
        assert {len(entry.top) for entry in answer.logprobs} == {2}


@each_dialect
async def test_the_async_client(cpu_server, model):
    async with AsyncClient(cpu_server.url, model=model, token_ids=False) as client:
        chunks = [chunk async for chunk in client.stream(COMPLETION["prompt"], **GREEDY)]
    assert "".join(chunk.text for chunk in chunks) == COMPLETION["text"]
    assert sum(chunk.num_output_tokens for chunk in chunks) == GREEDY["max_tokens"]


def test_the_client_cancels(cpu_server):
    # While the step model is paused, the request can end in no other way.
    step = stub(cpu_server.process.pid, "bundled_step")
    with Client(cpu_server.url, model="bundled") as client:
        client.generate("a", max_tokens=1)
        with paused(step):
            stream = client.stream("a", max_tokens=300, ignore_eos=True)
            stream.cancel()
            assert list(stream)[-1].finish_reason == "cancelled"


@each_dialect
def test_the_gateway(cpu_server, model):
    def post(route, **body):
        return fetch(cpu_server, "OpenAI", f"/v1/{route}", {"model": model, **body})

    assert json.loads(fetch(cpu_server, "OpenAI", f"/v1/models/{model}"))["id"] == model
    answer = json.loads(post("completions", prompt=COMPLETION["prompt"], **OPTIONS))
    assert [choice["text"] for choice in answer["choices"]] == [COMPLETION["text"]] * 2
    assert len(answer["choices"][0]["logprobs"]["tokens"]) == GREEDY["max_tokens"]

    messages = [{"role": "user", "content": CHAT["prompt"]}]
    chat = {"messages": messages, "logprobs": True, "top_logprobs": 2, **GREEDY}
    [choice] = json.loads(post("chat/completions", **chat))["choices"]
    assert choice["message"]["content"] == CHAT["text"]
    assert len(choice["logprobs"]["content"]) == GREEDY["max_tokens"]

    text = post("chat/completions", **chat, stream=True, stream_options={"include_usage": True})
    *events, last, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
    assert "".join(delta.get("content") or "" for delta in deltas) == CHAT["text"]
    assert (json.loads(last)["usage"]["prompt_tokens"], done) == (len(CHAT["prompt_ids"]), "[DONE]")

    [block] = json.loads(post("messages", messages=messages, **GREEDY))["content"]
    assert block["text"] == CHAT["text"]
    with pytest.raises(AssertionError, match="runs an older genloop, which cannot tokenize"):
        post("messages/count_tokens", messages=messages)

    shape = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}
    answer = json.loads(post("chat/completions", messages=messages, response_format=shape))
    assert answer["choices"][0]["message"]["content"] == "7"


@each_dialect
def test_what_the_release_cannot_score_or_count(cpu_server, model):
    with Client(cpu_server.url, model=model) as client:
        with pytest.raises(InvalidRequestError, match="an older genloop exported it"):
            client.generate("a", prompt_logprobs=0)
        assert client.generate("a").num_cached_tokens is None
    body = {"model": model, "prompt": COMPLETION["prompt"], "echo": True, **GREEDY}
    answer = json.loads(fetch(cpu_server, "OpenAI", "/v1/completions", body))
    assert answer["choices"][0]["text"] == COMPLETION["prompt"] + COMPLETION["text"]
    assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


def test_a_new_front_model_has_only_the_tensors_of_a_released_one(released, tmp_path):
    repositories.gather(tmp_path / "models", released / "cpu/bundled")
    write_front_model(tmp_path / "models", "front", "bundled")
    ours, theirs = (read_config(tmp_path / "models" / name) for name in ("front", "bundled"))
    assert (ours.input, ours.output) == (theirs.input, theirs.output)


def test_the_health_routes(cpu_server):
    eventually(lambda: cpu_server.health() == (200, 0))
    assert cpu_server.get("health", "/live")[0] == 200
    assert json.loads(fetch(cpu_server, "OpenAI", "/health"))["ready"]


@each_dialect
def test_generate_doctor_and_bench(cpu_server, model, tmp_path):
    target = [f"--url={cpu_server.url}", f"--name={model}"]
    prompts, results = tmp_path / "prompts.txt", tmp_path / "results.jsonl"
    prompts.write_text(COMPLETION["prompt"])
    greedy = ["--temperature=0", f"--max-tokens={GREEDY['max_tokens']}"]
    genloop("generate", *target, *greedy, f"--prompts={prompts}", f"--output={results}")
    assert json.loads(results.read_text())["text"] == COMPLETION["text"]

    assert f"{model} generates, with its loop on the host" in genloop("doctor", *target)

    load = ["--concurrency=2", "--requests=2", "--tokens-out=4", "--processes=1", "--warm-up=0"]
    genloop("bench", *target, *load, f"--json={tmp_path / 'bench.json'}")
    [summary] = json.loads((tmp_path / "bench.json").read_text())
    assert (summary["requests"], bool(summary["errors"])) == (2, False)


def test_the_launcher_drains_a_released_model(released, tmp_path):
    folder = tmp_path / "models"
    repositories.gather(folder, released / "cpu/bundled", released / "cpu/bundled_step")
    with (
        repositories.serve(folder, "--drain-timeout=1000") as server,
        Client(server.url, model="bundled") as client,
    ):
        model = stub(server.process.pid, "bundled")
        state = Path(model.environ()["GENLOOP_STATE"])
        mark = state / f"serving-{model.pid}"
        # The mark of a model that never runs out of requests, which keeps the launcher waiting.
        (state / "serving-0").touch()
        # The launcher deletes its folder as it exits. Through this link, the file outlasts that.
        (state / "ending").symlink_to(tmp_path / "ending")

        stream = client.stream("a", max_tokens=300, ignore_eos=True)
        chunks = [next(stream)]
        with paused(stub(server.process.pid, "bundled_step")):
            server.process.terminate()
            eventually(lambda: is_refusing(client))
        assert sum(chunk.num_output_tokens for chunk in [*chunks, *stream]) == 300
        eventually(lambda: not mark.exists())
        assert not (tmp_path / "ending").exists()

        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 0
        assert (tmp_path / "ending").exists()


def is_refusing(client):
    """The prompt is invalid, so that the model answers either way without a step."""
    with pytest.raises((InvalidRequestError, UnavailableError)) as refusal:
        client.generate([1_000_000])
    return "shutting down" in str(refusal.value)


@contextlib.contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_every_released_option_is_tried_here():
    released = recorded("interface")["library"]["genloop.Client.generate"]["offers"]
    keywords = {fact.split()[1] for fact in released if fact.startswith("keyword")}
    assert keywords == {*OPTIONS, "prompt", "schema", "structured_outputs"}
