"""The engine on a pretend network, whose logits depend on all that its cache holds."""

import contextlib
import queue
import threading
import time
from pathlib import Path

import msgspec
import numpy as np

from genloop.engine.engine import Engine
from genloop.engine.speculation.length import Costs
from genloop.engine.speculation.speculator import Speculator
from genloop.engine.stats import Stats
from genloop.pipeline import Pipeline
from genloop.protocol import step_tensors
from genloop.protocol.errors import CacheLostError
from genloop.protocol.limits import Capacity
from genloop.protocol.profile import StepProfile
from genloop.protocol.request import Options, Request
from genloop.protocol.settings import Settings
from genloop.text.tokenizer import Tokenizer
from genloop.worker.checks import check_plan
from genloop.worker.grammar.compiler import Compiler
from genloop.worker.processors.loading import load_processors
from genloop.worker.runners.paged import PagedRunner
from genloop.worker.runtime.spans import Spans
from genloop.worker.runtime.state import SlotChecker
from genloop.worker.worker import Worker, start_worker_thread
from tests.support.checkpoints import START_ID, VOCABULARY, byte_tokenizer

END_IDS = (2, 7)
TOKENIZER = Tokenizer(byte_tokenizer(), START_ID, END_IDS)
COMPILER = Compiler(TOKENIZER)
KEY = "k" * 16


class Network:
    def __init__(self, capacity, logits):
        self._capacity, self._logits = capacity, logits
        self._cache = np.zeros((capacity.blocks, capacity.block_size), int)
        self._slots = SlotChecker(capacity.max_streams)
        self.steps = self.tokens = 0
        self.lost = False
        self.allowed = threading.Semaphore(10**9)

    def __call__(self, inputs):
        self.allowed.acquire()
        if self.lost:
            self.lost, self._cache[:] = False, 0
            raise CacheLostError("gone")
        for source, target, count in inputs.get("copies", ()):
            self._cache[target, :count] = self._cache[source, :count]
        spans = Spans.decode(inputs["spans"], len(inputs["input_ids"]), self._capacity)
        if self._capacity.is_recurrent:
            self._slots.follow(spans, inputs.get("slots"))
        pieces = np.split(inputs["input_ids"], spans.offsets[1:-1])
        self.steps += 1
        self.tokens += len(inputs["input_ids"])
        rows = []
        for start, count, wanted, blocks, ids in zip(*spans[:4], pieces, strict=True):
            block, offset = np.divmod(np.arange(start + count), self._capacity.block_size)
            self._cache[blocks[block[start:]], offset[start:]] = ids
            history = self._cache[blocks[block], offset].tolist()
            rows += [self._logits(history[: len(history) - i]) for i in reversed(range(wanted))]
        return {"logits": np.array(rows, np.float32).reshape(-1, VOCABULARY)}


def chaotic(history):
    return np.random.default_rng(history).normal(size=VOCABULARY)


def reciting(*script):
    """Logits that make a one-token prompt continue with these texts and ids."""
    ids = [
        i for part in script for i in (TOKENIZER.encode(part) if isinstance(part, str) else [part])
    ]
    return lambda history: np.eye(VOCABULARY)[ids[(len(history) - 1) % len(ids)]] * 99


class Recorder:
    def __init__(self):
        self.events = queue.SimpleQueue()
        self.may_send = threading.Event()
        self.may_send.set()
        self.cancelled = self.ended = False

    def send(self, output):
        assert not self.ended
        self.may_send.wait()
        self.ended = output.finish_reason is not None
        self.events.put((output.text, output.token_ids.tolist(), output.finish_reason))

    def fail(self, error):
        assert not self.ended
        self.ended = True
        self.events.put(error)

    def is_cancelled(self):
        assert not self.ended
        return self.cancelled

    def outputs(self):
        outputs = []
        while not outputs or not outputs[-1][2]:
            outputs.append(self.events.get(timeout=30))
            if isinstance(outputs[-1], Exception):
                raise outputs[-1]
        return outputs

    def result(self):
        texts, ids, reasons = zip(*self.outputs(), strict=True)
        return "".join(texts), [i for part in ids for i in part], reasons[-1]


class ThroughTensors:
    """A worker whose messages are encoded and checked, as they are between two processes."""

    def __init__(self, worker):
        self.info, self._worker = worker.info, worker

    def execute(self, plan):
        plan = step_tensors.decode_plan(step_tensors.encode_plan(plan)["plan"])
        check_plan(plan, self.info.capacity)
        return step_tensors.decode_reply(step_tensors.encode_reply(self._worker.execute(plan)))


class Rig:
    def __init__(
        self,
        logits,
        context=64,
        streams=4,
        blocks=64,
        queue=64,
        tokenizer=TOKENIZER,
        size=4,
        runs_ahead=False,
        max_steps=1,
        senders=1,
        speculate=None,
        draft_tokens=None,
        clock=time.monotonic,
        prefix_cache=False,
        processors=(),
        is_recurrent=False,
        **settings,
    ):
        """With `max_steps` above 1 it works as the default placement does on a GPU."""
        capacity = Capacity(
            context, streams, blocks, size, 8, VOCABULARY, is_recurrent=is_recurrent
        )
        self.network = Network(capacity, logits)
        self.draft = Network(capacity, speculate) if callable(speculate) else None
        self.stats = Stats()
        thread, device = start_worker_thread(None)
        self.worker = Worker(
            PagedRunner(self.network, capacity, is_async=max_steps > 1),
            device,
            thread,
            COMPILER,
            StepProfile(),
            self.draft and (lambda: PagedRunner(self.draft, capacity)),
            clock,
            load_processors(Path(), processors),
        )
        info = self.worker.info
        self.worker.info = msgspec.structs.replace(info, runs_ahead=runs_ahead, max_steps=max_steps)
        speculator = speculate and Speculator(
            capacity,
            lambda _: Costs(row=0.05, pause=0.2, depth=0.2 if self.draft else 0),
            uses_model=bool(self.draft),
            prefix_cache=True,
            fixed_length=draft_tokens,
        )
        worker = ThroughTensors(self.worker) if max_steps > 1 else self.worker
        settings = Settings(max_queue=queue, prefix_cache=prefix_cache, **settings)
        engine = Engine(worker, settings, self.stats, StepProfile(), speculator)
        self.engine = Pipeline(
            engine, tokenizer, settings, StepProfile(), sender_count=senders, device_ids=runs_ahead
        )

    def submit(self, prompt="a", sink=None, streaming=True, echo=False, key=None, **options):
        sink = sink or Recorder()
        request = Request(prompt, Options(**options), streaming, echo, key, return_token_ids=True)
        self.engine.submit([request], sink)
        return sink

    def close(self):
        self.engine.close()
        self.worker.close()

    @contextlib.contextmanager
    def limited_to(self, steps):
        self.network.allowed = allowed = threading.Semaphore(steps)
        try:
            yield
        finally:
            self.network.allowed = threading.Semaphore(10**9)
            allowed.release()
