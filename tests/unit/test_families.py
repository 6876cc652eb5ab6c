"""Every family and variant against transformers, in this process."""

import functools
import json

import numpy as np
import onnxruntime
import pytest

from genloop import SetupError
from genloop.device.arrays import to_host
from genloop.export.checkpoint import read_decoder
from genloop.export.graph import StepGraph
from genloop.export.tokenizer import save_tokenizer
from genloop.export.weights import Weights
from genloop.protocol.manifest import GRAPH_FILE, Target
from genloop.worker.kernels.matching import read_covered
from tests.support.checkpoints import END_ID, TEMPLATE, altered
from tests.support.experts import WITH_EXPERTS, save_with_experts
from tests.support.families import VARIANTS, save_variant
from tests.support.hybrid import HYBRIDS, save_hybrid
from tests.support.oracle import NEAR_TIE, Oracle
from tests.unit.test_runtime import TOLERANCE, Stepper, precision  # noqa: F401

NEW_TOKENS = 12
# How far below the best logit a greedy token's may be. bf16 has 3 bits fewer than fp16.
REGRET = {"fp32": 0, "fp16": NEAR_TIE, "bf16": 4 * NEAR_TIE}


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        if name in HYBRIDS:
            return save_hybrid(name, path)
        save = save_with_experts if name in WITH_EXPERTS else save_variant
        save(name, path)
        return path

    return folder


def graph_of(checkpoint, target):
    return StepGraph(read_decoder(checkpoint), Weights(checkpoint), target)


@pytest.mark.parametrize("name", [*VARIANTS, *HYBRIDS, "mixtral", "qwen3_moe", "gpt_oss"])
def test_a_ragged_batch_decodes_as_transformers_does(variant, name, precision, caplog):  # noqa: F811
    """The last prompt outgrows every window and original context, and decodes across blocks."""
    lengths = [3, 30, 250]
    stepper = Stepper(variant(name), precision, lengths, max_context=512)
    assert "does not use" not in caplog.text
    assert ("text model is served" in caplog.text) == name.endswith("vision")

    texts, rows = stepper.texts, [[] for _ in lengths]
    stepper.check((2, 0, 125, 1))
    stepper.check((2, 125, 100, 1))
    starts = [0, 0, 225]
    for _ in range(NEW_TOKENS):
        spans = [(i, start, len(texts[i]) - start, 1) for i, start in enumerate(starts)]
        starts = [len(text) for text in texts]
        for text, own, row in zip(texts, rows, to_host(stepper.run(*spans)), strict=True):
            text.append(int(row.argmax()))
            own.append(row.copy())

    for text, length, own in zip(texts, lengths, rows, strict=True):
        expected = stepper.oracle.logits(text[:-1])[length - 1 :]
        assert np.abs(own - expected).mean() < TOLERANCE[precision] * expected.std()
        chosen = expected[np.arange(NEW_TOKENS), text[length:]]
        assert (expected.max(axis=1) - chosen).max() <= REGRET[precision]


@pytest.mark.parametrize("name", ["gemma4-experts", "gemma4-shared-cache", "granite", "phi3"])
def test_quantized_logits_stay_near(variant, name, precision):  # noqa: F811
    stepper = Stepper(variant(name), precision, [9, 41], "int8")
    stepper.check((0, 0, 7, 1), (1, 0, 40, 1))
    stepper.check((0, 7, 1, 1), (1, 40, 1, 1))


@pytest.mark.parametrize("name", [name for name in VARIANTS if not name.startswith("gemma4")])
def test_the_standard_graph_gives_the_same_logits(variant, name, tmp_path):
    graph_of(variant(name), Target("cpu", backend="onnxruntime")).save(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / GRAPH_FILE)
    ids = np.random.default_rng(0).integers(256, size=(1, 70), dtype=np.int32)
    positions = np.arange(70, dtype=np.int32)[None]
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
    _, heads, _, size = session.get_inputs()[-1].shape
    (logits,) = session.run(["logits"], inputs | {"past.0": np.zeros((1, heads, 0, size), "f")})
    np.testing.assert_allclose(
        logits[0], Oracle(variant(name)).logits(*ids.tolist())[-1], atol=1e-3
    )


def test_the_standard_graph_refuses_caches_that_differ(variant):
    with pytest.raises(SetupError, match=r"caches that differ by layer.*--backend python"):
        graph_of(variant("gemma4-shared-cache"), Target("cpu", backend="onnxruntime"))


@pytest.mark.parametrize(
    "name", ["llama-yarn", "granite", "granite4", "phi3", "phi4-long-factors", "smollm3"]
)
def test_the_fused_kernels_take_these_families(variant, name, tmp_path):
    graph_of(variant(name), Target("cuda")).save(tmp_path)
    _, decoder = read_covered(tmp_path / GRAPH_FILE)
    assert len(decoder.layers) == 2


def test_layers_that_share_their_keys_share_a_cache_on_cuda(variant):
    caches = graph_of(variant("gemma4-shared-cache"), Target("cuda")).manifest.caches
    assert [cache.head_size for cache in caches] == [32, 32, 32, 32, 64, 64]


def test_longrope_ends_where_transformers_would_change_its_factors(variant, caplog):
    assert graph_of(variant("phi4-long-factors"), Target("cpu")).manifest.context == 1024
    assert not caplog.text
    assert graph_of(variant("phi4-short-factors"), Target("cpu")).manifest.context == 512
    assert "For 1024, replace short_factor" in caplog.text


def test_a_template_and_end_ids_are_found_beside_a_vision_tower(variant, tmp_path):
    text = VARIANTS["ministral3-vision"][1]["text_config"] | {"eos_token_id": [7, 9]}
    checkpoint = altered(variant("ministral3-vision"), tmp_path / "checkpoint", text_config=text)
    (checkpoint / "generation_config.json").unlink()
    (checkpoint / "chat_template.jinja").unlink()
    (checkpoint / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert save_tokenizer(checkpoint, tmp_path).end_ids == (7, 9, END_ID)
    assert (tmp_path / "tokenizer/chat_template.jinja").read_text() == TEMPLATE


def test_gemma_is_kept_out_of_fp16(variant, tmp_path, caplog):
    checkpoint = altered(variant("gemma2"), tmp_path / "half", dtype="float16")
    assert graph_of(checkpoint, Target("cuda")).manifest.precision == "bf16"
    assert graph_of(checkpoint, Target("cuda", backend="tensorrt")).manifest.precision == "fp32"
    assert not caplog.text
    graph_of(checkpoint, Target("cuda", "fp16"))
    assert "often overflow fp16" in caplog.text


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4-shared-cache", {"use_bidirectional_attention": "all"}, "is_causal is False"),
        ("gemma4-shared-cache", {"num_kv_shared_layers": 5}, "num_kv_shared_layers is 5"),
        ("gemma4-shared-cache", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer"),
        ("granite", {"residual_multiplier": 0.0}, "residual_multiplier is 0"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "without Mamba layers"),
        ("granite4", {"num_local_experts": 8}, "num_local_experts is 8"),
        ("ministral3-vision", {"text_config": {"model_type": "llama"}}, "model_type is 'llama'"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.25}}, "multiple of 16 channels"),
    ],
    ids=str,
)
def test_what_a_family_cannot_follow_is_refused(variant, tmp_path, name, config, message):
    with pytest.raises(SetupError, match=message):
        read_decoder(altered(variant(name), tmp_path / "checkpoint", **config))
