"""Prompt logprobs from real graphs in this process, against transformers."""

import contextlib

import numpy as np
import pytest

from genloop.engine.engine import Engine
from genloop.engine.stats import Stats
from genloop.pipeline import Pipeline
from genloop.protocol.convention import Overrides, capacity_for, detect
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import GRAPH_FILE, Callee, StepManifest, Target, read_manifest
from genloop.protocol.profile import StepProfile
from genloop.protocol.request import Options, Request
from genloop.protocol.settings import Settings
from genloop.worker.kernels.matching import read_covered
from genloop.worker.runners.full_sequence import FullSequenceRunner
from genloop.worker.runners.paged import PagedRunner
from genloop.worker.runtime.host import ExportedModel
from genloop.worker.sampling.fused import FusedSampler
from genloop.worker.sampling.reference import ReferenceSampler
from genloop.worker.worker import Worker, start_worker_thread
from tests.support.adapters import save_adapter
from tests.support.checkpoints import VOCABULARY, save_tiny
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.rig import COMPILER, TOKENIZER, chaotic
from tests.unit.test_lora import step_folder
from tests.unit.test_scoring import Outputs, check_scores, prompt_of, tokens_of


@contextlib.contextmanager
def running(make_runner, gpu=None):
    """A function that submits a prompt with options, and returns its `Outputs`."""

    def ask(prompt, **options):
        sink = Outputs()
        pipeline.submit([Request(prompt, Options(temperature=0, ignore_eos=True, **options))], sink)
        return sink

    thread, device = start_worker_thread(gpu)
    runner = thread.submit(make_runner, device).result()
    worker = Worker(runner, device, thread, COMPILER, StepProfile())
    engine = Engine(worker, Settings(), Stats(), StepProfile(), None)
    pipeline = Pipeline(engine, TOKENIZER, Settings(), StepProfile())
    with contextlib.closing(worker), contextlib.closing(pipeline):
        yield ask


def target_for(device):
    return Target(device, "fp16" if device == "cuda" else None)


def exported(folder, device, **limits):
    def make_runner(opened):
        manifest = read_manifest(folder, StepManifest)
        model = ExportedModel(folder, manifest, Limits(max_context=1024, **limits), opened)
        return PagedRunner.in_process(model, opened.is_gpu)

    return running(make_runner, 0 if device == "cuda" else None)


@pytest.mark.parametrize("kind", ["tiny", "hybrid"])
def test_short_and_long_prompts_alone_and_beside_decoding(request, device, kind):
    """On a GPU, some of these steps replay a CUDA graph and others run node by node."""
    checkpoint = request.getfixturevalue(kind)()
    oracle = Oracle(checkpoint)
    prompts = [prompt_of(length, length) for length in (2, 3, 7, 60, 129, 600)]

    def check(prompt, sink, max_tokens):
        [[output]] = sink.all()
        oracle.check_scores(device, prompt, output.prompt_logprobs)
        assert oracle.regrets(prompt, tokens_of([output])).max() < NEAR_TIE
        assert len(output.token_ids) == max_tokens

    with exported(step_folder(checkpoint, target_for(device)), device, max_streams=8) as ask:
        for prompt in prompts:
            check(prompt, ask(prompt, prompt_logprobs=20, max_tokens=2), 2)
        decoding, long = ask(prompts[2], max_tokens=80), prompt_of(900, 9)
        sinks = [ask(prompt, prompt_logprobs=1, max_tokens=5) for prompt in prompts]
        ask(long, max_tokens=0).all()
        for prompt, sink in zip(prompts, sinks, strict=True):
            check(prompt, sink, 5)
        assert oracle.regrets(prompts[2], tokens_of(decoding.all()[0])).max() < NEAR_TIE


def test_a_vocabulary_of_real_size_in_the_fused_kernels_and_past_them(tmp_path, device):
    save_tiny("llama", tmp_path, vocab_size=50304, head_dim=64, intermediate_size=128)
    folder = step_folder(tmp_path, target_for(device))
    if device == "cuda":
        read_covered(folder / GRAPH_FILE)  # It raises if the kernels do not cover the graph.
    oracle, text = Oracle(tmp_path), np.random.default_rng(0).integers(50304, size=300).tolist()
    with exported(folder, device, cache_memory=1 << 28) as ask:
        for length in (2, 3, 8, 16, 40, 300):
            [[output]] = ask(text[:length], prompt_logprobs=5, max_tokens=1).all()
            oracle.check_scores(device, text[:length], output.prompt_logprobs)


def test_each_adapter_scores_as_its_merged_weights_do(tiny, tmp_path, device):
    saved, prompt = save_adapter(tiny(), tmp_path / "adapter", seed=1), prompt_of(150, 1)
    folder = step_folder(tiny(), target_for(device), tuned=saved.adapter)
    with exported(folder, device, max_streams=8) as ask:
        sinks = [ask(prompt, prompt_logprobs=2, lora_name=name) for name in (None, "tuned")]
        base, tuned = (sink.all()[0][0].prompt_logprobs for sink in sinks)
    Oracle(tiny()).check_scores(device, prompt, base)
    Oracle(saved.merged).check_scores(device, prompt, tuned)
    assert max(abs(a.logprob - b.logprob) for a, b in zip(base[1:], tuned[1:], strict=True)) > 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_kernel_scores_as_the_reference_does(cuda, dtype):
    random = np.random.default_rng(0)
    logits = random.normal(0, 4, (9, 50257)).astype(dtype)
    logits[2, 7], logits[3, 9], logits[4, 100:] = np.nan, np.inf, -np.inf
    tokens = random.integers(100, 50257, size=9, dtype=np.int32)
    rows, tops = np.array([[0, 2, 3, 4, 6, 8], [1, 1, 5, 20, 20, 3]], np.int32)
    expected = ReferenceSampler().score(logits, rows, tokens, tops).records()
    scores = FusedSampler(cuda, 1).score(cuda.adopt(logits), rows, cuda.adopt(tokens), tops)
    for row, top, got, wanted in zip(rows, tops, scores.records(), expected, strict=True):
        assert got["top_logprobs"][:top] == pytest.approx(wanted["top_logprobs"][:top], abs=1e-3)
        if row not in (2, 3):
            assert got["logprob"] == pytest.approx(wanted["logprob"], abs=1e-3)
            assert got["rank"] == wanted["rank"]
            assert got["top_ids"][:top].tolist() == wanted["top_ids"][:top].tolist()


@pytest.mark.parametrize("declared", [(-1, VOCABULARY), (-1, -1, VOCABULARY)])
def test_a_model_that_returns_only_the_last_position_is_scored_a_token_a_step(declared):
    def infer(inputs):
        logits = np.array([chaotic(ids) for ids in inputs["input_ids"].tolist()], np.float32)
        return {"logits": logits[:, None] if len(declared) == 3 else logits}

    inputs, outputs = {"input_ids": ("INT32", (-1, -1))}, {"logits": ("FP32", declared)}
    callee = Callee(inputs=inputs, outputs=outputs)
    convention = detect("theirs", callee, Overrides(), VOCABULARY)
    capacity, prompt = capacity_for(convention, callee, Limits()), prompt_of(20)
    with running(lambda _: FullSequenceRunner(infer, convention, capacity).connect()) as ask:
        [outputs] = ask(prompt, prompt_logprobs=2, max_tokens=1).all()
    check_scores(outputs, prompt, 2)
    assert tokens_of(outputs) == [chaotic(prompt).argmax()]
