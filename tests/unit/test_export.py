import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers.processors import TemplateProcessing

from genloop import SetupError
from genloop.protocol.manifest import StepManifest, Target, read_manifest
from genloop.protocol.settings import Settings
from genloop.repository import cache, exports
from genloop.text.tokenizer import Tokenizer
from tests.support.checkpoints import START_ID, TINY, altered
from tests.support.oracle import Oracle
from tests.support.serving import export

ROOT = Path(__file__).parents[2]


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def with_tensors(checkpoint, folder, change, **config):
    path = altered(checkpoint, folder, **config) / "model.safetensors"
    tensors = load_file(path)
    save_file({k: v for k, v in (tensors | change(tensors)).items() if v is not None}, path)
    return folder


def test_the_checked_in_repository_is_the_default_export_without_weights(smollm2, tmp_path):
    exports.export_repository(smollm2, tmp_path, Settings(), Target("cpu"))

    def without_weights(folder):
        left_out = ("model.onnx", "/tokenizer/", "__pycache__")
        return {
            k: v
            for k, v in files(folder).items()
            if k.startswith("genloop") and not any(part in k for part in left_out)
        }

    assert without_weights(ROOT / "model_repository") == without_weights(tmp_path)
    texts = ["", "Hello  world\n", " 12345 🦩語", "<|im_start|>user\nHi<|im_end|>"]
    ours, theirs = Tokenizer.load(tmp_path / "genloop/1"), Oracle(smollm2).tokenizer
    assert [ours.encode(text) for text in texts] == [theirs.encode(text) for text in texts]


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("llama", {"model_type": "gemma"}, "model_type is 'gemma'; genloop exports .*llama"),
        ("llama", {"model_type": None}, "model_type is None"),
        ("llama", {"auto_map": {"AutoConfig": "x.Y"}}, "remote code"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "rope_type is 'dynamic'",
        ),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"head_dim": 24}, "head size is 24"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"hidden_size": "wide"}, "config.json is not valid"),
        ("llama", {"intermediate_size": 97}, r"gate_proj.weight has shape \(96, 64\)"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ("llama", {"model_type": ["llama"]}, r"model_type is \['llama'\]"),
        ("llama", {"num_attention_heads": 0}, "config.json is not valid"),
        ("llama", {"per_layer_config": {"1": {"head_dim": 16}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "../model.safetensors"}, "not a file inside"),
        ("llama", {"transformers_weights": "adapter_model.bin"}, "not safetensors"),
        ("llama3-tied-sharded", {"tie_word_embeddings": False}, "set tie_word_embeddings to true"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "layer_types is"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
    ids=str,
)
def test_what_cannot_be_reproduced_is_refused_by_name(tiny, tmp_path, name, config, message):
    with pytest.raises(SetupError, match=message):
        export(altered(tiny(name), tmp_path / "checkpoint", **config), tmp_path / "models")
    assert list((tmp_path / "models").iterdir()) == []


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (np.ones(64, np.int8), "model.norm.weight is I8"),
        (np.full(64, 1e5, np.float32), "model.norm.weight overflows fp16"),
        (np.full(64, 1e5, ml_dtypes.bfloat16), "model.norm.weight overflows fp16"),
    ],
)
def test_a_tensor_that_cannot_be_converted_is_refused(tiny, tmp_path, tensor, message):
    checkpoint = with_tensors(tiny(), tmp_path / "bad", lambda _: {"model.norm.weight": tensor})
    with pytest.raises(SetupError, match=message):
        export(checkpoint, tmp_path / "models", "cuda")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda p: p.rename(p.with_name("pytorch_model.bin")), "Pickled"),
        ("model.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-9]), "cannot be read"),
        ("tokenizer.json", Path.unlink, "has no tokenizer"),
        ("tokenizer.json", lambda p: p.write_text("{}"), "tokenizer .* cannot be read"),
        ("tokenizer_config.json", lambda p: p.write_text("{,}"), "tokenizer_config.json cannot"),
        ("generation_config.json", lambda p: p.write_text('{"eos_token_id": "7"}'), "a token id"),
        ("config.json", Path.unlink, "config.json cannot be read"),
        ("config.json", lambda p: p.write_text("[]"), "must hold a JSON object"),
    ],
)
def test_a_damaged_checkpoint_is_explained(tiny, tmp_path, file, damage, message):
    checkpoint = altered(tiny(), tmp_path / "checkpoint")
    damage(checkpoint / file)
    with pytest.raises(SetupError, match=message):
        export(checkpoint, tmp_path / "models")


def test_a_missing_shard_is_named(tiny, tmp_path):
    checkpoint = altered(tiny("llama3-tied-sharded"), tmp_path / "checkpoint")
    (shard := next(checkpoint.glob("model-00002-*"))).unlink()
    with pytest.raises(SetupError, match=shard.name):
        export(checkpoint, tmp_path / "models")


def test_an_older_style_config_gives_the_same_export(tiny, tmp_path):
    name = "llama3-tied-sharded"
    rope = dict(TINY[name][1]["rope_parameters"])
    old = {"rope_parameters": None, "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    exports = [
        files(export(checkpoint, tmp_path / f"models{i}") / "genloop_step")
        for i, checkpoint in enumerate([tiny(name), altered(tiny(name), tmp_path / "old", **old)])
    ]
    assert exports[0] == exports[1]


@pytest.mark.parametrize("model", ["smollm2", "with a start token"])
def test_a_rendered_chat_template_gives_the_ids_of_transformers(tiny, smollm2, tmp_path, model):
    theirs = Oracle(smollm2 if model == "smollm2" else tiny()).tokenizer
    if model != "smollm2":
        theirs.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
        theirs.backend_tokenizer.post_processor = TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", START_ID)]
        )
    theirs.save_pretrained(tmp_path / "checkpoint")
    shutil.copy(tiny() / "model.safetensors", tmp_path / "checkpoint")
    shutil.copy(tiny() / "config.json", tmp_path / "checkpoint")
    folder = export(tmp_path / "checkpoint", tmp_path / "models") / "genloop/1"
    ours, messages = Tokenizer.load(folder), [{"role": "user", "content": "Hi 🦩"}]
    rendered = theirs.apply_chat_template(messages, tokenize=False)
    assert ours.encode(rendered) == theirs.apply_chat_template(messages)["input_ids"]
    assert ours.encode("Hi") == theirs.encode("Hi")
    assert (folder / "tokenizer/chat_template.jinja").read_text() == theirs.chat_template


@pytest.mark.parametrize(
    ("stored", "configured", "precision"),
    [
        ("bfloat16", None, "bf16"),
        ("bfloat16", "float32", "bf16"),
        ("bfloat16", "float16", "fp16"),
        ("float32", "float32", "fp16"),
        ("float32", "bfloat16", "bf16"),
    ],
)
def test_a_cuda_export_needs_no_gpu_and_keeps_bf16(tiny, tmp_path, stored, configured, precision):
    def cast(tensors):
        return {name: tensor.astype(stored) for name, tensor in tensors.items()}

    checkpoint = with_tensors(tiny(), tmp_path / "cast", cast, dtype=None, torch_dtype=configured)
    folder = cache.cached_export(str(checkpoint), Target("cuda"))
    assert read_manifest(folder / "genloop_step/1", StepManifest).precision == precision


def test_export_works_without_torch(tiny, tmp_path):
    program = (
        "import atexit, os, sys; from genloop.cli import main\n"
        "atexit.register(lambda: sys.modules['torch'] and os._exit(1)); main()"
    )
    command = [sys.executable, "-c", program, "export", tiny(), tmp_path / "a", "--device=cpu"]
    subprocess.run([*command, "--max-streams=16", "--max-context=1024"], check=True)
    assert files(tmp_path / "a") == files(export(tiny(), tmp_path / "b"))


def test_export_replaces_only_its_own_models_and_only_when_asked(tiny, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.pbtxt").write_text("mine")
    export(tiny(), tmp_path)
    (tmp_path / "genloop/notes.txt").write_text("mine too")
    before = files(tmp_path)
    with pytest.raises(SetupError, match="--overwrite"):
        exports.check_destination(tmp_path, ["genloop"], overwrite=False)
    with pytest.raises(SetupError, match="not a genloop export"):
        exports.check_destination(tmp_path, ["other"], overwrite=True)
    export(tiny("gpt2"), tmp_path)
    assert files(tmp_path) != before
    assert files(export(tiny(), tmp_path)) == before


def test_the_cache_is_reused_until_the_checkpoint_changes(tiny, tmp_path):
    checkpoint, said = altered(tiny(), tmp_path / "checkpoint"), []
    first = cache.cached_export(str(checkpoint), Target("cpu"))
    assert cache.cached_export(str(checkpoint), Target("cpu"), said.append) == first
    assert said == []
    shutil.copy(tiny("mistral") / "config.json", checkpoint)
    assert cache.cached_export(str(checkpoint), Target("cpu")) != first


def test_an_export_that_was_killed_is_never_taken_for_complete(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    program = (
        "import os, sys; sys.modules['torch'] = None\n"
        "from genloop.export import writer; from genloop.repository.cache import cached_export\n"
        "from genloop.protocol.manifest import Target\n"
        "writer.write_manifest = lambda *_: os.kill(os.getpid(), 9)\n"
        "cached_export(sys.argv[1], Target('cpu'))"
    )
    assert subprocess.run([sys.executable, "-c", program, tiny()]).returncode == -9
    folder = cache.cached_export(str(tiny()), Target("cpu"))
    assert read_manifest(folder / "genloop_step/1", StepManifest).layers == 2
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]


def test_what_is_left_out_is_warned_of(tiny, tmp_path, caplog):
    def copy_head(tensors):
        return {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}

    tied = with_tensors(tiny(), tmp_path / "tied", copy_head, tie_word_embeddings=True)
    export(tied, tmp_path / "models")
    assert caplog.text == ""
    shorter = altered(tiny(), tmp_path / "shorter", num_hidden_layers=1)
    (shorter / "adapter_config.json").write_text("{}")
    export(shorter, tmp_path / "models")
    assert "9 tensors that its config.json does not use, such as 'model.layers.1." in caplog.text
    assert "adapter, which is not applied" in caplog.text
