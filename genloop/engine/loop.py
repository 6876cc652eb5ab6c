"""The step loop: schedule, step, sample, commit."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import cast

import numpy as np

from genloop.device.base import Array, Device
from genloop.device.tokens import TokenTable
from genloop.engine.generation import Generation
from genloop.engine.sender import Sender, Sink
from genloop.engine.transcript import Transcript
from genloop.errors import GenerationError, GenloopError
from genloop.request import FinishReason, Request
from genloop.sampling.base import NO_TOKEN, Sampler
from genloop.scheduling.plan import Plan, Span
from genloop.scheduling.scheduler import Scheduler
from genloop.steps.base import StepModel
from genloop.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NOT_FINITE = "the logits hold NaN or infinity; an fp16 model that overflows needs --dtype bf16"


class Engine:
    """Runs every stream from two threads of its own. Its methods may be called from any thread."""

    def __init__(
        self,
        step: StepModel,
        device: Device,
        sampler: Sampler,
        tokenizer: Tokenizer,
        max_queue: int,
        on_host_logits: Callable[[], None] = lambda: None,
    ) -> None:
        self._step = step
        self._device = device
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._on_host_logits = on_host_logits
        capacity = step.capacity
        self._scheduler = Scheduler(capacity)
        self._table = TokenTable(device, capacity.max_streams, capacity.max_context)
        self._sender = Sender(
            device,
            self._table.ids,
            most_open=capacity.max_streams + max_queue,
            on_end=lambda generation: self._between_steps(self._scheduler.release, generation),
        )
        self._inbox: deque[tuple[Callable[[Generation], None], Generation]] = deque()
        self._intake = threading.RLock()
        self._loop = asyncio.new_event_loop()
        self._idle: asyncio.Future[None] | None = None
        self._closing = False
        self._threads = [
            threading.Thread(target=self._sender.run, name="genloop-sender", daemon=True),
            threading.Thread(target=self._run_loop, name="genloop-loop", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, request: Request, sink: Sink) -> None:
        """Accept a request and end `sink` in due course, or raise and leave `sink` untouched."""
        generation = Generation(request, self._tokenizer, self._step.capacity)
        transcript = Transcript(generation, self._tokenizer)
        # Locked, or a request cancelled at once could be released before it was added.
        with self._intake:
            self._sender.open(generation, transcript, sink)
            self._between_steps(self._scheduler.add, generation)

    def cancel(self, key: str) -> None:
        self._sender.cancel(key)

    def close(self) -> None:
        """End the open requests with an error, and wait for both threads."""
        self._sender.stop()
        self._closing = True
        self._wake()
        for thread in self._threads:
            thread.join()
        self._loop.close()

    def _between_steps(self, action: Callable[[Generation], None], generation: Generation) -> None:
        """Have the loop change the scheduler, which must stand still while a plan is running."""
        with self._intake:
            self._inbox.append((action, generation))
            self._wake()

    def _wake(self) -> None:
        # Only an idle loop is sent a callback. A busy one may not yield for a long time.
        with self._intake:
            if idle := self._idle:
                self._idle = None
                self._loop.call_soon_threadsafe(idle.set_result, None)

    async def _wait_for_work(self) -> None:
        with self._intake:
            if self._inbox or self._closing:
                return
            idle = self._idle = self._loop.create_future()
        await idle

    def _run_loop(self) -> None:
        self._device.activate()
        self._loop.run_until_complete(self._run())

    async def _run(self) -> None:
        while not self._closing:
            while self._inbox:
                action, generation = self._inbox.popleft()
                action(generation)
            plan = self._scheduler.plan()
            if not plan.spans:
                await self._wait_for_work()
                continue
            try:
                await self._advance(plan)
            except Exception as error:
                log.error("A step failed: %s", error, exc_info=not isinstance(error, GenloopError))
                failed = [_generation(span) for span in plan.spans]
                for generation in failed:
                    self._finish(generation, GenerationError(str(error)))
                self._sender.post(failed)

    async def _advance(self, plan: Plan) -> None:
        for sequence in plan.seated:
            self._table.write(sequence.slot, sequence.tokens)
        logits = await self._step(plan, self._table)
        drawing = [_generation(span) for span in plan.spans if span.logits]
        tokens = iter(self._sample(logits, drawing) if drawing else ())
        for span in plan.spans:
            generation = _generation(span)
            if not span.logits:
                self._scheduler.commit(span, [])
            elif (token := next(tokens)) == NO_TOKEN:
                self._finish(generation, GenerationError(_NOT_FINITE))
            else:
                self._scheduler.commit(span, [token])
                if reason := generation.finish_reason(len(generation.tokens)):
                    self._finish(generation, reason)
        self._sender.post(drawing)

    def _sample(self, logits: Array, generations: list[Generation]) -> list[int]:
        expected = (len(generations), self._step.capacity.vocabulary)
        if logits.shape != expected:
            raise GenerationError(f"the step model's logits are {logits.shape}, not {expected}")
        if self._device.is_gpu and isinstance(logits, np.ndarray):
            self._on_host_logits()
        draws = [generation.next_draw() for generation in generations]
        chosen = self._sampler(self._device.adopt(logits), draws, self._table.ids)
        self._table.offer([(draw.slot, draw.position, 1) for draw in draws], chosen.on_device)
        return chosen.tokens

    def _finish(self, generation: Generation, ending: FinishReason | GenerationError) -> None:
        generation.ending = ending
        self._scheduler.stop(generation)


def _generation(span: Span) -> Generation:
    return cast(Generation, span.sequence)
