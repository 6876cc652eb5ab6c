"""Checkpoints that are stored quantized, against transformers on their dequantized weights."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from genloop import SetupError
from genloop.export import rows
from genloop.export.checkpoint import read_decoder
from genloop.export.graph import StepGraph
from genloop.export.layers import linear
from genloop.export.weights import Weights
from genloop.protocol.manifest import GRAPH_FILE, WEIGHTS_FILE, Target
from genloop.worker.kernels.decoder import NotCoveredError
from genloop.worker.kernels.matching import read_covered
from tests.support.checkpoints import altered
from tests.support.families import save_variant
from tests.support.quantized import CT, LINEAR, RECIPES, Recipe, save_quantized
from tests.unit.test_runtime import TOLERANCE, Stepper, precision  # noqa: F401  (a fixture)

NOT_FUSED = {
    "gptq-8-asymmetric",
    "gptq-act-order",
    "gptq-8-own-orders",
    "ct-w4a16-act-order",
    "ct-w8a16-asymmetric",
    "ct-w8a8-asymmetric",
    "ct-ignoring-keys",
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Tiny matrices are then read in several pieces, which start inside blocks and words."""
    monkeypatch.setattr(rows, "_WEIGHTS_AT_ONCE", 64 * 27)


@pytest.fixture
def check_logits(monkeypatch, precision):  # noqa: F811
    if precision != "fp32":
        # With these uneven scales, a prompt's rounding errors reach 1.4 times the usual limit.
        monkeypatch.setitem(TOLERANCE, precision, 2 * TOLERANCE[precision])

    def check(stored, floats):
        stepper = Stepper(stored, precision, lengths=[8, 110], original=floats)
        stepper.check((0, 0, 2, 1), (1, 0, 100, 4))
        stepper.check((0, 2, 1, 1), (1, 100, 1, 1))
        stepper.check((1, 101, 1, 1))

    return check


def export(checkpoint, folder, target):
    folder.mkdir(exist_ok=True)
    graph = StepGraph(read_decoder(checkpoint), Weights(checkpoint), target)
    graph.save(folder)
    return graph.manifest


@pytest.mark.parametrize("name", RECIPES)
def test_each_format_gives_the_logits_of_its_dequantized_weights(
    tiny,
    tmp_path,
    caplog,
    check_logits,
    precision,  # noqa: F811
    name,
):
    caplog.set_level("INFO", "genloop")
    check_logits(*save_quantized(tiny("qwen2"), RECIPES[name], tmp_path))
    is_fused = precision != "fp32" and name not in NOT_FUSED
    assert ("The fused kernels run steps" in caplog.text) == is_fused
    assert "does not use" not in caplog.text
    assert ("scales for activations" in caplog.text) == RECIPES[name].static_activations


def test_gpt2_is_stored_quantized_like_any_other_model(tiny, tmp_path, check_logits):
    check_logits(*save_quantized(tiny("gpt2"), RECIPES["gptq-asymmetric"], tmp_path))


@pytest.mark.parametrize("name", ["phi3", "gemma3-vision"])
def test_joined_matrices_and_a_text_model_beside_a_tower_are_found(tmp_path, check_logits, name):
    save_variant(name, tmp_path / name)
    recipe = Recipe("awq", symmetric=False, modules=r"(?!.*vision).*_proj")
    check_logits(*save_quantized(tmp_path / name, recipe, tmp_path))


@pytest.mark.parametrize("name", ["gptq-8", "gptq-8-asymmetric", "ct-w8a8-asymmetric"])
def test_the_8_bit_operator_of_gpus_is_given_the_right_layout(tiny, tmp_path, monkeypatch, name):
    """The CPU has that operator too, and leaves it unused only because it is slow."""
    monkeypatch.setattr(linear, "is_expanded", lambda *_: False)
    stored, floats = save_quantized(tiny(), RECIPES[name], tmp_path)
    Stepper(stored, "fp32", lengths=[20], original=floats).check((0, 0, 20, 4))


def test_a_quantized_embedding_is_expanded(tiny, tmp_path, check_logits):
    recipe = Recipe(CT, bits=8, modules=LINEAR + "|.*embed_tokens")
    check_logits(*save_quantized(tiny(), recipe, tmp_path))


@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_export_keeps_the_size_and_is_fused_where_the_kernels_apply(tiny, tmp_path, name):
    stored, floats = save_quantized(tiny("qwen2"), RECIPES[name], tmp_path)
    manifest = export(stored, tmp_path / "a", Target("cuda"))
    assert manifest.parameters == export(floats, tmp_path / "b", Target("cuda")).parameters
    weights = onnx.load(tmp_path / "a" / GRAPH_FILE, load_external_data=False).graph.initializer
    kept = sum(np.prod(it.dims) for it in weights if it.name.endswith((".levels", ".values")))
    tensors = Weights(stored)
    names = [
        name
        for module in load_file(floats / "model.safetensors")
        for name in (module, module + "_packed", module.replace(".weight", ".qweight"))
        if name in tensors and tensors.dtype(name) != "F32"
    ]
    assert kept == sum(tensors.read(name).nbytes for name in set(names)) > 0
    if name in NOT_FUSED:
        with pytest.raises(NotCoveredError):
            read_covered(tmp_path / "a" / GRAPH_FILE)
    else:
        assert read_covered(tmp_path / "a" / GRAPH_FILE)[1].layers[0].qkv.format != "half"


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "ct-w8a8"])
def test_the_standard_graph_gets_the_dequantized_weights(tiny, tmp_path, caplog, name):
    files = []
    for checkpoint in save_quantized(tiny(), RECIPES[name], tmp_path):
        export(checkpoint, checkpoint / "graph", Target("cpu", backend="onnxruntime"))
        files.append((checkpoint / "graph" / WEIGHTS_FILE).read_bytes())
    assert np.array_equal(*(np.frombuffer(file, np.float32) for file in files))
    assert caplog.text.count("are expanded to floats") == 1


def test_gptqs_rules_for_single_layers_are_read_from_the_tensors(tiny, tmp_path, check_logits):
    stored, floats = save_quantized(tiny(), Recipe("gptq", bits=8, group=None), tmp_path)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    check_logits(altered(stored, tmp_path / "dynamic", quantization_config=config), floats)


def test_quantizing_again_is_refused(tiny, tmp_path):
    stored, _ = save_quantized(tiny(), RECIPES["awq"], tmp_path)
    with pytest.raises(SetupError, match=r"already quantized, with awq.* Leave the flag out"):
        export(stored, tmp_path / "out", Target("cpu", quantization="int8"))


def test_float_weights_beside_a_quantized_cache_may_be_quantized(tiny, tmp_path):
    config = {"quant_method": CT, "format": "dense", "kv_cache_scheme": {"num_bits": 8}}
    checkpoint = altered(tiny(), tmp_path / "checkpoint", quantization_config=config)
    assert export(checkpoint, tmp_path / "out", Target("cpu", quantization="int8")).quantization


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq", "g_idx", np.zeros_like, "g_idx does not put 32 columns in each group"),
        ("gptq", "qweight", lambda it: it[:6], "not 4 or 8 bits for each weight"),
        ("gptq", "qzeros", lambda it: it.astype(np.int8), "qzeros is I8, and not I32"),
        ("awq", "qweight", lambda it: it.T.copy(), r"qweight has shape \(16, 64\)"),
        ("awq", "scales", None, r"lacks the tensor .*q_proj\.scales"),
        ("ct-w4a16", "weight_scale", lambda it: it[:5], "does not fit a matrix"),
        ("ct-w8a8", "weight", lambda it: it.view(np.uint8), "its weights are U8"),
        ("ct-w4a16-asymmetric", "weight_zero_point", lambda it: it[:1], "zero_point has shape"),
    ],
)
def test_a_damaged_layer_is_named(tiny, tmp_path, name, part, change, message):
    stored, _ = save_quantized(tiny(), RECIPES[name], tmp_path)
    tensors = load_file(stored / "model.safetensors")
    tensor = f"model.layers.1.self_attn.q_proj.{part}"
    original = tensors.pop(tensor)
    if change:
        tensors[tensor] = change(original)
    save_file(tensors, stored / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        export(stored, tmp_path / "out", Target("cpu"))


def test_groups_that_no_kernel_takes_are_refused(tiny, tmp_path):
    stored, _ = save_quantized(tiny(), replace(RECIPES["awq"], group=8), tmp_path)
    with pytest.raises(SetupError, match="in groups of 8 are not multiples of 16"):
        export(stored, tmp_path / "out", Target("cpu"))


@pytest.mark.parametrize("name", ["gptq", "fp8-block"])
def test_quantized_weights_without_their_config_are_explained(tiny, tmp_path, name):
    stored, _ = save_quantized(tiny(), RECIPES[name], tmp_path)
    config = json.loads((stored / "config.json").read_text())
    del config["quantization_config"]
    (stored / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"is quantized, and config\.json does not say how"):
        export(stored, tmp_path / "out", Target("cpu"))
