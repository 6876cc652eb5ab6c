"""Models in front of a generation model, under `genloop serve` with its gateway."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from tokenizers import Tokenizer

from genloop import Client, InvalidRequestError
from genloop.client.inspection import describe, probe
from genloop.repository.front_models import write_front_model
from tests.support.launcher import PORTS, started
from tests.support.serving import as_dict, eventually, export, infer, plain_stream, post, tensors

ROOT = Path(__file__).parents[2]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
LONG = {"temperature": 0, "max_tokens": 1000, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hello"}]
KEY = "a key that is long enough"


def add(folder, name, source, callee="genloop"):
    write_front_model(folder, name, callee)
    (folder / name / "1/model.py").write_text(source)


def importing(name):
    return (
        f"import sys; sys.path.insert(0, {str(ROOT)!a})\n"
        f"from tests.toolkit.front_models import {name} as TritonPythonModel\n"
    )


def documented(start):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/toolkit.md").read_text(), re.S)
    return next(example for example in examples if start in example)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny, device):
    folder = tmp_path_factory.mktemp("forwarding") / "models"
    export(tiny(), folder, device, frontends=1)
    export(tiny(), folder, "cpu", "genloop_trtllm", dialect="trtllm", in_process=True, frontends=1)
    shutil.copytree(ROOT / "model_repository/guard", folder / "guard")
    write_front_model(folder, "untouched", "guard")
    add(folder, "forwarder", importing("Forwarder"))
    add(folder, "forwarder_trtllm", importing("Forwarder"), "genloop_trtllm")
    add(folder, "plain", importing("Plain"))
    add(folder, "retrieval", documented("NOTES"))
    flags = ["--openai-port=0", "--openai-model=guard", "--api-server-count=1", *PORTS]
    flags += ["--", "--id", "passed-on", "--disable-auto-complete-config"]
    with started([sys.executable, "-m", "genloop", "serve", folder, *flags]) as launcher:
        yield launcher
        assert launcher.health() == (200, 0)


@pytest.fixture
def guard(server):
    with Client(server.url, model="guard") as client:
        yield client


@pytest.fixture
def direct(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def digit(tiny):
    """Options that make the model write nothing but the digit 7."""
    token = Tokenizer.from_file(str(tiny() / "tokenizer.json")).token_to_id("7")
    return LONG | {"logit_bias": {token: 100}}


def ask(server, how, model="forwarder", outputs=None, parameters=None, **inputs):
    return infer(server, outputs, {"how": how, **(parameters or {})}, model, **inputs)


def cancellations(server):
    try:
        return server.metric("genloop_requests_total", outcome="cancelled")
    except AssertionError:
        return 0


@pytest.mark.parametrize("model", ["guard", "untouched", "forwarder", "forwarder_trtllm"])
def test_a_client_gets_the_same_through_a_front_model(server, model):
    callee = "genloop_trtllm" if model.endswith("trtllm") else "genloop"
    with Client(server.url, model=model) as front, Client(server.url, model=callee) as direct:
        for prompt in ("Hello", [5, 6, 7]):
            expected = direct.generate(prompt, **GREEDY, n=2)
            assert front.generate(prompt, **GREEDY, n=2) == expected
            chunks = list(front.stream(prompt, **GREEDY, logprobs=1))
            assert "".join(chunk.text for chunk in chunks) == expected.text
            assert sum(len(chunk.logprobs) for chunk in chunks) == 8
        assert front.chat(CHAT, **GREEDY).text == direct.chat(CHAT, **GREEDY).text
    probe(server.url, model, 60)
    assert describe(server.url, model).step_model == describe(server.url, callee).step_model


@pytest.mark.parametrize("how", ["relay", "foreign"])
def test_the_final_flag_comes_with_the_last_data(server, how):
    more = {"stream": True, "sampling_parameters": GREEDY} if how == "relay" else {}
    with plain_stream(server) as (client, results):
        inputs = tensors(text_input="Hello", **more)
        client.async_stream_infer(
            "forwarder", inputs, parameters={"how": how}, enable_empty_final_response=True
        )
    responses = [results.get().get_response() for _ in range(results.qsize())]
    finals = [each.parameters["triton_final_response"].bool_param for each in responses]
    assert finals == [False] * (len(finals) - 1) + [True]
    assert all([output.name for output in each.outputs] == ["text_output"] for each in responses)
    assert how == "relay" or len(responses) == 2


def test_parameters_and_requested_outputs_are_forwarded(server):
    options = {"temperature": "0.7", "seed": 3, "max_tokens": 5, "ignore_eos": True}
    expected = infer(server, ["token_ids"], options, text_input="Hello")
    assert len(expected[0]["token_ids"]) == 5
    assert ask(server, "relay", "forwarder", ["token_ids"], options, text_input="Hello") == expected


def test_a_float_parameter_is_forwarded_although_bls_takes_none(server):
    http = SimpleNamespace(endpoints=SimpleNamespace(address=lambda _: server.addresses["HTTP"]))

    def answer(model):
        # This keeps only the likeliest token. The seed chooses if two tie in half precision.
        options = {"top_p": 0.001, "seed": 1}
        body = {"text_input": "Hello", "max_tokens": 5, "ignore_eos": True, **options}
        with post(http, f"models/{model}/generate_stream", body) as response:
            return json.loads(response.read().removeprefix(b"data: "))["text_output"]

    assert answer("forwarder") == answer("genloop")


def test_a_model_reads_the_prompt_the_messages_and_the_parameters(server):
    def seen(**inputs):
        [response] = ask(server, "show", parameters={"tier": 2, "user": "é"}, **inputs)
        return response if isinstance(response, str) else json.loads(response["text_output"][0])

    assert seen(text_input="Hé") == ["Hé", None, {"tier": 2, "user": "é"}]
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *CHAT]
    messages = [{"role": "system", "content": "Be brief"}, *CHAT]
    assert seen(messages=json.dumps(parts))[:2] == ["Be brief\nHello", messages]
    assert seen(probe=True)[:2] == ["", None]
    assert seen(input_ids=[1, 2]).startswith("[invalid_request] input_ids cannot be read")
    assert seen(messages="[").startswith("[invalid_request] messages is not valid JSON")
    assert seen(text_input=b"\xff").startswith("[invalid_request] text_input is not valid UTF-8")
    assert seen(stream=True).startswith("[invalid_request] give exactly one")


def test_replaced_inputs_get_the_dialects_types_and_shapes(server):
    options = {"sampling_parameters": GREEDY, "exclude_input_in_output": True}
    expected = infer(server, text_input="Notes. Hello", max_tokens=3, **options)
    assert ask(server, "retrieve", text_input="Hello", **options) == expected
    longer = json.dumps([{"role": "user", "content": "Notes"}, *CHAT])
    expected = infer(server, messages=longer, **options)
    assert ask(server, "retrieve", messages=json.dumps(CHAT), **options) == expected

    expected = infer(server, model="genloop_trtllm", text_input=[["Notes. Hi"]], max_tokens=[[3]])
    assert ask(server, "retrieve", "forwarder_trtllm", text_input=[["Hi"]]) == expected
    [refusal] = ask(server, "retrieve", "forwarder_trtllm", text_input=[["a"], ["b"]])
    assert "one prompt at a time, not a batch of 2" in refusal


def test_errors_keep_their_kind_even_after_a_response(server, guard):
    with pytest.raises(InvalidRequestError, match=r"^temperature"):
        guard.generate("Hello", temperature=-1)
    before = cancellations(server)
    responses = ask(server, "chain", text_input="Hello", stream=True, sampling_parameters=LONG)
    assert [type(each) for each in responses] == [dict, str]
    assert responses[1] == "[overloaded] too late"
    eventually(lambda: cancellations(server) == before + 1)
    [missing] = ask(server, "relay", parameters={"to": "nobody"}, text_input="Hello")
    assert missing.startswith("[model_failed] the model nobody failed")


def test_the_guard_reads_every_kind_of_prompt(server, guard, tiny):
    ids = Tokenizer.from_file(str(tiny() / "tokenizer.json")).encode("my Password").ids
    for prompt in ("my Password", ids):
        with pytest.raises(InvalidRequestError, match="does not discuss passwords"):
            guard.generate(prompt)
    with pytest.raises(InvalidRequestError, match="does not discuss passwords"):
        guard.chat([{"role": "user", "content": "my password"}, *CHAT])
    [refusal] = infer(server, ["token_ids"], model="guard", text_input="Hello")
    assert refusal.startswith("[invalid_request] this model reads the answer")


def test_the_guard_cuts_an_answer_and_stops_its_generation(server, guard, digit):
    before = cancellations(server)
    chunks = list(guard.stream("Hello", **digit))
    assert re.fullmatch(r"7{0,5}\[removed\]", "".join(chunk.text for chunk in chunks))
    assert (chunks[-1].finish_reason, chunks[-1].token_ids) == ("stop", [])
    eventually(lambda: cancellations(server) == before + 1)
    whole = guard.generate("Hello", **digit | {"max_tokens": 9}, logprobs=1, n=2)
    for each in (whole, *whole.alternatives):
        assert (each.text, each.token_ids, each.logprobs) == ("[removed]", [], [])


@pytest.mark.parametrize("model", ["forwarder", "forwarder_trtllm"])
def test_a_cut_ends_each_of_n_sequences_once(server, model, digit):
    values = {"text_input": "Hi", "sampling_parameters": json.dumps(digit | {"n": 3})}
    values |= {"stream": True, "return_finish_reason": True}
    if model.endswith("trtllm"):
        values = {name: [[value]] for name, value in values.items()}
    responses = ask(server, "cut", model, **values)
    texts = [text for response in responses for text in response["text_output"]]
    reasons = [reason for response in responses for reason in response["finish_reason"]]
    assert texts.count(b"[cut]") == reasons.count(b"stop") == 3
    assert b"".join(texts).count(b"7") <= 3 * 20


@pytest.mark.parametrize("model", ["guard", "untouched", "forwarder_trtllm"])
def test_a_clients_cancel_reaches_the_generation(server, model):
    with Client(server.url, model=model) as client:
        stream = client.stream("Hello", **LONG, bad_words=list("0123456789"))
        next(stream)
        stream.cancel()
        assert list(stream)[-1].finish_reason == "cancelled"


def test_a_cancel_that_comes_before_the_request_is_forwarded_is_kept(server):
    inputs = tensors(
        text_input="Hello", sampling_parameters=LONG, cancel_key=KEY, return_finish_reason=True
    )
    with plain_stream(server) as (client, results):
        client.async_stream_infer("forwarder", inputs, "", None, "a", parameters={"how": "slowly"})
        assert as_dict(results.get()) == {"text_output": [b"screening"]}
        client.async_stream_infer("forwarder", tensors(cancel=KEY))
    responses = [results.get() for _ in range(2)]
    [last] = [as_dict(each) for each in responses if each.get_response().id == "a"]
    assert last["finish_reason"] == [b"cancelled"]
    again = {"sampling_parameters": GREEDY, "cancel_key": KEY, "return_finish_reason": True}
    assert ask(server, "relay", text_input="Hello", **again)[0]["finish_reason"] == [b"length"]


def test_a_client_that_leaves_stops_the_generation(server):
    before = cancellations(server)
    inputs = tensors(text_input="Hello", stream=True, sampling_parameters=LONG | {"n": 16})
    with plain_stream(server) as (client, results):
        client.async_stream_infer("forwarder", inputs)
        results.get()
        client.stop_stream(cancel_requests=True)
    eventually(lambda: cancellations(server) == before + 1)


def test_any_toolkit_callee_is_stopped_when_nobody_reads_on(server):
    def stopped():
        return int(ask(server, "count_stopped", text_input="")[0]["text_output"][0])

    assert ask(server, "leave", text_input="") == [{"text_output": [b"first"]}]
    eventually(lambda: stopped() == 1)
    last = ask(server, "time_out", text_input="")[-1]
    assert last == "[model_failed] the model forwarder did not answer within 0.5 s"


def test_more_requests_than_the_server_has_threads_wait_at_once(server, guard):
    """Each would hold one of Triton's 32 threads until its answer, and no cancel could get in."""
    options = {"sampling_parameters": LONG, "cancel_key": KEY, "return_finish_reason": True}
    with plain_stream(server) as (client, results):
        for _ in range(48):
            client.async_stream_infer("forwarder", tensors(text_input="Hello", **options))
        client.async_stream_infer("forwarder", tensors(cancel=KEY))
    reasons = [as_dict(results.get()).get("finish_reason") for _ in range(49)]
    assert reasons.count([b"cancelled"]) == 48


def test_many_streams_at_once_get_their_own_answers(guard, direct):
    def answer(client, index):
        return "".join(chunk.text for chunk in client.stream(f"Hi {index % 4}", **GREEDY))

    expected = [answer(direct, index) for index in range(4)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(answer, [guard] * 64, range(64)))
    # A near tie may fall the other way in another batch.
    assert sum(got == expected[index % 4] for index, got in enumerate(answers)) >= 48


def test_the_gateway_offers_only_the_guard(server, direct, digit, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert server.get("OpenAI", "/health") == (200, {"ready": True})
    with openai.OpenAI(base_url=f"http://{server.addresses['OpenAI']}/v1", api_key="-") as api:
        chat = api.chat.completions.create
        assert [model.id for model in api.models.list()] == ["guard"]
        with pytest.raises(openai.NotFoundError):
            chat(model="genloop", messages=CHAT)
        with pytest.raises(openai.BadRequestError, match="does not discuss passwords"):
            chat(model="guard", messages=[{"role": "user", "content": "password?"}])
        answer = chat(model="guard", messages=CHAT, extra_body=GREEDY)
        assert answer.choices[0].message.content == direct.chat(CHAT, **GREEDY).text
        chunks = list(chat(model="guard", messages=CHAT, stream=True, extra_body=digit))
        assert "".join(each.choices[0].delta.content or "" for each in chunks).endswith("[removed]")
        assert chunks[-1].choices[0].finish_reason == "stop"


def test_bench_measures_the_guard(server, tmp_path):
    command = [sys.executable, "-m", "genloop", "bench", f"--url={server.url}", "--name=guard"]
    command += ["--concurrency=2", "--requests=4", "--tokens-in=10", "--tokens-out=5"]
    subprocess.run([*command, f"--json={tmp_path / 'out.json'}"], check=True)
    [level] = json.loads((tmp_path / "out.json").read_text())
    assert (level["requests"], level["output_tokens"], level["errors"]) == (4, 20, {})


def test_flags_after_two_dashes_reach_triton(server):
    assert server.get("HTTP", "/v2")[1]["name"] == "passed-on"


def test_the_documented_guard_is_the_example():
    assert documented("FORBIDDEN") in (ROOT / "model_repository/guard/1/model.py").read_text()


def test_a_prompt_is_scored_through_a_guard_unless_it_is_rewritten(server, guard, direct):
    options = {"max_tokens": 0, "prompt_logprobs": 1}
    assert guard.generate("Hello", **options) == direct.generate("Hello", **options)
    with (
        Client(server.url, model="retrieval") as client,
        pytest.raises(InvalidRequestError, match="has rewritten the prompt"),
    ):
        client.generate("When do you open?", **options)


def test_the_documented_retrieval_step_runs(server, direct):
    question = [{"role": "user", "content": "When do you open?"}]
    notes = [{"role": "system", "content": "We open at nine."}]
    with Client(server.url, model="retrieval") as client:
        assert client.chat(question, **GREEDY) == direct.chat(notes + question, **GREEDY)
        expected = direct.generate("We open at nine.\nWhen do you open?", **GREEDY)
        assert client.generate("When do you open?", **GREEDY) == expected
    probe(server.url, "retrieval", 60)
