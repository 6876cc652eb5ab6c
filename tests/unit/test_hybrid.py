"""What a recurrent state means for the export, the memory and the engine."""

import pytest
from typer.testing import CliRunner

from genloop import SetupError
from genloop.cli import app
from genloop.launcher.served import Served, make_repository
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import CacheTensor, StateTensor, StepManifest, Target
from genloop.protocol.settings import Settings
from genloop.repository.exports import export_repository
from genloop.worker.runtime.sizing import CPU, CUDA, size_cache
from genloop.worker.runtime.state import pool_rows
from tests.support.adapters import save_adapter
from tests.support.checkpoints import altered

MIB = 2**20
# 1 KiB of cache a token, and 1 MiB of state a stream.
MODEL = StepManifest(
    device="cuda",
    precision="fp16",
    parameters=10**9,
    layers=2,
    cache_tensors=(CacheTensor("key", 2, 128), CacheTensor("value", 2, 128)),
    state_tensors=(StateTensor("a", (128, 1024), "fp32"), StateTensor("b", (256, 1024), "fp16")),
    vocabulary=9,
    context=8192,
)


@pytest.mark.parametrize(
    ("profile", "limits", "context", "streams"),
    [
        (CUDA, Limits(), 8192, 256),
        (CUDA, Limits(cache_memory=100 * MIB), 8192, 43),
        (CUDA, Limits(cache_memory=100 * MIB, max_streams=60), 8192, 60),
        (CUDA, Limits(cache_memory=100 * MIB, max_streams=200), 8192, 74),
        (CUDA, Limits(cache_memory=12 * MIB, max_context=8192), 8192, 3),
        (CUDA, Limits(cache_memory=3 * MIB), 1024, 1),
        (CPU, Limits(), 4096, 16),
        (CPU, Limits(cache_memory=20 * MIB), 4096, 3),
    ],
)
def test_the_states_share_the_caches_memory_and_bound_the_streams(
    profile, limits, context, streams
):
    got = size_cache(MODEL, limits, profile, free_memory=1000 * MIB)
    assert (got.max_context, got.max_streams, got.is_recurrent) == (context, streams, True)
    used = pool_rows(streams, profile is CUDA) * MIB + got.blocks * got.block_size * 1024
    assert used <= (limits.cache_memory or 1000 * MIB * profile.memory_share)


def test_memory_that_cannot_hold_one_state_is_refused():
    with pytest.raises(SetupError, match=r"needs 2\.25 MiB.* Raise cache_memory"):
        size_cache(MODEL, Limits(cache_memory=MIB), CUDA, free_memory=1000 * MIB)


def test_the_engine_never_shares_or_rolls_back_a_state(rig):
    """The pretend network refuses a span that does not continue its slot, as the real one does."""
    plain, cramped = rig(), rig(is_recurrent=True, prefix_cache=None, blocks=20)
    prompts = ["a shared start of some length" + "!" * count for count in range(7)]
    options = {"temperature": 0, "max_tokens": 25, "ignore_eos": True}
    sinks = [cramped.submit(prompt, **options) for prompt in prompts]
    for prompt, sink in zip(prompts, sinks, strict=True):
        assert sink.result() == plain.submit(prompt, **options).result()
    assert cramped.stats.preemptions
    assert not cramped.stats.reused_tokens


def test_the_export_says_what_it_leaves_out(hybrid, tmp_path, caplog):
    export_repository(hybrid("qwen3_5-vision"), tmp_path, Settings(), Target("cpu"))
    assert "Only the checkpoint's text model is served" in caplog.text
    assert "(MTP) head is not used" in caplog.text
    assert "does not use" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "target", "cause"),
    [
        (Settings(speculate="ngram"), Target("cpu"), "--speculate cannot be used.* recurrent"),
        (Settings(prefix_cache=True), Target("cpu"), "--prefix-cache cannot be used.* recurrent"),
        (Settings(), Target("cpu", backend="onnxruntime"), "linear attention.* standard graph"),
    ],
)
def test_what_cannot_work_with_the_state_is_refused(hybrid, tmp_path, settings, target, cause):
    with pytest.raises(SetupError, match=cause):
        export_repository(hybrid(), tmp_path, settings, target)


@pytest.mark.parametrize("settings", [Settings(speculate="ngram"), Settings(prefix_cache=True)])
def test_serve_refuses_them_before_it_exports_any_weights(hybrid, tmp_path, monkeypatch, settings):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))
    with pytest.raises(SetupError, match=r"cannot be used.* recurrent"):
        make_repository(tmp_path / "models", Served(str(hybrid()), settings), "cpu", print)
    assert not list(tmp_path.rglob("*.onnx"))


@pytest.mark.parametrize("command", ["serve", "export", "deploy"])
def test_they_are_refused_before_an_adapter_is_merged(hybrid, tmp_path, monkeypatch, command):
    monkeypatch.setattr("genloop.export.lora.merge.write_merged", None)
    adapter, out = str(save_adapter(hybrid(), tmp_path).adapter), str(tmp_path / "out")
    more = {
        "serve": ["--grpc-port=0", "--http-port=0", "--metrics-port=0"],
        "export": [out],
        "deploy": [out, "--image=a"],
    }
    arguments = [command, adapter, *more[command], "--device=cpu", "--speculate=ngram"]
    with pytest.raises(SetupError, match=r"cannot be used.* recurrent"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_recurrent_model_cannot_draft(hybrid, tiny, tmp_path):
    with pytest.raises(SetupError, match=r"cannot draft.* recurrent"):
        export_repository(tiny(), tmp_path, Settings(speculate=str(hybrid())), Target("cpu"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"linear_num_value_heads": 3}, "linear_num_value_heads is 3"),
        ({"linear_conv_kernel_dim": 3}, "conv1d.weight has shape"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(hybrid, tmp_path, fields, cause):
    checkpoint = altered(hybrid(), tmp_path / "checkpoint", **fields)
    with pytest.raises(SetupError, match=cause):
        export_repository(checkpoint, tmp_path / "models", Settings(), Target("cpu"))
