"""Mixtures of experts against transformers, in each layout and each weight format."""

import functools
import itertools

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from genloop.export.checkpoint import read_decoder
from genloop.export.graph import StepGraph
from genloop.export.weights import Weights
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import GRAPH_FILE, WEIGHTS_FILE, Target
from tests.support.checkpoints import altered
from tests.support.experts import CHOSEN, COUNT, WITH_EXPERTS, in_mxfp4, save_with_experts
from tests.support.quantized import CT, RECIPES, Recipe, save_quantized
from tests.unit.test_runtime import TOLERANCE, Stepper

gpu = pytest.mark.gpu
NARROW = [name for name in WITH_EXPERTS if "wide" not in name]


@pytest.fixture(params=["fp32", pytest.param("fp16", marks=gpu), pytest.param("bf16", marks=gpu)])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, **changes):
        return save_with_experts(name, tmp_path_factory.mktemp(name), **changes)

    return save


@pytest.fixture(scope="module")
def mxfp4(saved, tmp_path_factory):
    return functools.cache(lambda name: in_mxfp4(saved(name), tmp_path_factory.mktemp(name)))


def check_ragged_steps(checkpoint, precision, **options):
    stepper = Stepper(checkpoint, precision, [8, 24, 200], **options)
    stepper.check((0, 0, 2, 1), (1, 0, 11, 1))
    stepper.check((2, 0, 128, 8))
    stepper.check((0, 2, 1, 1), (2, 128, 60, 1), (1, 11, 1, 1))
    for i in range(2):  # Three rows in a graph for four, and past the window.
        stepper.check((0, 3 + i, 1, 1), (1, 12 + i, 1, 1), (2, 188 + i, 1, 1))
    stepper.check((1, 14, 9, 9))
    stepper.check((2, 190, 1, 1))


def graph_of(checkpoint, target):
    return StepGraph(read_decoder(checkpoint), Weights(checkpoint), target)


@pytest.mark.parametrize("name", NARROW)
def test_experts_give_the_logits_of_transformers(saved, name, precision, caplog):
    check_ragged_steps(saved(name), precision)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_stacked_are_read(saved, name):
    checkpoint = saved(name, stacked=True)
    assert "model.layers.0.mlp.experts.gate_up_proj" in Weights(checkpoint)
    check_ragged_steps(checkpoint, "fp32")


@pytest.mark.parametrize("name", ["gpt_oss", "gpt_oss-wide"])
def test_mxfp4_gives_the_logits_of_its_dequantized_weights(mxfp4, name, precision, caplog):
    packed, dequantized = mxfp4(name)
    check_ragged_steps(packed, precision, original=dequantized)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("name", ["qwen3_moe-unnormalized-partly-dense", "gpt_oss-wide"])
def test_experts_are_quantized(saved, name, precision, quantization, monkeypatch):
    # These weights lose next to nothing by it. The CPU rounds the activations to 8 bits as well.
    monkeypatch.setitem(TOLERANCE, quantization, 0.05 if precision == "fp32" else 0.02)
    check_ragged_steps(saved(name), precision, quantization=quantization)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("mixtral", RECIPES["awq"]),
        ("qwen3_moe", RECIPES["gptq"]),
        ("qwen3_moe", Recipe("gptq", group=64, symmetric=False)),
        ("mixtral", Recipe(CT, group=None)),
        ("qwen3_moe-unnormalized-partly-dense", RECIPES["ct-w4a16-asymmetric"]),
        ("mixtral", RECIPES["gptq-8-asymmetric"]),
        ("qwen3_moe", RECIPES["fp8-block"]),
    ],
    ids=["awq", "gptq", "gptq-64", "ct-by-row", "ct-asymmetric", "gptq-8", "fp8"],
)
def test_experts_that_are_stored_quantized_are_read(
    saved, tmp_path, name, recipe, precision, caplog, monkeypatch
):
    if recipe.floats and precision != "fp32":
        # CUDA holds them in int8.
        monkeypatch.setitem(TOLERANCE, precision, TOLERANCE[precision] + 0.02)
    stored, dequantized = save_quantized(saved(name), recipe, tmp_path)
    check_ragged_steps(stored, precision, original=dequantized)
    assert "does not use" not in caplog.text


def test_rows_of_zero_points_fill_whole_bytes(saved, tmp_path):
    """CUDA gives NaN otherwise. These rows are stored in one group and in three."""
    recipe = Recipe("gptq", group=64, symmetric=False)
    graph_of(save_quantized(saved("qwen3_moe"), recipe, tmp_path)[0], Target("cuda")).save(tmp_path)
    tensors = onnx.load(tmp_path / GRAPH_FILE, load_external_data=False).graph.initializer
    blocks = {it.dims[2] for it in tensors if "experts" in it.name and it.name.endswith("scales")}
    assert blocks == {2, 6}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (RECIPES["gptq-act-order"], "are quantized in act-order"),
        (Recipe("awq", modules=r".*\.w[13]"), "are not all quantized to one type"),
        (Recipe(CT, group=16), "have groups that are not multiples of 32"),
    ],
)
def test_quantized_experts_that_no_operator_takes_are_refused(saved, tmp_path, recipe, message):
    stored, _ = save_quantized(saved("mixtral"), recipe, tmp_path)
    with pytest.raises(SetupError, match=f"layers.0.block_sparse_moe.experts {message}"):
        graph_of(stored, Target("cpu"))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_quantized_experts_stay_small(saved, mxfp4, device, tmp_path):
    numbers = itertools.count()

    def size(checkpoint, quantization):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        graph_of(checkpoint, Target(device, quantization=quantization)).save(folder)
        return (folder / WEIGHTS_FILE).stat().st_size

    floats = saved("gpt_oss-wide")
    in_experts = 2 * COUNT * 3 * 576 * 512
    assert 0.5 < size(mxfp4("gpt_oss-wide")[0], "int8") / in_experts < 0.8
    assert 0.5 < size(floats, "int4") / in_experts < 0.85
    assert 1 < size(floats, "fp8" if device == "cuda" else "int8") / in_experts < 1.4

    floats = saved("mixtral", hidden_size=512, intermediate_size=576)
    awq, _ = save_quantized(floats, RECIPES["awq"], tmp_path / "awq")
    assert 0.5 < size(awq, None) / in_experts < 0.9
    if device == "cuda":
        fp8, _ = save_quantized(floats, RECIPES["fp8-block"], tmp_path / "fp8")
        assert 1 < size(fp8, None) / in_experts < 1.4


def test_the_manifest_counts_the_parameters_that_a_token_goes_through(saved, mxfp4):
    tensors = load_file(saved("gpt_oss") / "model.safetensors").values()
    active = sum(it.size * CHOSEN // COUNT if it.ndim == 3 else it.size for it in tensors)
    for checkpoint in mxfp4("gpt_oss"):
        assert graph_of(checkpoint, Target("cpu")).manifest.parameters == active


def test_an_expert_that_is_not_chosen_is_not_computed(saved, tmp_path):
    """Its weights are NaN, which would reach the logits even through a probability of zero."""
    original = altered(saved("gpt_oss"), tmp_path / "original")
    tensors = load_file(original / "model.safetensors")
    for layer in range(2):
        tensors[f"model.layers.{layer}.mlp.router.bias"][0] = -30
    save_file(tensors, original / "model.safetensors", {"format": "pt"})
    poisoned = altered(original, tmp_path / "poisoned")
    for tensor in tensors.values():
        if tensor.ndim == 3:
            tensor[0] = np.nan
    save_file(tensors, poisoned / "model.safetensors")
    check_ragged_steps(poisoned, "fp32", original=original)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act is 'gelu'; genloop supports silu in"),
        (
            "mixtral",
            {"num_experts_per_tok": 9},
            "num_experts_per_tok is 9; genloop supports 1 to 8",
        ),
        ("mixtral", {"num_local_experts": 9}, r"gate.weight has shape \(8, 64\)"),
        ("qwen3_moe", {"moe_intermediate_size": 64}, r"experts.0.gate_proj.weight has shape"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
    ],
)
def test_a_config_that_does_not_suit_the_experts_is_refused(saved, tmp_path, name, config, message):
    with pytest.raises(SetupError, match=message):
        graph_of(altered(saved(name), tmp_path / "altered", **config), Target("cpu"))


def test_a_graph_that_cannot_run_the_experts_is_refused(saved):
    with pytest.raises(SetupError, match="has experts, which the standard graph lacks"):
        graph_of(saved("mixtral"), Target("cpu", backend="onnxruntime"))
    with pytest.raises(SetupError, match=r"inner size is 96\. .* need multiples of 64"):
        graph_of(saved("mixtral", intermediate_size=96), Target("cuda", quantization="int4"))
