"""Prompt logprobs from real graphs in this process, against transformers."""

import contextlib

import numpy as np
import pytest

from genloop.engine.engine import Engine
from genloop.engine.stats import Stats
from genloop.pipeline import Pipeline
from genloop.protocol.convention import Overrides, capacity_for, detect
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import Callee, StepManifest, Target, read_manifest
from genloop.protocol.profile import StepProfile
from genloop.protocol.request import Options, Request
from genloop.protocol.settings import Settings
from genloop.repository.cache import cached_export
from genloop.worker.runners.full_sequence import FullSequenceRunner
from genloop.worker.runners.paged import PagedRunner
from genloop.worker.runtime.host import ExportedModel
from genloop.worker.worker import Worker, start_worker_thread
from tests.support.agreement import TEXT
from tests.support.checkpoints import VOCABULARY
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.rig import COMPILER, TOKENIZER
from tests.unit.test_scoring import Outputs, prompt_of, tokens_of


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


def exported(checkpoint, device, **limits):
    target = Target(device, "fp16" if device == "cuda" else None)
    folder = cached_export(str(checkpoint), target) / "genloop_step" / "1"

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

    with exported(checkpoint, device, max_streams=8) as ask:
        for prompt in prompts:
            check(prompt, ask(prompt, prompt_logprobs=20, max_tokens=2), 2)
        decoding, long = ask(prompts[2], max_tokens=80), prompt_of(900, 9)
        sinks = [ask(prompt, prompt_logprobs=1, max_tokens=5) for prompt in prompts]
        ask(long, max_tokens=0).all()
        for prompt, sink in zip(prompts, sinks, strict=True):
            check(prompt, sink, 5)
        assert oracle.regrets(prompts[2], tokens_of(decoding.all()[0])).max() < NEAR_TIE


@pytest.mark.gpu
def test_a_real_vocabulary_in_the_fused_kernels_and_past_them(smollm2):
    oracle = Oracle(smollm2)
    text = oracle.tokenizer.encode(TEXT * 12)
    with exported(smollm2, "cuda", cache_memory=1 << 30) as ask:
        for length in (2, 3, 5, 8, 12, 16, 40, len(text)):
            [[output]] = ask(text[:length], prompt_logprobs=5, max_tokens=1).all()
            oracle.check_scores("cuda", text[:length], output.prompt_logprobs)


@pytest.mark.parametrize("declared", [(-1, VOCABULARY), (-1, -1, VOCABULARY)])
def test_a_model_that_returns_only_the_last_position_refuses(declared):
    def infer(inputs):
        shape = [len(inputs["input_ids"]), *[1] * (len(declared) - 2), VOCABULARY]
        return {"logits": np.zeros(shape, np.float32)}

    inputs, outputs = {"input_ids": ("INT32", (-1, -1))}, {"logits": ("FP32", declared)}
    callee = Callee(inputs=inputs, outputs=outputs)
    convention = detect("theirs", callee, Overrides(), VOCABULARY)
    capacity = capacity_for(convention, callee, Limits())
    with running(lambda _: FullSequenceRunner(infer, convention, capacity).connect()) as ask:
        assert tokens_of(ask([5, 6, 7], max_tokens=2).all()[0]) == [0, 0]
        with pytest.raises(InvalidRequestError, match="returns only the last one's"):
            ask([5, 6, 7], prompt_logprobs=0)
