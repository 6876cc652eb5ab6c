"""The critical path: call the step model, sample, and at once call it again."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from genloop.device.base import Device
from genloop.device.tokens import TokenTable
from genloop.engine.breakdown import Breakdown
from genloop.errors import GenerationError
from genloop.sampling.base import Chosen, Draw, Sampler
from genloop.scheduling.plan import Plan
from genloop.steps.base import StepModel


def runner_thread(device: Device) -> ThreadPoolExecutor:
    """The one thread that queues work on `device`. ONNX Runtime keeps CUDA graphs by thread, so
    a session in this process must be opened there too."""
    return ThreadPoolExecutor(1, "genloop-runner", initializer=device.activate)


class Runner:
    """Runs plans in order. All that needs no logits or new ids is done by the caller's thread."""

    def __init__(
        self,
        step: StepModel,
        device: Device,
        sampler: Sampler,
        thread: ThreadPoolExecutor,
        breakdown: Breakdown,
        *,
        inline: bool = False,
        step_is_queued: bool = False,
        on_host_logits: Callable[[], None] = lambda: None,
    ) -> None:
        """With `inline`, `launch` must be called on `thread`, and does the work itself.
        `step_is_queued` says that a call of the step returns before the GPU has done it."""
        self.capacity = capacity = step.capacity
        self.breakdown = breakdown
        self._step = step
        self._device = device
        self._sampler = sampler
        self.thread = thread
        self.inline = inline
        self.step_is_queued = step_is_queued
        self._on_host_logits = on_host_logits
        self.table = thread.submit(
            TokenTable, device, capacity.max_streams, capacity.max_context
        ).result()

    def launch(self, plan: Plan, draws: Sequence[Draw]) -> Future[Chosen | None]:
        planned = time.perf_counter()
        prompts = [(sequence.slot, np.array(sequence.tokens, np.int32)) for sequence in plan.seated]
        call = self._step.prepare(plan)
        sample = self._sampler(draws) if draws else None
        drawn = [(draw.slot, draw.position, 1) for draw in draws]
        expected = (len(draws), self.capacity.vocabulary)

        def run() -> Chosen | None:
            start = time.perf_counter()
            for slot, ids in prompts:
                self.table.write(slot, ids)
            logits = call(self.table)
            start = self.breakdown.add("call", start)
            if not sample:
                return None
            if logits.shape != expected:
                raise GenerationError(f"the step model's logits are {logits.shape}, not {expected}")
            if self._device.is_gpu and isinstance(logits, np.ndarray):
                self._on_host_logits()
            chosen = sample(self._device.adopt(logits), self.table.ids)
            self.table.offer(drawn, chosen.on_device)
            if not self.step_is_queued:
                # The next call needs these ids. Were the loop to wait for them too, it would wake
                # at the same moment and take the GIL.
                chosen.wait()
            self.breakdown.add("sample", start)
            return chosen

        self.breakdown.add("schedule", planned)
        return _finished(run) if self.inline else self.thread.submit(run)


def _finished(run: Callable[[], Chosen | None]) -> Future[Chosen | None]:
    future: Future[Chosen | None] = Future()
    try:
        future.set_result(run())
    except Exception as error:
        future.set_exception(error)
    return future
