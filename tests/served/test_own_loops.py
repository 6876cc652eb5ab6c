"""`Generator` in users' models, the examples of docs/own-loops.md, and the storyteller."""

import contextlib
import json
import re
import shlex
import shutil
import urllib.error
from pathlib import Path

import pytest

from genloop import Client, SetupError
from genloop.repository.hosting import host_onnx_models
from genloop.repository.source import DEFAULT_MODEL
from tests.served.test_processors import run
from tests.support.graphs import write_graph
from tests.support.oracle import Oracle
from tests.support.processors import STEER, WATERMARK, steered, watermark_score
from tests.support.serving import (
    edit,
    eventually,
    infer,
    metric,
    plain_stream,
    post,
    serve_stock,
    tensors,
)

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/own-loops.md").read_text(), re.S)
CONFIG = """\
backend: "python"
input { name: "call" data_type: TYPE_STRING dims: [1] }
input { name: "ids" data_type: TYPE_INT32 dims: [-1] optional: true }
output { name: "output" data_type: TYPE_STRING dims: [1] }
model_transaction_policy { decoupled: true }
"""
MODELS = ["shared", "processed", "deployed"]
GREEDY = {"temperature": 0, "max_tokens": 20}
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
UNCHANGED = {
    "shared": {"extra_args": {"repeat_cost": 0}},
    "processed": {"extra_args": {"watermark": 0}},
    "deployed": {},
}
"""For each model, the options with which its processors change nothing."""


def add_loop(models, name, device="cpu", **arguments):
    (models / name / "1").mkdir(parents=True)
    kind = "kind: KIND_GPU gpus: [0]" if device == "cuda" else "kind: KIND_CPU"
    (models / name / "config.pbtxt").write_text(f"{CONFIG}instance_group {{ {kind} }}\n")
    shutil.copy(ROOT / "tests/support/loop_model.py", models / name / "1/model.py")
    (models / name / "1/arguments.json").write_text(json.dumps(arguments))


@pytest.fixture(scope="module")
def server(tiny, device, tmp_path_factory):
    root = tmp_path_factory.mktemp("loops")
    models = root / "models"
    small = [f"--device={device}", "--max-streams=16", "--max-context=4096"]
    small += ["--dtype=fp16"] if device == "cuda" else []
    with contextlib.chdir(root), pytest.MonkeyPatch.context() as patch:
        for _, block in BLOCKS:
            if block.startswith("# "):
                path = Path(block.split()[1])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(block)
            elif block.startswith("genloop export") and " models " in block:
                run(*shlex.split(block.replace(DEFAULT_MODEL, str(tiny())))[1:], *small)
        shutil.copytree(ROOT / "model_repository/storyteller", models / "storyteller")
        add_loop(models, "shared", device, model="genloop")
        add_loop(models, "intruder", model="genloop_step", tokenizer="../../genloop/1")
        flags = ["--name=processed", "--step-only", "--logits-processor", WATERMARK]
        run("export", tiny(), models, *flags, "--speculate=ngram", *small)
        add_loop(
            models, "processed", device, model="processed_step", function=STEER, draft_tokens=3
        )
        write_graph(tiny(), "optimum", models / "theirs/1/model.onnx")
        add_loop(models, "deployed", device, model="theirs", tokenizer=str(tiny()))
        if device == "cpu":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        host_onnx_models(models, root / "hosted")
        # Models are loaded by name, so that a test can add one that must fail to load.
        flags = ["--model-control-mode=explicit", "--load-model=*"]
        with serve_stock(root / "hosted", *flags, "--disable-auto-complete-config") as running:
            with Client(running.url) as client:
                client.generate("a")  # So that it, and not the intruder, has its step model.
            yield running


def ask(server, model, inputs=None, **call):
    """The outputs that the model's Generator gave, or the error's text."""
    responses = infer(server, model=model, call=call, **inputs or {})
    if isinstance(responses[-1], str):
        return responses[-1]
    outputs = [json.loads(response["output"][0]) for response in responses]
    return [output for output in outputs if output]


def joined(outputs, field="ids"):
    return [item for output in outputs for item in output[field]]


def test_the_examples_in_the_docs_run(server, capsys):
    [client_code] = [block for _, block in BLOCKS if block.startswith("import genloop")]
    client_code = client_code.replace("127.0.0.1:8001", server.url)
    # A random model may otherwise end at once, and print nothing.
    exec(client_code.replace("extra_args=", "min_tokens=16, extra_args="), {})
    assert capsys.readouterr().out.strip()
    with Client(server.url) as client:
        ids = client.generate([9], extra_args={"repeat_cost": -100}).token_ids
    assert ids == [9] * 16

    shout = b"".join(each["shout"][0] for each in infer(server, model="writer", prompt="Hi"))
    assert shout.decode() == shout.decode().upper()
    assert metric(server, "genloop_output_tokens_total", "writer") > 0
    [response] = infer(server, model="brief", prompt="Hi")
    assert len(response["answer"][0].decode()) < 26


def test_the_storyteller_sends_the_likeliest_of_its_tries(server):
    responses = infer(server, model="storyteller", opening="Once", sentences=2)
    assert len(responses) == 2
    options = {"max_tokens": 40, "min_tokens": 4, "logprobs": 0}
    with Client(server.url) as client:
        tries = [client.generate("Once", seed=seed, **options) for seed in range(4)]

    def first_sentence(logprobs):
        ends = (i for i, each in enumerate(logprobs) if i >= 4 and each.text in (".", "!", "?"))
        return logprobs[: next(ends, 40) + 1]

    sentences = [first_sentence(each.logprobs) for each in tries]
    best = max(sum(each.logprob for each in one) / len(one) for one in sentences)
    assert responses[0]["logprob"] == pytest.approx([best], abs=0.05)
    assert 4 <= len(responses[0]["token_ids"]) <= 40
    assert "from 1 to 20" in infer(server, model="storyteller", opening="a", sentences=0)[0]


@pytest.mark.parametrize("model", MODELS)
def test_text_ids_and_messages_give_the_tokens_of_transformers(server, tiny, device, model):
    oracle, options = Oracle(tiny()), GREEDY | UNCHANGED[model]
    messages = [{"role": "user", "content": "Hi"}]
    chat = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for prompt, ids in [("Hi né", oracle.tokenizer.encode("Hi né")), (messages, chat)]:
        outputs = ask(server, model, prompt=prompt, **options)
        oracle.check_greedy(device, ids, joined(outputs), 20)
        assert [each for each in outputs if each["reason"]] == outputs[-1:]
    outputs = ask(server, model, {"ids": [1, 5, 9]}, return_logits=True, device_ids=True, **options)
    oracle.check_greedy(device, [1, 5, 9], joined(outputs), 20)
    assert joined(outputs, "best") == joined(outputs)
    assert {each["module"] for each in outputs} == {"cupy" if device == "cuda" else "numpy"}


@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_is_scored_without_the_logits_processors(server, tiny, device, model):
    prompt = [*range(20, 170)]
    outputs = ask(server, model, prompt=prompt, prompt_logprobs=0, max_tokens=0)
    expected = Oracle(tiny()).logprobs(prompt[:1], prompt[1:])[range(149), prompt[1:]]
    tolerance = 1e-3 if device == "cpu" else 0.15
    assert joined(outputs, "scores") == pytest.approx([None, *expected], abs=tolerance)
    assert (joined(outputs), outputs[-1]["reason"]) == ([], "length")


def test_calls_in_flight_share_their_steps_and_run_both_kinds_of_processor(server):
    before = metric(server, "nv_inference_count", "processed_step")
    calls = [{"prompt": [9], "max_tokens": 50, "extra_args": {"key": key}} for key in range(8)]
    assert ask(server, "processed", gather=calls) == [[steered([9], key, 50) for key in range(8)]]
    assert metric(server, "nv_inference_count", "processed_step") - before < 8 * 50 / 2
    options = {"max_tokens": 100, "ignore_eos": True, "seed": 3, "temperature": 1.5}
    assert watermark_score(joined(ask(server, "processed", prompt="a", **options))) > 4


def test_a_shared_engine_answers_as_its_own_model_does(server):
    with Client(server.url) as client:
        expected = client.generate("Hi", seed=4, n=2, stop="e")
    outputs = ask(server, "shared", prompt="Hi", seed=4, n=2, stop="e")
    texts = ["".join(each["text"] for each in outputs if each["index"] == i) for i in (0, 1)]
    assert texts == [expected.text, expected.alternatives[0].text]


@pytest.mark.parametrize("model", ["shared", "processed"])
def test_leaving_the_loop_or_the_connection_stops_the_generation(server, model):
    def cancelled():
        return metric(server, "genloop_requests_total", model, outcome="cancelled")

    assert len(ask(server, model, leave_after=2, **ENDLESS)) == 2
    with plain_stream(server) as (client, results):
        client.async_stream_infer(model, tensors(call=ENDLESS))
        results.get(timeout=60)
        client.stop_stream(cancel_requests=True)
    eventually(lambda: cancelled() == 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"prompt": 5}, "[invalid_request] the prompt must be text, token ids or a list"),
        ({"prompt": [1, 99999]}, "[invalid_request] input_ids holds the token id 99999"),
        ({"prompt": "a", "max_token": 1}, "did you mean max_tokens?"),
        ({"prompt": "a", "stop_rules": ["os.system"]}, "A stop rule is a plain function"),
        ({"gather": [{"prompt": "a", "n": 2}]}, "n must be 1"),
        ({"prompt": "a", "extra_args": {"raise": "no"}}, "steer raised ValueError: no"),
    ],
)
def test_an_error_reaches_the_client(server, call, message):
    assert message in ask(server, "processed", **call)


def test_a_step_model_that_is_taken_says_by_whom_and_what_to_do(server):
    error = ask(server, "intruder", prompt="a")
    assert "belongs to the instance genloop/0" in error
    assert "give Generator that model's name" in error
    with Client(server.url) as client:
        assert client.generate("a", min_tokens=16).num_output_tokens == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "absent"}, "generates with 'absent', and .* is missing"),
        ({"model": "theirs"}, "needs a tokenizer for theirs"),
        ({"model": "genloop", "logits_processors": [STEER]}, "shares the engine of genloop"),
        ({"model": "writer_step", "max_streams": 2}, "has no parameter 'max_streams'"),
    ],
    ids=["no model", "no tokenizer", "shared", "unknown setting"],
)
def test_a_generator_that_cannot_work_says_why_when_it_loads(server, arguments, message, tmp_path):
    add_loop(server.log.with_suffix(""), tmp_path.name, **arguments)
    with pytest.raises(urllib.error.HTTPError) as failure:
        post(server, f"repository/models/{tmp_path.name}/load")
    with failure.value as response:
        assert re.search(message, json.load(response)["error"])


def test_an_engine_that_cannot_be_shared_and_a_misplaced_processor_are_explained(server, tiny):
    models = server.log.with_suffix("")
    run("export", tiny(), models, "--name=single", "--device=cpu", "--logits-processor", STEER)
    edit(models / "single_step/config.pbtxt", "logits_processors/processors.py:steer", "")
    add_loop(models, "second", model="single")
    for name in ("single_step", "single", "second"):
        post(server, f"repository/models/{name}/load").close()
    assert "Export it with --frontends 2 or more" in ask(server, "second", prompt="a")
    [error] = infer(server, model="single", text_input="a")
    assert "must have the logits processors steer in its own config, and it has none" in error
    with pytest.raises(SetupError, match="calls single_step, which serves one caller"):
        run("export", tiny(), models, "--name=single", "--step-only", "--overwrite")


@pytest.mark.parametrize("flag", ["--in-process", "--backend=onnxruntime", "--frontends=2"])
def test_step_only_refuses_what_needs_a_generation_model(tmp_path, flag):
    with pytest.raises(SetupError, match="--step-only"):
        run("export", "no/such-model", tmp_path, "--device=cpu", "--step-only", flag)
