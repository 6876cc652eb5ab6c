"""What the kernels read from a graph, run by their NumPy reference, against transformers."""

import numpy as np
import onnx
import pytest

from genloop.protocol.manifest import GRAPH_FILE, Target
from genloop.repository.cache import cached_export
from genloop.worker.kernels import reference
from genloop.worker.kernels.decoder import NotCoveredError
from genloop.worker.kernels.fused import token_places
from genloop.worker.kernels.matching import read_covered
from genloop.worker.runtime.shared_weights import read_bytes
from genloop.worker.runtime.spans import Spans
from tests.support.checkpoints import VOCABULARY
from tests.support.families import save_variant
from tests.support.oracle import Oracle


def graph_of(checkpoint, quantization=None):
    target = Target("cuda", "fp16", quantization=quantization)
    return cached_export(str(checkpoint), target) / "genloop_step/1" / GRAPH_FILE


def check_reference(path, checkpoint, tolerance, adapter=0):
    model, decoder = read_covered(path)
    tensors = {}
    for tensor in model.graph.initializer:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        tensors[tensor.name] = read_bytes(tensor, path.parent).view(dtype).reshape(tensor.dims)
    for layer in decoder.layers:
        for cache in (layer.key_cache, layer.value_cache):
            tensors[cache] = np.zeros((1, 256, layer.attention.kv_heads, layer.attention.head_size))
    ids = np.random.default_rng(0).integers(VOCABULARY, size=60)
    blocks, adapters = np.zeros((60, 1), int), np.full(60, adapter)
    logits = reference.step(decoder, tensors, ids, np.arange(60), blocks, adapters)
    expected = Oracle(checkpoint).logits(ids.tolist())
    assert np.abs(logits - expected).mean() < tolerance * expected.std()


@pytest.mark.parametrize(
    ("name", "quantization", "tolerance"),
    [
        ("llama3-tied-sharded", None, 0.01),
        ("llama-biased-linear-rope", None, 0.01),
        ("mistral", None, 0.01),
        ("qwen3", None, 0.01),
        ("qwen2", "int8", 0.08),
        ("qwen2", "fp8", 0.25),
        ("qwen2", "int4", 0.6),
    ],
)
def test_the_decoder_that_is_read_is_the_checkpoints(tiny, name, quantization, tolerance):
    check_reference(graph_of(tiny(name), quantization), tiny(name), tolerance)


def test_gemmas_norms_and_activation_are_read(tmp_path):
    save_variant("gemma3", tmp_path)
    check_reference(graph_of(tmp_path), tmp_path, 0.01)


def test_another_architecture_is_not_covered(tiny):
    with pytest.raises(NotCoveredError, match="not a dense Llama-like one, as it has a"):
        read_covered(graph_of(tiny("gpt2")))


@pytest.mark.parametrize("operator", ["PagedAttention", "SwiGLU", "Gemm"])
def test_an_attribute_that_the_kernels_lack_is_not_ignored(tiny, tmp_path, operator):
    model = onnx.load(graph_of(tiny("mistral")), load_external_data=False)
    *_, node = (node for node in model.graph.node if node.op_type == operator)
    node.attribute.append(onnx.helper.make_attribute("softcap", 30.0))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(NotCoveredError, match=f"its {operator} has the attribute softcap"):
        read_covered(tmp_path / "model.onnx")


def test_each_token_knows_its_span_and_its_row_of_logits():
    starts, tokens, logits = np.array([[7, 0, 300], [1, 2, 3], [1, 0, 2]], np.int32)
    blocks = np.array([[4, -1], [5, -1], [6, 2]], np.int32)
    spans = Spans(starts, tokens, logits, blocks, adapters=np.array([2, 0, 1], np.int32))
    assert token_places(spans).tolist() == [
        [7, 7, 0, 2, 4, -1],
        [0, 0, -1, 0, 5, -1],
        [1, 0, -1, 0, 5, -1],
        [300, 300, -1, 1, 6, 2],
        [301, 300, 1, 1, 6, 2],
        [302, 300, 2, 1, 6, 2],
    ]
