"""Serving and exporting an exporter's file: when it is converted, and what the user is told."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from genloop import Client, SetupError
from genloop.cli import app
from genloop.launcher.launch import launch
from genloop.launcher.served import Served, make_repository
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import StepManifest, read_manifest
from genloop.protocol.settings import Settings
from scripts.benchmark.genai_file import write_genai_file
from scripts.benchmark.weights import write_checkpoint
from tests.support.adapters import save_adapter
from tests.support.checkpoints import altered
from tests.support.oracle import Oracle
from tests.support.serving import installation

CONVERTED = "converted to genloop's own graph, whose logits agreed"
PROMPT = list(range(40, 90))
SMALL = Settings(limits=Limits(max_streams=4))


def served(case, **fields):
    return Served(str(case.file), **{"settings": SMALL, "tokenizer": str(case.tokenizer)} | fields)


def prepare(what, folder, device="cpu"):
    """Make the repository that `serve` would, and return what the user is told."""
    said = []
    make_repository(folder, what, device, said.append)
    return "\n".join(said)


def check_served(what, checkpoint, device):
    said = []
    what = replace(what, device=device)
    starting = launch(what, installation(), progress=said.append)
    with starting as (server, _), Client(server.url) as client:
        tokens = client.generate(PROMPT, temperature=0, max_tokens=16).token_ids
    Oracle(checkpoint).check_greedy(device, PROMPT, tokens, 16)
    return "\n".join(said), tokens


def test_a_changed_weight_is_served(exported, tmp_path, device):
    case = exported("genai-llama" if device == "cpu" else "genai-llama-fp16").copy(tmp_path)
    assert "Converting it" in prepare(served(case), tmp_path / "first", device)
    again = prepare(served(case), tmp_path / "again", device)
    assert CONVERTED in again
    assert "Converting it" not in again

    # The data keeps its size and its time, and the graph's file is not touched.
    name = "model.layers.1.mlp.down_proj"
    tensor = ir.load(case.file).graph.initializers[f"{name}.MatMul.weight"].const_value
    before = Path(tensor.path).stat()
    np.memmap(tensor.path, tensor.dtype.numpy(), "r+", tensor.offset, (48, 64))[3, 5] = 60
    os.utime(tensor.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = altered(case.checkpoint, tmp_path / "changed")
    weights = load_file(changed / "model.safetensors")
    weights[f"{name}.weight"][5, 3] = 60
    save_file(weights, changed / "model.safetensors")

    said, tokens = check_served(served(case), changed, device)
    assert "Converting it" in said
    assert CONVERTED in said
    assert tokens != Oracle(case.checkpoint).greedy(PROMPT, 16)


def test_a_file_with_a_changed_node_runs_as_it_is(exported, tmp_path):
    case = exported("genai-llama").copy(tmp_path)
    model = onnx.load(case.file, load_external_data=False)
    attention = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    next(given for given in attention.attribute if given.name == "softcap").f = 1e6
    onnx.save(model, case.file)
    # No logit shows this cap, and only genai_config.json gives the head size.
    said, _ = check_served(Served(str(case.file)), case.checkpoint, "cpu")
    assert (
        f"as it is, without converting it. Its GroupQueryAttention node {attention.name!r}" in said
    )
    assert "softcap" in said


def test_the_probes_notice_values_in_another_order_and_their_verdict_is_kept(exported, tmp_path):
    case = exported("optimum-llama").copy(tmp_path)
    model = ir.load(case.file)
    softmax = next(node for node in model.graph if node.op_type == "Softmax")
    [product] = next(n for n in softmax.successors() if n.op_type == "Where").successors()
    [transpose] = product.successors()
    transpose.attributes["perm"] = ir.AttrInt64s("perm", [0, 2, 3, 1])
    ir.save(model, case.file)
    for folder, is_probed in (("first", True), ("again", False)):
        said = prepare(served(case), tmp_path / folder)
        assert "as it is, without converting it. On probe prompts" in said
        assert ("Comparing" in said) == is_probed


@pytest.mark.parametrize("name", ["genai-qwen2", "optimum-llama-no-past"])
def test_a_cache_that_slides_and_no_cache_are_probed_too(exported, tmp_path, name):
    assert CONVERTED in prepare(served(exported(name)), tmp_path)


def test_flags_that_forbid_need_or_suit_a_conversion(exported, tmp_path):
    # As in the Hugging Face cache, the files are links to others elsewhere.
    case = exported("mobius-qwen3")
    for path in case.file.parent.iterdir():
        (tmp_path / path.name).symlink_to(path)
    file = replace(served(case), model=str(tmp_path / "model.onnx"))
    as_it_is = "as it is, without converting it. "
    cases = [
        ({"convert": False}, f"{as_it_is}--no-convert"),
        ({"overrides": {"logits_output": "logits"}}, f"{as_it_is}--override"),
        ({"overrides": {"head_size": "32", "padding": "left"}}, CONVERTED),
        ({"settings": Settings(in_process=True)}, CONVERTED),
        ({"settings": Settings(sample_in="generation_model")}, CONVERTED),
        ({"settings": Settings(speculate="ngram")}, CONVERTED),
        ({"quantization": "int8"}, CONVERTED),
    ]
    for index, (fields, expected) in enumerate(cases):
        assert expected in prepare(replace(file, **fields), tmp_path / str(index))
    assert read_manifest(tmp_path / "6/genloop_step/1", StepManifest).quantization == "int8"
    with pytest.raises(SetupError, match=r"--speculate need\. --no-convert was given"):
        prepare(replace(file, convert=False, quantization="int8"), tmp_path / "refused")


def test_a_cache_that_cannot_be_written_does_not_stop_the_file(exported, tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))
    said = prepare(served(exported("optimum-llama")), tmp_path / "models")
    assert "as it is, without converting it. Converting it failed" in said


@pytest.mark.parametrize("damage", ["graph", "data", "no data"])
def test_a_damaged_file_is_named(exported, tmp_path, damage):
    case = exported("genai-llama").copy(tmp_path)
    path = case.file if damage == "graph" else case.file.with_name("model.onnx.data")
    os.truncate(path, path.stat().st_size // 2)
    if damage == "no data":
        path.unlink()
    with pytest.raises(SetupError, match=r"cannot be read|model\.onnx\.data"):
        prepare(served(case, precision="fp32"), tmp_path / "models")


def test_export_lowers_the_precision_only_when_asked(exported, tmp_path):
    case = exported("mobius-gpt2")
    command = ["export", str(case.file), str(tmp_path), f"--tokenizer={case.tokenizer}"]
    refused = CliRunner().invoke(app, [*command, "--device=cuda"])
    assert "Give --dtype fp16 or --dtype bf16" in str(refused.exception)
    assert not any(tmp_path.iterdir())
    assert CliRunner().invoke(app, [*command, "--device=cuda", "--dtype=bf16"]).exit_code == 0
    step = read_manifest(tmp_path / "genloop_step/1", StepManifest)
    assert (step.device, step.precision, step.layers) == ("cuda", "bf16", 2)


def test_an_adapter_of_a_file_gets_no_warning_about_its_base(exported, tmp_path, caplog):
    case = exported("mobius-qwen3")
    adapter = save_adapter(case.checkpoint, tmp_path, base_model_name_or_path="org/tuned").adapter
    command = ["export", str(case.file), str(tmp_path / "models"), f"--tokenizer={case.tokenizer}"]
    result = CliRunner().invoke(app, [*command, "--device=cpu", f"--lora=a={adapter}"])
    assert (result.exit_code, "was trained on" in caplog.text + result.output) == (0, False)


def test_the_benchmarks_file_converts(tmp_path, device):
    write_checkpoint("tiny", tmp_path / "checkpoint")
    file = write_genai_file(tmp_path / "checkpoint", tmp_path / "file")
    assert CONVERTED in prepare(Served(str(file)), tmp_path / "models", device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["genai-qwen3", "mobius-mistral", "optimum-llama"])
def test_an_fp16_file_is_converted_on_a_gpu(exported, name):
    case = exported(f"{name}-fp16")
    said, _ = check_served(served(case), case.checkpoint, "cuda")
    assert CONVERTED in said


@pytest.mark.gpu
def test_an_fp32_file_on_a_gpu_is_converted_only_with_a_dtype(exported, tmp_path):
    file = served(exported("optimum-llama"))
    assert "as it is, without converting it. It is fp32" in prepare(file, tmp_path / "a", "cuda")
    assert CONVERTED in prepare(replace(file, precision="fp16"), tmp_path / "b", "cuda")
