"""Full-sequence and past-in, present-out models, under the same check as genloop's own."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from genloop import Client, SetupError
from genloop.cli import app
from genloop.launcher.launch import launch
from genloop.launcher.served import Served
from genloop.protocol.limits import Limits
from genloop.protocol.settings import Settings
from genloop.repository import source
from genloop.repository.attach import attach
from tests.support.agreement import check_alone_and_among_16, check_beams
from tests.support.checkpoints import save_tiny
from tests.support.graphs import FLAVOURS, write_graph
from tests.support.serving import (
    edit,
    export,
    infer,
    installation,
    metric,
    serve_repository,
    steps_run,
)

DEPLOYED = """\
name: "gpt2"
platform: "onnxruntime_onnx"
default_model_filename: "model.bin"
max_batch_size: 0
input [ { name: "input_ids", data_type: TYPE_INT32, dims: [ -1, -1 ] } ]
output [ { name: "output", data_type: TYPE_FP32, dims: [ -1, -1, 50257 ] } ]
instance_group [ { kind: KIND_GPU } ]
"""


def run_readme_command(name, replacements):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    words = re.search(rf"^scripts/genloop ({name} .*?) +#", readme, re.M)[1].split()
    result = CliRunner().invoke(app, [str(replacements.get(word, word)) for word in words])
    assert result.exit_code == 0, result.output


def deploy(checkpoint, folder, device, config=DEPLOYED):
    """A repository that someone else wrote, with a generation model attached."""
    write_graph(checkpoint, "full, ids alone", folder / "gpt2/1/model.bin", logits="output")
    config = config if device == "cuda" else config.replace("KIND_GPU", "KIND_CPU")
    (folder / "gpt2/config.pbtxt").write_text(config)
    before = {path: path.stat().st_mtime_ns for path in (folder / "gpt2").rglob("*")}
    run_readme_command("attach", {"models": folder, "openai-community/gpt2": checkpoint})
    assert {path: path.stat().st_mtime_ns for path in (folder / "gpt2").rglob("*")} == before
    assert sorted(path.name for path in folder.iterdir()) == ["genloop", "gpt2"]
    return folder


def check_on_the_device(server):
    """After a step of decoding, all but the mask and the positions must have been on the GPU."""
    Client(server.url).generate([1, 2, 3], max_tokens=3, ignore_eos=True)
    [answer] = infer(server, describe=True)
    call = json.loads(answer["text_output"][0])["last_call"]
    assert {name for name, _, on_gpu, _ in call if not on_gpu} <= {"attention_mask", "position_ids"}
    assert metric(server, "genloop_host_fallbacks_total") == 0


def samples_in_step_model(server):
    """Only plans and ids then cross BLS."""
    [answer] = infer(server, describe=True)
    return json.loads(answer["text_output"][0])["samples_in_step_model"]


@pytest.fixture(scope="module")
def distilgpt2():
    return source.fetch("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def wide_gpt2(tmp_path_factory):
    save_tiny("gpt2", folder := tmp_path_factory.mktemp("wide"), vocab_size=50257)
    return folder


async def test_full_sequence_distilgpt2(distilgpt2, tmp_path):
    with serve_repository(deploy(distilgpt2, tmp_path, "cpu")) as server:
        await check_alone_and_among_16(server, distilgpt2, "cpu", shrink=5)


async def test_past_and_present_smollm2(smollm2, tmp_path, device):
    with serve_repository(export(smollm2, tmp_path, device, backend="onnxruntime")) as server:
        await check_alone_and_among_16(server, smollm2, device, shrink=3)


async def test_the_deployed_config_works_unchanged(wide_gpt2, tmp_path, device):
    with serve_repository(deploy(wide_gpt2, tmp_path, device)) as server:
        await check_alone_and_among_16(server, wide_gpt2, device, shrink=3)
        if device == "cuda":
            check_on_the_device(server)


@pytest.mark.parametrize("flavour", FLAVOURS)
async def test_tiny_graphs_with_each_signature(tiny, tmp_path, device, flavour):
    checkpoint = tiny("llama" if flavour in ("optimum", "genai") else "gpt2")
    graph = write_graph(checkpoint, flavour, tmp_path / "my gräph.onnx", device)
    served = Served(str(graph), device=device, tokenizer=str(checkpoint))
    with launch(served, installation()) as (server, _):
        await check_alone_and_among_16(server, checkpoint, device, shrink=2)
        await check_beams(server, checkpoint, device, max_tokens=12)
        assert ("only streams of equal length" in server.log.read_text()) == ("ignore" in flavour)
        assert samples_in_step_model(server)


@pytest.mark.parametrize("flavour", ["optimum", "genai"])
async def test_a_past_that_crosses_bls(tiny, tmp_path, device, flavour):
    graph = write_graph(tiny(), flavour, tmp_path / "model.onnx", device)
    settings = Settings(sample_in="generation_model")
    served = Served(str(graph), settings, device=device, tokenizer=str(tiny()))
    with launch(served, installation()) as (server, _):
        await check_alone_and_among_16(server, tiny(), device, shrink=2)
        assert not samples_in_step_model(server)
        if device == "cuda":
            check_on_the_device(server)


@pytest.mark.parametrize("name", ["gpt2", "gpt2-gelu-untied", "mistral", "qwen2", "qwen3"])
async def test_the_standard_graph_of_each_family(tiny, tmp_path, device, name):
    with serve_repository(export(tiny(name), tmp_path, device, backend="onnxruntime")) as server:
        await check_alone_and_among_16(server, tiny(name), device, shrink=3)


@pytest.mark.parametrize("flavour", ["optimum", "genai", "full, masked"])
def test_streams_of_different_lengths_share_calls(tiny, tmp_path, flavour):
    graph = write_graph(tiny(), flavour, tmp_path / "model.onnx")
    served = Served(str(graph), device="cpu", tokenizer=str(tiny()))
    with launch(served, installation()) as (server, _):
        with Client(server.url) as client:
            streams = [
                client.stream([1] * 2 * n, max_tokens=100, ignore_eos=True) for n in range(1, 7)
            ]
            assert [sum(len(chunk.token_ids) for chunk in s) for s in streams] == [100] * 6
        assert steps_run(server) < 300


@pytest.mark.parametrize(
    "config",
    [
        "",
        'backend: "onnxruntime" max_batch_size: 3 instance_group { kind: KIND_CPU } '
        'input { name: "input_ids" data_type: TYPE_INT32 dims: -1 } '
        'output { name: "logits" data_type: TYPE_FP32 dims: [-1, 260] }',
        'backend: "onnxruntime" instance_group { kind: KIND_CPU } '
        'input { name: "input_ids" data_type: TYPE_INT32 dims: [1, 400] } '
        # The native backend refuses to fix an output's dimension that the graph leaves open.
        'output { name: "logits" data_type: TYPE_FP32 dims: [-1, -1, 260] }',
    ],
    ids=["no config", "batching", "fixed shape"],
)
async def test_the_batch_dimension_comes_from_the_config(tiny, tmp_path, config):
    write_graph(tiny("gpt2"), "full, ids alone", tmp_path / "theirs/2/model.onnx")
    if config:
        (tmp_path / "theirs/config.pbtxt").write_text(config)
    attach(tmp_path, "theirs", str(tiny("gpt2")), Settings(limits=Limits(max_streams=5)), {})
    with serve_repository(tmp_path) as server:
        await check_alone_and_among_16(server, tiny("gpt2"), "cpu", shrink=3)


def test_a_callee_that_has_changed_fails_at_load(wide_gpt2, tmp_path):
    deploy(wide_gpt2, tmp_path, "cpu")
    edit(tmp_path / "gpt2/config.pbtxt", "TYPE_INT32", "TYPE_FP32")
    expected = (
        r"expected input_ids to be INT32 or INT64 \[batch, tokens\], and found input_ids FP32"
    )
    with pytest.raises(SetupError, match=expected), serve_repository(tmp_path):
        pass


def test_an_old_runtime_gets_the_standard_graph_and_is_told_the_cost(tiny, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.26.0")
    said, served = [], Served(str(tiny()), device="cpu")
    with launch(served, installation(), progress=said.append) as (server, _):
        assert Client(server.url).generate("a", min_tokens=16).finish_reason == "length"
        assert samples_in_step_model(server)
    assert "1.26.0 is older than 1.32, so the standard graph is used. It copies" in said[0]


@pytest.mark.gpu
@pytest.mark.parametrize("flavour", ["optimum", "full, ids alone"])
async def test_a_step_model_that_returns_cpu_tensors_gives_the_same_tokens(tiny, tmp_path, flavour):
    write_graph(tiny(), flavour, tmp_path / "theirs/1/model.onnx")
    (tmp_path / "theirs/config.pbtxt").write_text("instance_group { kind: KIND_CPU }")
    attach(tmp_path, "theirs", str(tiny()), Settings(), {}, device="cuda")
    with serve_repository(tmp_path) as server:
        await check_alone_and_among_16(server, tiny(), "cpu")
        assert metric(server, "genloop_host_fallbacks_total") > 0
