"""Logits processors on a real server, wherever the worker runs."""

import os
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from genloop import Client, GenerationError, SetupError
from genloop.cli import app
from genloop.launcher.served import Served, make_repository
from genloop.protocol.limits import Limits
from genloop.protocol.settings import Settings
from tests.served.test_gateway import connect, openai
from tests.support.graphs import write_graph
from tests.support.processors import STEER, WATERMARK, steered, watermark_score
from tests.support.serving import gateway, metric, serve_repository

FLAGS = ["--logits-processor", WATERMARK, "--logits-processor", STEER, "--max-context=256"]
MODELS = ["genloop", "dlpack", "local", "attached", "hosted"]


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture(scope="module")
def server(tiny, device, tmp_path_factory):
    """A model for each placement, from each of the commands that take the flag."""
    root = tmp_path_factory.mktemp("processors")
    models = root / "models"
    precision = "fp16" if device == "cuda" else "fp32"

    def as_serve_does(model, tokenizer=None, **given):
        limits = Limits(max_context=256, max_streams=8)
        settings = Settings(limits=limits, logits_processors=(WATERMARK, STEER), **given)
        served = Served(str(model), settings, device, None if tokenizer else precision, tokenizer)
        make_repository(models, served, device, lambda _: None)

    def export(*flags):
        run(
            "export",
            tiny(),
            models,
            "--device",
            device,
            "--dtype",
            precision,
            "--max-streams=8",
            *flags,
            *FLAGS,
        )

    as_serve_does(tiny(), speculate=str(tiny()), draft_tokens=3)
    graph = write_graph(tiny(), "optimum", root / "graph/model.onnx")
    as_serve_does(graph, str(tiny()), name="hosted")
    export("--name=dlpack", "--sample-in=generation_model", "--speculate=ngram")
    export("--name=local", "--in-process")
    write_graph(tiny(), "full, ids alone", models / "theirs/1/model.onnx")
    run(
        "attach",
        models,
        "theirs",
        "--tokenizer",
        tiny(),
        "--name=attached",
        "--device",
        device,
        *FLAGS,
    )
    with serve_repository(models) as running:
        yield running


@pytest.mark.parametrize("model", MODELS)
def test_each_row_has_its_own_tokens_and_arguments(server, model):
    prompts = [[9], [*range(10, 50)], [5, 6] * 4, [8, 8]]
    with Client(server.url, model=model) as client:
        streams = [
            client.stream(prompt, max_tokens=30, extra_args={"key": key})
            for key, prompt in enumerate(prompts)
        ]
        for key, (prompt, stream) in enumerate(zip(prompts, streams, strict=True)):
            assert [i for chunk in stream for i in chunk.token_ids] == steered(prompt, key, 30)
    if model == "genloop":
        assert metric(server, "genloop_draft_accepted_tokens_total") > 0


@pytest.mark.parametrize("model", MODELS)
def test_the_watermark_is_detected_unless_the_request_turns_it_off(server, model):
    options = {"max_tokens": 100, "ignore_eos": True, "seed": 3, "temperature": 1.5}
    with Client(server.url, model=model) as client:
        marked = client.generate("a", **options)
        plain = client.generate("a", **options, extra_args={"watermark": 0})
    assert watermark_score(marked.token_ids) > 4 > watermark_score(plain.token_ids)


@pytest.mark.parametrize("model", MODELS)
def test_a_failure_has_its_message_and_the_server_goes_on(server, model):
    with Client(server.url, model=model) as client:
        with pytest.raises(GenerationError, match="processor steer raised ValueError: née"):
            client.generate("a", extra_args={"raise": "née"})
        with pytest.raises(GenerationError, match="watermark must be a number"):
            client.generate("a", extra_args={"watermark": "much"})
        assert client.generate([9], extra_args={"key": 1}).token_ids == steered([9], 1, 16)


def test_a_grammar_holds_after_the_processors_and_logprobs_are_of_their_logits(server):
    with Client(server.url) as client:
        grammar = {"regex": "[ab]{9}"}
        text = client.generate("a", structured_outputs=grammar, extra_args={"key": 1}).text
        assert re.fullmatch("[ab]{9}", text)
        scored = client.generate("a", logprobs=0, extra_args={"key": 1}).logprobs
        assert {(each.rank, each.logprob) for each in scored} == {(1, 0)}


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_gateway_takes_vllm_xargs_and_no_code(server):
    with gateway(server) as base, connect(base) as remote, Client(server.url) as client:

        def ask(**body):
            return remote.completions.create(model="genloop", prompt=[9], extra_body=body)

        expected = client.generate([9], extra_args={"key": 4}).text
        assert ask(vllm_xargs={"key": 4}).choices[0].text == expected
        for body, message in [
            ({"vllm_xargs": {"key": "x" * 20000}}, "vllm_xargs has 20010 characters"),
            ({"extra_args": {"key": 4}}, "use vllm_xargs"),
            ({"logits_processors": [STEER]}, "is not supported"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                ask(**body)


def test_the_export_cache_is_left_as_it_was(server):
    cache = Path(os.environ["GENLOOP_CACHE"])
    assert list(cache.rglob("model.onnx"))
    assert not list(cache.rglob("logits_processors"))


def test_a_deployment_carries_the_file(tiny, tmp_path):
    run("deploy", tiny(), tmp_path / "out", "--image=me/model", "--device=cpu", *FLAGS)
    copy = tmp_path / "out/models/genloop_step/1/logits_processors/watermark.py"
    assert copy.read_bytes() == Path(WATERMARK.rpartition(":")[0]).read_bytes()


@pytest.mark.parametrize(
    ("reference", "message"),
    [("rules.py", "must be a Python file and the name"), ("absent.py:rule", "cannot be read")],
)
def test_a_wrong_flag_is_refused_before_anything_is_fetched(tmp_path, reference, message):
    with pytest.raises(SetupError, match=f"--logits-processor.*{message}"):
        run("export", "no/such-model", tmp_path, "--device=cpu", "--logits-processor", reference)
