"""The worker: it takes plans, runs them in order on a thread of its own, and returns results."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from genloop.device.base import Device
from genloop.device.choice import open_device
from genloop.protocol.errors import Failure, GenloopError, InvalidRequestError
from genloop.protocol.profile import StepProfile
from genloop.protocol.step import MAX_STEPS, StepPlan, StepReply, StepResult, WorkerInfo
from genloop.worker.draft_model import DraftModel
from genloop.worker.executor import PlanExecutor
from genloop.worker.grammar.compiler import Compiler
from genloop.worker.grammar.guide import Grammar
from genloop.worker.grammar.store import GrammarStore
from genloop.worker.processors.loading import NamedProcessor
from genloop.worker.result import PendingResult
from genloop.worker.runners.base import ModelRunner
from genloop.worker.runners.paged import PagedRunner

log = logging.getLogger(__name__)

_MAX_UNREAD = 8
"""An engine leaves at most two results unread."""


def start_worker_thread(gpu: int | None) -> tuple[ThreadPoolExecutor, Device]:
    """The one thread that queues work on a device, and that device.

    ONNX Runtime keeps CUDA graphs by thread, so a session must be opened there too. Other threads
    stay off the device's stream, or they would wait for every step that is queued on it.
    """
    thread = ThreadPoolExecutor(1, "genloop-worker")
    device = thread.submit(open_device, gpu).result()
    device.select()
    return thread, device


class Worker:
    """The same class serves in the step model and in the generation model.

    `execute` hands its plan to the worker's thread, and then waits for whichever result the plan
    asks for. When that is the previous plan's, the device is already busy with this one while the
    reply travels back and the engine makes the next.
    """

    def __init__(
        self,
        runner: ModelRunner,
        device: Device,
        thread: ThreadPoolExecutor,
        compiler: Compiler,
        profile: StepProfile,
        connect_draft: Callable[[], PagedRunner] | None = None,
        clock: Callable[[], float] = time.monotonic,
        processors: Sequence[NamedProcessor] = (),
    ) -> None:
        draft = None
        if connect_draft:
            draft = DraftModel(connect_draft, runner.capacity.vocabulary, clock)
        self.info = WorkerInfo(
            capacity=runner.capacity,
            is_paged=runner.is_paged,
            runs_ahead=device.is_gpu or runner.is_async,
            max_steps=MAX_STEPS if runner.is_async else 1,
            on_gpu=device.is_gpu,
            gives_every_position=runner.gives_every_position,
            logits_processors=tuple(processor.name for processor in processors),
        )
        self._is_async = runner.is_async
        self._device = device
        self._thread = thread
        self._profile = profile
        self._draft = draft
        self._grammars = GrammarStore(compiler)
        starting = thread.submit(PlanExecutor, runner, draft, device, profile, processors)
        self._executor = starting.result()
        self._unread: dict[int, Future[PendingResult | None]] = {}
        self._failure: BaseException | None = None

    def execute(self, plan: StepPlan) -> StepReply:
        start = time.perf_counter()
        if plan.reset:
            self._reset()
        if len(self._unread) >= _MAX_UNREAD or plan.number in self._unread:
            raise InvalidRequestError("earlier plans have results that were never fetched")
        self._grammars.drop(plan.dropped_grammars)
        self._grammars.add(plan.new_grammars)
        if plan.batch or plan.reset or plan.forks or plan.released_slots or plan.new_sequences:
            self._start(plan)
        result = None if plan.fetch is None else self._fetch(plan.fetch)
        return StepReply(
            result=result,
            grammars=self._grammars.take_finished(),
            draft_model=self._draft.poll() if self._draft else None,
            profile=self._profile.take_changes(),
            seconds=time.perf_counter() - start,
        )

    def close(self) -> None:
        """The thread and the compiler belong to the caller."""
        self._reset()
        self._grammars.close()
        self._thread.submit(self._executor.close)

    def _reset(self) -> None:
        self._grammars.clear()
        unread, self._unread = self._unread, {}
        for future in unread.values():
            future.cancel()
        self._thread.submit(self._drop_when_idle, unread)

    def _drop_when_idle(self, unread: object) -> None:
        """Holds `unread` until the kernels that use its memory have ended."""
        self._device.synchronize()
        self._failure = None

    def _start(self, plan: StepPlan) -> None:
        # Looked up now, since a later plan may drop a grammar before the thread gets to this one.
        grammars = {
            sequence.slot: self._grammars[sequence.grammar]
            for sequence in plan.new_sequences
            if sequence.grammar is not None
        }
        future = self._thread.submit(self._run, plan, grammars)
        if plan.batch:
            self._unread[plan.number] = future

    def _run(self, plan: StepPlan, grammars: Mapping[int, Grammar]) -> PendingResult | None:
        """After a failure, later plans would build on a cache that is wrong, so they fail too."""
        if self._failure:
            raise self._failure
        try:
            return self._executor.run(plan, grammars)
        except BaseException as error:
            if not isinstance(error, GenloopError):
                log.exception("A plan could not be run")
            self._failure = error
            raise

    def _fetch(self, number: int) -> StepResult:
        if number not in self._unread:
            raise InvalidRequestError(f"there is no result for the plan {number}")
        future = self._unread.pop(number)
        error = future.exception()
        if error:
            return StepResult(number=number, failure=Failure.of(error))
        pending = future.result()
        assert pending
        result = pending.wait()
        if self._is_async:
            self._profile.merge({"step": result.seconds})
        return result
