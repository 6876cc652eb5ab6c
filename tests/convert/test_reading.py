"""Reading a model from an exporter's graph, and refusing a graph that has been changed."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file

from genloop.convert import probes
from genloop.convert.checkpoint import as_checkpoint
from genloop.convert.decoder import read_decoder
from genloop.convert.graph import Graph, MismatchError
from genloop.convert.rotary import rope_parameters
from genloop.export import checkpoint
from genloop.export.weights import Weights
from tests.support.checkpoints import altered

FAMILIES = ["llama", "llama3", "mistral", "qwen2", "qwen3"]
FAMILIES += ["llama-fp16", "mistral-fp16", "qwen3-fp16"]
FILES = [f"{tool}-{family}" for tool in ("optimum", "genai", "mobius") for family in FAMILIES]
FILES += ["optimum-gpt2", "mobius-gpt2", "optimum-llama-no-past"]
FILES += ["older-llama", "older-mistral", "older-qwen2", "older-qwen3"]
# These files do not have their checkpoints' sliding windows, and it is the file that counts.
WINDOWLESS = ["genai-mistral", "genai-mistral-fp16", "mobius-mistral", "mobius-qwen2"]
WINDOWS = dict.fromkeys(WINDOWLESS, (None, None)) | {"older-qwen2": (12, 12)}
FORMS = ["optimum-qwen2", "optimum-qwen3", "optimum-gpt2", "genai-qwen3", "genai-qwen3-fp16"]
FORMS += ["mobius-qwen3", "mobius-llama-fp16", "mobius-gpt2", "older-mistral"]


def read(model):
    graph = Graph(model)
    return as_checkpoint(graph, read_decoder(graph), context=256)


def is_refused(model):
    try:
        read(model)
    except MismatchError:
        return True
    return False


@pytest.mark.parametrize("name", FILES)
def test_the_checkpoint_comes_back(exported, tmp_path, name):
    case = exported(name)
    read(ir.load(case.file)).write(tmp_path, case.tokenizer)

    found, expected = map(checkpoint.read_decoder, (tmp_path, case.checkpoint))
    expected = replace(expected, windows=WINDOWS.get(name, expected.windows))
    assert found.epsilon == pytest.approx(expected.epsilon)
    apart = {"epsilon": 0, "tied": True, "dtype": None}
    assert replace(found, **apart) == replace(expected, **apart)
    weights = Weights(tmp_path)
    for key, values in load_file(case.checkpoint / "model.safetensors").items():
        stored = weights.stored_name(key, found.prefix)
        np.testing.assert_array_equal(weights.read(stored), values, key)


def bearing_on_logits(model):
    """The nodes whose values, and not only whose shapes, reach the logits."""
    found, waiting = {}, [value for value in model.graph.outputs if value.name == "logits"]
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node not in found:
            found[node] = None
            waiting += filter(None, [] if node.op_type == "Shape" else node.inputs)
    return list(found)


@pytest.mark.parametrize("name", FORMS)
def test_a_clip_before_any_node_is_noticed(exported, name):
    model = ir.load(exported(name).file)
    assert not is_refused(model)
    nodes = [node for node in bearing_on_logits(model) if node.op_type != "Shape"]
    edges = [(node, i) for node in nodes for i, value in enumerate(node.inputs) if value]
    assert len(edges) > 60
    # optimum's graphs have many hundreds, so only some of theirs are tried.
    for node, index in edges[:: 1 + len(edges) // 100]:
        value = node.inputs[index]
        node.replace_input_with(index, ir.node("Clip", [value]).outputs[0])
        assert is_refused(model), f"input {index} of {node.name}"
        node.replace_input_with(index, value)


@pytest.mark.parametrize("name", FORMS)
def test_a_small_change_to_any_number_is_noticed(exported, name):
    model = ir.load(exported(name).file)
    assert not is_refused(model)
    changes = 0
    for node in bearing_on_logits(model):
        for key, given in list(node.attributes.items()):
            if given.type == ir.AttributeType.FLOAT:
                node.attributes[key] = ir.AttrFloat32(key, given.value * 1.01 or 50.0)
                assert is_refused(model), f"{key} of {node.name}"
                node.attributes[key] = given
                changes += 1
        for index, value in enumerate(node.inputs):
            tensor = value and ir.convenience.get_const_tensor(value)
            if tensor is not None and tensor.size == 1 and tensor.dtype.is_floating_point():
                number = np.maximum(tensor.numpy(), -20) * 1.01 + 1e-9
                changed = ir.val("changed", const_value=ir.tensor(number, name="changed"))
                node.replace_input_with(index, changed)
                assert is_refused(model), f"input {index} of {node.name}"
                node.replace_input_with(index, value)
                changes += 1
    assert changes >= 7


def first(model, kind):
    return next(node for node in model.graph if node.op_type == kind)


def test_an_epsilon_that_is_changed_in_every_norm_is_taken_over(exported):
    model = ir.load(exported("genai-llama").file)
    for node in model.graph:
        if "epsilon" in node.attributes:
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", 0.25)
    assert read(model).config["rms_norm_eps"] == 0.25


def test_a_window_too_wide_for_the_probes_is_taken_over(exported):
    model = ir.load(exported("genai-llama").file)
    window = ir.AttrInt64("local_window_size", 20000)
    first(model, "GroupQueryAttention").attributes["local_window_size"] = window
    found = read(model)
    assert (found.family, found.windows) == ("ministral", [20000, None])


def test_a_change_inside_a_function_is_noticed(exported):
    model = ir.load(exported("mobius-llama").file)
    [function] = model.functions.values()
    next(node for node in function if node.op_type == "Add").op_type = "Sub"
    with pytest.raises(MismatchError, match="Sub node"):
        read(model)


def test_a_cast_that_rounds_is_noticed(exported):
    model = ir.load(exported("optimum-llama").file)
    cast = first(model, "Pow").inputs[0].producer()
    cast.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT16)
    with pytest.raises(MismatchError, match="Cast node"):
        read(model)


def test_another_layers_past_is_noticed(exported):
    model = ir.load(exported("genai-llama").file)
    other = next(value for value in model.graph.inputs if value.name == "past_key_values.1.key")
    first(model, "GroupQueryAttention").replace_input_with(3, other)
    with pytest.raises(MismatchError, match=r"in place of 'past_key_values\.0\.key'"):
        read(model)


LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 1000000.0},
        {"rope_type": "default", "rope_theta": 130000.0},
        {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.5},
        LLAMA3 | {"factor": 8.0},
        LLAMA3 | {"factor": 32.0},
    ],
)
def test_the_rope_of_released_models_is_found_from_its_tables(exported, tmp_path, rope, dtype):
    fields = {"rope_parameters": rope, "max_position_embeddings": 16384, "head_dim": 64}
    folder = altered(exported("genai-llama").checkpoint, tmp_path / "rope", **fields)
    frequencies = np.float32(checkpoint.read_decoder(folder).rotary.frequencies)
    angles = np.outer(np.arange(16384, dtype=np.float32), frequencies)
    cos, sin = np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
    assert rope_parameters([cos, sin]) == rope_parameters([frequencies]) == rope

    cos[15001, 20] += 0.01  # No probe reaches this position.
    with pytest.raises(MismatchError, match="rotary angles"):
        rope_parameters([cos, sin])


def test_probes_reach_past_a_window_and_stay_within_the_context():
    assert max(map(len, probes.probe_texts(100, 32768, [None, 4096]))) > 4096 + probes.DECODE_STEPS
    assert max(map(len, probes.probe_texts(100, 32, [None]))) == 32


@pytest.mark.parametrize("fault", [0.01, np.nan, np.inf])
def test_a_fault_in_decoding_alone_is_a_disagreement(fault):
    logits = np.random.default_rng(0).normal(size=(400, 100))
    assert probes.check_agreement([logits], [logits + 5], "fp32") < 1e-9
    faulty = logits.copy()
    faulty[-1, ::2] += fault
    with pytest.raises(MismatchError, match="differ from the file's"):
        probes.check_agreement([logits], [faulty], "fp32")
