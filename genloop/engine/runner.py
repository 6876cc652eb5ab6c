"""The critical path: call the step model, sample, and at once call it again."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from genloop.device.base import Device
from genloop.device.tokens import TokenTable
from genloop.engine.breakdown import Breakdown
from genloop.engine.stats import Stats
from genloop.errors import GenerationError
from genloop.sampling.base import Chosen, Draw, Sampler
from genloop.scheduling.plan import Plan
from genloop.steps.base import StepModel

log = logging.getLogger(__name__)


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
        stats: Stats,
        *,
        inline: bool = False,
        step_is_queued: bool = False,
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
        self._step_is_queued = step_is_queued
        self.stats = stats
        self._era = 0
        self.table = thread.submit(
            TokenTable, device, capacity.max_streams, capacity.max_context
        ).result()

    def launch(self, plan: Plan, draws: Sequence[Draw]) -> Future[Chosen | None]:
        start, era = time.perf_counter(), self._era
        prompts = [(sequence.slot, np.array(sequence.tokens, np.int32)) for sequence in plan.seated]
        prepared = _finished(lambda: (self._step.prepare(plan), draws and self._sampler(draws)))
        drawn = [(draw.slot, draw.position, 1) for draw in draws]
        expected = (len(draws), self.capacity.vocabulary)

        def run() -> Chosen | None:
            start = time.perf_counter()
            # Even if the step is void, since its sequences keep their slots.
            for slot, ids in prompts:
                self.table.write(slot, ids)
            call, sample = prepared.result()
            logits = call(self.table) if era == self._era else None
            start = self.breakdown.add("call", start)
            if logits is None or not sample or era != self._era:
                return None
            if logits.shape != expected:
                raise GenerationError(f"the step model's logits are {logits.shape}, not {expected}")
            if self._device.is_gpu and isinstance(logits, np.ndarray):
                self._count_host_logits()
            chosen: Chosen = sample(self._device.adopt(logits), self.table.ids)
            self.table.offer(drawn, chosen.on_device)
            if not self._step_is_queued:
                # The next call needs these ids. Were the loop to wait for them too, it would wake
                # at the same moment and take the GIL.
                chosen.wait()
            self.breakdown.add("sample", start)
            return chosen

        self.breakdown.add("schedule", start)
        return _finished(run) if self.inline else self.thread.submit(run)

    def void_launched(self) -> None:
        """Steps that have been launched make no call and draw no token from now on. One that hangs
        keeps the thread, so that calls never pile up in the server."""
        self._era += 1

    def _count_host_logits(self) -> None:
        self.stats.host_fallbacks += 1
        if self.stats.host_fallbacks == 1:
            log.warning(
                "The step model returned its logits in host memory, so they are copied to the GPU. "
                "The tokens are the same, and slower. Most likely it runs on the CPU; `genloop "
                "doctor --url` says which setting would cure it."
            )


def _finished(work: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future
