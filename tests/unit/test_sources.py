"""Revisions, models that do not fit, and checkpoints that are refused for what they are."""

import json
import re
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import load_file

from genloop import SetupError
from genloop.cli.flags import Loading
from genloop.export.checkpoint import read_decoder
from genloop.export.size import exported_size, read_headers
from genloop.export.weights import Weights
from genloop.launcher import served
from genloop.protocol.manifest import GRAPH_FILE, Target
from genloop.protocol.settings import Settings
from genloop.repository import cache, source
from genloop.repository.fit import Destination
from genloop.worker.runtime.shared_weights import read_bytes
from tests.released.repositories import genloop as run
from tests.support.checkpoints import altered
from tests.support.quantized import RECIPES, save_quantized

MAIN, OLD = "a" * 40, "b" * 40
NAME = "someone/model"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the hub, which fills a real cache. `commits` maps each to a folder."""
    root = tmp_path / "hub/models--someone--model"
    state = SimpleNamespace(commits={}, root=root, calls=0)
    branches = {None: MAIN, "main": MAIN, "refs/pr/1": OLD, "v1": OLD}

    def list_repo_files(name, revision):
        return [path.name for path in state.commits[revision].iterdir()]

    def snapshot_download(name, allow_patterns, revision):
        assert name == NAME
        state.calls += 1
        commit = branches.get(revision, revision)
        snapshot, ref = root / "snapshots" / commit, root / "refs" / (revision or "main")
        names = list_repo_files(name, commit)
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)
        for file in filter_repo_objects(names, allow_patterns=allow_patterns):
            snapshot.mkdir(parents=True, exist_ok=True)
            shutil.copy2(state.commits[commit] / file, snapshot / file)
        return str(snapshot)

    def get_safetensors_metadata(name, revision):
        tensors = {
            name: SimpleNamespace(dtype=it.dtype, shape=it.shape, data_offsets=(0, it.size))
            for name, it in read_headers(state.commits[revision], None).items()
        }
        files = {"model.safetensors": SimpleNamespace(tensors=tensors)}
        return SimpleNamespace(files_metadata=files)

    for function in (list_repo_files, snapshot_download, get_safetensors_metadata):
        monkeypatch.setattr(huggingface_hub, function.__name__, function)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root.parent))
    return state


def has_weights(hub):
    return any(hub.root.rglob("*.safetensors"))


def context_of(export):
    return json.loads((export / "genloop_step/1/genloop.json").read_text())["context"]


def test_each_revision_has_its_own_export_and_a_hit_needs_no_hub(tiny, hub):
    hub.commits = {MAIN: tiny(), OLD: tiny("gpt2")}
    names = [Loading(revision=it).served(NAME, Settings()).model for it in (None, "v1", OLD)]
    first = [cache.cached_export(name, Target("cpu")) for name in names]
    assert list(map(context_of, first)) == [4096, 1024, 1024]
    hub.calls = 0
    assert [cache.cached_export(name, Target("cpu")) for name in names] == first
    assert hub.calls == 0


def test_export_deploy_and_attach_take_a_revision(tiny, hub, tmp_path):
    hub.commits = {OLD: tiny("gpt2")}
    flags = ["--revision=refs/pr/1", "--device=cpu"]
    run("export", NAME, tmp_path / "a", "--backend=onnxruntime", *flags)
    run("deploy", NAME, tmp_path / "b", "--image=mine", *flags)
    run("attach", tmp_path / "a", "genloop_step", f"--tokenizer={NAME}", "--name=more", *flags)
    assert context_of(tmp_path / "a") == context_of(tmp_path / "b/models") == 1024
    assert (tmp_path / "a/more/1/tokenizer/tokenizer.json").exists()
    with pytest.raises(SetupError, match=r"model@v2 .* Check the name, the revision"):
        run("export", NAME, tmp_path / "c", "--revision=v2", "--device=cpu")


def test_beside_an_onnx_file_the_revision_is_the_tokenizers():
    given = Loading(revision="v1", tokenizer=NAME).served("model.onnx", Settings())
    assert (given.model, given.tokenizer) == ("model.onnx", f"{NAME}@v1")


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        (".", "v1", "is on this machine"),
        ("model.onnx", "v1", "is on this machine"),
        (f"{NAME}@v1", "v2", "names a revision already"),
        (NAME, "../x", "takes a branch, a tag or a commit"),
        (NAME, "", "takes a branch, a tag or a commit"),
    ],
)
def test_a_revision_that_cannot_apply_is_refused(model, revision, message):
    with pytest.raises(SetupError, match=message):
        Loading(revision=revision).served(model, Settings())


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "llama3-tied-sharded", "awq", "fp8-block", "ct-w8a16-asymmetric"]
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_estimated_size_is_close_to_the_exports(tiny, tmp_path, name, device):
    is_stored = name in RECIPES
    checkpoint = save_quantized(tiny(), RECIPES[name], tmp_path)[0] if is_stored else tiny(name)
    headers, decoder = read_headers(checkpoint, None), read_decoder(checkpoint)
    for kind in [None] if is_stored else [None, "int4", "int8"]:
        target = Target(device, quantization=kind)
        graph = cache.cached_export(str(checkpoint), target) / "genloop_step/1" / GRAPH_FILE
        weights = onnx.load(graph, load_external_data=False).graph.initializer
        kept = [each for each in weights if not each.name.endswith(("cos", "sin"))]
        size = sum(len(read_bytes(each, graph.parent)) for each in kept)
        estimate = exported_size(headers, decoder, Weights(checkpoint).format, target)
        assert 0.95 * size < estimate < 1.01 * size


def test_a_model_too_large_for_memory_is_refused_before_the_download(tiny, hub):
    hub.commits = {MAIN: tiny()}
    size = sum(it.size for it in load_file(tiny() / "model.safetensors").values()) * 2
    with pytest.raises(SetupError) as refusal:
        cache.cached_export(NAME, Target("cuda"), memory=120_000)
    assert re.fullmatch(
        rf"The model's weights take about {size / 1000:.1f} kB on cuda, before any cache, and a "
        r"replica has 120.0 kB of GPU memory. --quantize int4 makes them \d+.\d kB. Or choose a "
        r"smaller model or a larger GPU: genloop does not split a model across GPUs.",
        str(refusal.value),
    )
    assert not has_weights(hub)
    cache.cached_export(NAME, Target("cuda", quantization="int4"), memory=120_000)


def test_serve_refuses_a_folder_that_is_larger_than_the_machine(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000))
    model = served.Served(str(altered(tiny(), tmp_path / "checkpoint")))
    with pytest.raises(SetupError, match=r"machine has 1.0 kB of memory. Choose a smaller model\."):
        served.make_repository(tmp_path / "models", model, "cpu", print)


def test_a_model_too_large_for_the_disk_is_refused_first(tiny, hub, tmp_path, monkeypatch):
    hub.commits = {MAIN: tiny()}
    room = SimpleNamespace(total=10**9, free=600_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    with pytest.raises(SetupError, match=r"download \(47.* export need about 9.* 600.0 kB free"):
        run("export", NAME, tmp_path / "models", "--device=cpu")
    assert not has_weights(hub)
    room.free = 400_000
    with pytest.raises(SetupError, match=r"The export needs about 47.* write to another disk"):
        run("export", tiny(), tmp_path / "models", "--device=cpu")
    assert not (tmp_path / "models").exists()


def test_quantizing_again_is_refused_before_the_download(tiny, hub, tmp_path):
    hub.commits = {MAIN: save_quantized(tiny(), RECIPES["gptq"], tmp_path)[0]}
    destination = Destination(Target("cpu", quantization="int4"), tmp_path)
    with pytest.raises(SetupError, match="already quantized, with gptq"):
        source.fetch(NAME, destination=destination)
    assert not has_weights(hub)


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model-Q4_K_M.gguf", "GGUF is llama.cpp's format.* --quantize int4"),
        ("pytorch_model-00001-of-00002.bin", "Pickled .* save_pretrained"),
        ("weights.npz", "saved by MLX"),
        ("consolidated.safetensors", "Mistral's own layout"),
        ("model.onnx", "Give that file's path"),
        ("decoder_model_merged.onnx", "Give the path of decoder_model_merged.onnx"),
        ("README.md", "in transformers' layout"),
    ],
)
def test_other_kinds_of_weights_are_named(tiny, hub, tmp_path, on_hub, has_config, file, message):
    folder = hub.commits[MAIN] = tmp_path / "checkpoint"
    folder.mkdir()
    (folder / file).write_bytes(np.zeros(8).tobytes())
    if has_config:
        shutil.copy(tiny() / "config.json", folder)
    with pytest.raises(SetupError, match=message):
        run("export", NAME if on_hub else folder, tmp_path / "models", "--device=cpu")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.GGUF", "GGUF is llama.cpp's"),
        ("model.pth", "Pickled"),
        ("model.safetensors", "a folder with config.json"),
    ],
)
def test_a_file_of_weights_is_not_taken_for_onnx(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"weights")
    with pytest.raises(SetupError, match=message):
        served.make_repository(tmp_path, served.Served(str(tmp_path / name)), "cpu", print)


def test_a_name_with_a_gguf_type_is_explained():
    with pytest.raises(SetupError, match="GGUF is llama"):
        source.fetch("someone/model:Q4_K_M")


def quantized(method, **fields):
    return {"quantization_config": {"quant_method": method, **fields}}


def compressed(layout, **weights):
    groups = {"group_0": {"weights": weights}}
    return quantized("compressed-tensors", format=layout, config_groups=groups)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (quantized("bitsandbytes"), "by bitsandbytes.* or its original with --quantize"),
        ({"quantization_config": {"load_in_8bit": True}}, "by bitsandbytes"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "by MLX"),
        (quantized("exl2"), "quant_method is 'exl2'.* AWQ, GPTQ, FP8"),
        (quantized("mxfp4"), "quant_method is 'mxfp4'"),
        ({"text_config": quantized("hqq")}, "quant_method is 'hqq'"),
        ({"quantization_config": "awq"}, "must be a JSON object"),
        (quantized("awq", version="GEMV"), "AWQ's 'gemv' kernel"),
        (quantized("awq", bits="four"), r"not valid: .*\$.bits"),
        (quantized("gptq", bits=3), "GPTQ weights of 3 bits"),
        (quantized("gptq", checkpoint_format="marlin"), "'marlin' format"),
        (compressed("nvfp4-pack-quantized"), "'nvfp4-pack-quantized' format"),
        (compressed("pack-quantized", num_bits=3), "3-bit int weights"),
        (quantized("compressed-tensors", sparsity_config={"format": "sparse-24"}), "sparse"),
        (quantized("compressed-tensors", transform_config={"R1": {}}), "rotations"),
        ({"model_type": "marian", "architectures": None}, "exports bart, t5 and whisper"),
        ({"model_type": "bart", "architectures": ["BartForSequenceClassification"]}, "a BartFor"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "onnxruntime backend"),
        ({"architectures": ["LlamaForSequenceClassification"], "model_type": "x"}, "classifies"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, "remote code.*optimum-cli"),
        ({"model_type": "falcon"}, "genloop exports .*llama.*optimum-cli"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_with_its_cause(tiny, tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        read_decoder(altered(tiny(), tmp_path / "checkpoint", **config))
