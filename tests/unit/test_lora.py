"""LoRA adapters in the exported graph, against transformers with the merged weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from genloop import InvalidRequestError, SetupError
from genloop.device.arrays import to_host
from genloop.device.choice import open_device
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import GRAPH_FILE, WEIGHTS_FILE, StepManifest, Target, read_manifest
from genloop.protocol.settings import Settings
from genloop.repository.adapter_cache import with_adapters
from genloop.repository.cache import cached_export
from genloop.worker.kernels.decoder import NotCoveredError
from genloop.worker.kernels.matching import read_covered
from genloop.worker.runtime.host import ExportedModel
from tests.support.adapters import ALL_LINEAR, save_adapter
from tests.support.checkpoints import VOCABULARY, save_tiny
from tests.support.experts import save_with_experts
from tests.support.families import save_variant
from tests.support.oracle import Oracle
from tests.support.quantized import RECIPES, save_quantized
from tests.unit.test_kernel_matching import check_reference
from tests.unit.test_runtime import TOLERANCE, precision  # noqa: F401
from tests.unit.test_sources import MAIN, NAME, OLD, hub  # noqa: F401

CPU = Target("cpu")
ENDS = ("lm_head", "embed_tokens", "wte")
KINDS = {
    "all": {},
    "patterns": {
        "targets": ("q_proj", "v_proj", "down_proj", "c_attn"),
        "r": 3,
        "use_rslora": True,
        "rank_pattern": {"1.self_attn.v_proj": 9, "0.attn.c_attn": 9},
        "alpha_pattern": {"down_proj": 2, "1.attn.c_attn": 2},
    },
    "ends": {"targets": (*ENDS, "0.mlp.up_proj"), "r": 17, "lora_alpha": 20},
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """One adapter of each kind for the tiny checkpoint of that name."""
    made = {}

    def of(name="llama"):
        if name not in made:
            folder = tmp_path_factory.mktemp("adapters")
            made[name] = {
                kind: save_adapter(tiny(name), folder / kind, seed=seed, **fields)
                for seed, (kind, fields) in enumerate(KINDS.items())
            }
        return made[name]

    return of


def target_for(precision, quantization=None):  # noqa: F811
    return Target("cpu" if precision == "fp32" else "cuda", precision, quantization=quantization)


def step_folder(checkpoint, target=CPU, **folders):
    settings = Settings(lora=tuple(f"{name}={folder}" for name, folder in folders.items()))
    export = with_adapters(
        cached_export(str(checkpoint), target), settings, target, Path(checkpoint)
    )
    return export / "genloop_step" / "1"


def load(folder):
    manifest = read_manifest(folder, StepManifest)
    device = open_device(0 if manifest.device == "cuda" else None)
    return ExportedModel(folder, manifest, Limits(max_context=256, max_streams=8), device)


def check_mixed_batch(folder, checkpoints, tolerance):
    """A text for each adapter number, whose oracle is that entry of `checkpoints`."""
    model, random = load(folder), np.random.default_rng(0)
    texts = random.integers(VOCABULARY, size=(len(checkpoints), 90)).tolist()
    expected = [Oracle(each).logits(text) for each, text in zip(checkpoints, texts, strict=True)]
    done = [0] * len(texts)
    # Ragged prompts, too many tokens for a CUDA graph, and then decoding and drafts.
    for lengths in ([5, 2, 9, 1], [40, 70, 3, 30], [1, 1, 1, 1], [1, 3, 0, 2]):
        order = [int(number) for number in random.permutation(len(texts)) if lengths[number]]
        ids, spans, wanted = [], [], []
        for number in order:
            start, count = done[number], lengths[number]
            end = done[number] = start + count
            ids += texts[number][start:end]
            spans.append([start, count, min(count, 2), number])
            wanted += list(expected[number][end - min(count, 2) : end])
        inputs = {"input_ids": ids, "spans": spans, "adapters": order, "slots": order}
        logits = model({name: np.array(each, np.int32) for name, each in inputs.items()})["logits"]
        for row, expected_row in zip(to_host(logits), wanted, strict=True):
            assert np.abs(row - expected_row).mean() < tolerance * expected_row.std()


def check_adapters(checkpoint, saved, precision, quantization=None):  # noqa: F811
    target = target_for(precision, quantization)
    folder = step_folder(checkpoint, target, **{name: each.adapter for name, each in saved.items()})
    tolerance = TOLERANCE[precision] + TOLERANCE.get(quantization, 0)
    check_mixed_batch(folder, [checkpoint, *(each.merged for each in saved.values())], tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("half", ["fp16", "bf16"])
def test_adapters_share_a_batch_in_the_fused_kernels(tiny, tmp_path, caplog, half):
    caplog.set_level("INFO", "genloop")
    saved = {f"a{n}": save_adapter(tiny(), tmp_path / str(n), seed=n, r=4 + n) for n in range(3)}
    check_adapters(tiny(), saved, half)
    assert "The fused kernels run steps" in caplog.text


@pytest.mark.parametrize("name", ["llama", "llama3-tied-sharded", "qwen2", "gpt2"])
def test_adapters_and_the_base_share_a_ragged_batch(tiny, adapters, name, precision):  # noqa: F811
    check_adapters(tiny(name), adapters(name), precision)


def test_the_base_may_have_linear_attention(hybrid, tmp_path, precision):  # noqa: F811
    checkpoint = hybrid("qwen3_5-vision")
    saved = {name: save_adapter(checkpoint, tmp_path / name, seed=ord(name)) for name in "abc"}
    check_adapters(checkpoint, saved, precision)


def test_the_base_may_be_quantized(tiny, adapters, precision):  # noqa: F811
    check_adapters(tiny(), adapters(), precision, "int8")


def test_the_comparison_notices_a_missing_adapter(tiny, adapters):
    for saved in adapters().values():
        with pytest.raises(AssertionError):
            check_mixed_batch(step_folder(tiny()), [saved.merged], 0.2)


def test_other_adapters_reuse_the_base_models_weights(tiny, adapters, tmp_path):
    copy = shutil.copytree(adapters()["all"].adapter, tmp_path / "copy")
    first = step_folder(tiny(), a=copy)
    assert step_folder(tiny(), a=copy) == first
    shutil.copytree(adapters()["ends"].adapter, copy, dirs_exist_ok=True)  # It was trained again.
    second = step_folder(tiny(), a=copy)
    check_mixed_batch(second, [tiny(), adapters()["ends"].merged], TOLERANCE["fp32"])
    assert (second / WEIGHTS_FILE).samefile(step_folder(tiny()) / WEIGHTS_FILE)
    check_mixed_batch(step_folder(tiny()), [tiny()], TOLERANCE["fp32"])


@pytest.mark.parametrize("numbers", [[2], [-1], [0, 0], []])
def test_a_step_with_an_adapter_that_is_not_there_is_refused(tiny, adapters, numbers):
    model = load(step_folder(tiny(), a=adapters()["all"].adapter))
    inputs = {"input_ids": [1], "spans": [[0, 1, 1, 0]], "adapters": numbers}
    with pytest.raises(InvalidRequestError, match="a number from 0 to 1 for each span"):
        model({name: np.array(each, np.int32) for name, each in inputs.items()})


def edited(adapter, folder, tensors=lambda saved: saved, **fields):
    shutil.copytree(adapter, folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    save_file(tensors(load_file(weights)), weights)
    return folder


def renamed(old, new):
    return lambda saved: {name.replace(old, new): each for name, each in saved.items()}


VISION = "base_model.model.model.vision_tower.layers.0.q_proj.lora_A.weight"


@pytest.mark.parametrize(
    "tensors",
    [
        renamed(".weight", ".default.weight"),
        renamed("model.model.", "model.model.language_model."),
        renamed("base_model.model.", ""),
        lambda saved: saved | {VISION: np.ones((4, 8), np.float32)},
    ],
)
def test_a_folder_as_other_tools_save_it_gives_the_same_logits(tiny, adapters, tmp_path, tensors):
    saved = adapters()["all"]
    fields = {"rank_pattern": None, "target_modules": ".*_proj", "lora_alpha": "8", "new_field": 1}
    folder = edited(saved.adapter, tmp_path / "é a", tensors, **fields)
    config = folder / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig")
    check_mixed_batch(step_folder(tiny(), a=folder), [tiny(), saved.merged], TOLERANCE["fp32"])


def with_nan(saved):
    return {name: np.full_like(each, np.nan) for name, each in saved.items()}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "is 'IA3', and genloop applies only LORA"),
        ({"task_type": "SEQ_CLS"}, "not CAUSAL_LM"),
        ({"init_lora_weights": "pissa_niter_4"}, "needs changed base weights"),
        ({"alora_invocation_tokens": [1]}, "only after certain tokens"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "those of experts"),
        ({"r": 5}, "its config gives them the rank 5"),
        ({"r": 0}, "is not valid"),
        ({"lora_alpha": float("inf")}, "is not valid"),
        ({"alpha_pattern": {"(": 1}}, "is not valid"),
        ({"use_dora": True}, "implies lora_A, lora_B, lora_magnitude_vector"),
        ({"tensors": renamed("lora_B", "lora_E")}, "is not plain LoRA"),
        ({"tensors": lambda saved: {}}, "has no LoRA matrices"),
        ({"tensors": renamed("layers.1.", "layers.2.")}, "layers.2.* is no linear layer"),
        ({"tensors": with_nan}, "NaN or infinite"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tiny, adapters, tmp_path, changes, cause):
    folder = edited(adapters()["all"].adapter, tmp_path / "adapter", **changes)
    with pytest.raises(SetupError, match=cause):
        step_folder(tiny(), a=folder)


def test_a_wrong_folder_is_refused(tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters()["all"].adapter, tmp_path / "checkpoint-500")
    with pytest.raises(SetupError, match=r"no adapter_config.json. Its folders checkpoint-500"):
        step_folder(tiny(), a=tmp_path)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(SetupError, match="Pickled weights are never loaded"):
        step_folder(tiny(), a=folder)


def test_a_wrong_base_model_is_named(tiny, adapters, tmp_path, caplog):
    adapter = adapters()["all"].adapter
    save_tiny("llama", tmp_path / "wider", intermediate_size=128)
    with pytest.raises(SetupError, match=rf"does not fit .*\(64, 96\).* trained on '{tiny()}'"):
        step_folder(tmp_path / "wider", a=adapter)
    caplog.clear()
    step_folder(tiny(), a=adapter)
    step_folder(adapters()["patterns"].adapter, a=adapter)
    assert "was trained on" not in caplog.text
    step_folder(tiny("mistral"), a=adapter)
    assert "The adapter a was trained on" in caplog.text


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("llama", {"use_dora": True, "targets": (*ALL_LINEAR, *ENDS)}, "DoRA"),
        ("gpt2", {"use_dora": True, "targets": (*ALL_LINEAR, "lm_head")}, "DoRA"),
        ("llama3-tied-sharded", {"replaces": ("embed_tokens", "norm")}, "modules_to_save"),
    ],
)
def test_what_cannot_share_a_batch_can_be_merged(tiny, tmp_path, name, fields, cause):
    saved = save_adapter(tiny(name), tmp_path, **fields)
    with pytest.raises(SetupError, match=f"{cause}.* Give its folder as the model"):
        step_folder(tiny(name), a=saved.adapter)
    check_mixed_batch(step_folder(saved.adapter), [saved.merged], TOLERANCE["fp32"])


def test_a_merged_adapter_brings_its_template_and_follows_its_base(tiny, adapters, tmp_path):
    saved, base = adapters()["patterns"], shutil.copytree(tiny("mistral"), tmp_path / "base")
    folder = edited(saved.adapter, tmp_path / "adapter", base_model_name_or_path=str(base))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    export = cached_export(str(folder), CPU)
    assert (export / "genloop/1/tokenizer/chat_template.jinja").read_text() == "{{ messages }}"
    assert sorted(path.name for path in export.iterdir() if path.is_dir()) == [
        "genloop",
        "genloop_step",
    ]
    shutil.copytree(tiny(), base, dirs_exist_ok=True)
    check_mixed_batch(step_folder(folder), [saved.merged], TOLERANCE["fp32"])
    shutil.rmtree(base)
    with pytest.raises(SetupError, match="Correct base_model_name_or_path"):
        cached_export(str(folder), CPU)


@pytest.mark.parametrize(
    ("references", "cause"), [(("a=x", "a=y"), "name a twice"), (("genloop=x",), "model is named")]
)
def test_each_adapter_needs_its_own_name(references, cause):
    with pytest.raises(SetupError, match=cause):
        Settings(lora=references)


@pytest.mark.parametrize("targets", [ALL_LINEAR, ("q_proj", "down_proj")])
def test_the_fused_kernels_read_the_adapters(tiny, tmp_path, targets):
    first, second = (save_adapter(tiny(), tmp_path / str(n), targets, seed=n) for n in (1, 2))
    folder = step_folder(tiny(), Target("cuda", "fp16"), a=first.adapter, b=second.adapter)
    check_reference(folder / GRAPH_FILE, second.merged, 0.01, adapter=2)


@pytest.mark.parametrize("targets", [("lm_head",), ("embed_tokens",)])
def test_the_fused_kernels_never_run_a_graph_without_its_adapters(tiny, tmp_path, targets):
    target, adapter = Target("cuda", "fp16"), save_adapter(tiny(), tmp_path, targets).adapter
    read_covered(step_folder(tiny(), target) / GRAPH_FILE)
    with pytest.raises(NotCoveredError):
        read_covered(step_folder(tiny(), target, a=adapter) / GRAPH_FILE)


def test_an_adapter_on_the_hub_is_fetched(tiny, adapters, hub, tmp_path):  # noqa: F811
    saved = adapters()["all"]
    folder = shutil.copytree(saved.adapter, tmp_path / "with-config")
    shutil.copy(tiny() / "config.json", folder)  # Some trainers save it too.
    hub.commits = {MAIN: folder, OLD: saved.adapter}
    for name in (NAME, f"{NAME}@v1"):
        check_mixed_batch(step_folder(name), [saved.merged], TOLERANCE["fp32"])
        check_mixed_batch(step_folder(tiny(), a=name), [tiny(), saved.merged], TOLERANCE["fp32"])


def test_a_checkpoint_that_is_stored_quantized_takes_adapters(tiny, tmp_path, precision):  # noqa: F811
    quantized, floats = save_quantized(tiny(), RECIPES["awq"], tmp_path)
    saved = save_adapter(floats, tmp_path, base_model_name_or_path=str(quantized))
    folder = step_folder(quantized, target_for(precision), a=saved.adapter)
    check_mixed_batch(folder, [floats, saved.merged], TOLERANCE[precision] + TOLERANCE["int8"])
    with pytest.raises(SetupError, match="cannot be merged into quantized weights"):
        step_folder(saved.adapter)


def test_the_update_of_a_scaled_embedding_is_scaled_too(tmp_path):
    save_variant("gemma3", tmp_path / "base")
    saved = save_adapter(tmp_path / "base", tmp_path, (*ALL_LINEAR, *ENDS))
    check_adapters(tmp_path / "base", {"a": saved}, "fp32")


def test_attention_and_routers_take_adapters_beside_experts(tmp_path):
    base = save_with_experts("qwen3_moe", tmp_path / "base")
    saved = save_adapter(base, tmp_path, ("q_proj", "o_proj", "mlp.gate"))
    check_adapters(base, {"a": saved}, "fp32")
    for_experts = edited(saved.adapter, tmp_path / "b", renamed("gate", "experts.0.up_proj"))
    with pytest.raises(SetupError, match="because it adapts experts"):
        step_folder(base, a=for_experts)
