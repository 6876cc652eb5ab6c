"""The step loop: schedule, launch, commit."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, cast

from genloop.engine.generation import Generation
from genloop.engine.runner import Runner
from genloop.engine.sender import Sender
from genloop.errors import (
    CacheLostError,
    GenerationError,
    GenloopError,
    OverloadedError,
    UnavailableError,
)
from genloop.limits import DEFAULT_MAX_QUEUE, DEFAULT_QUEUE_TIMEOUT, DEFAULT_STEP_TIMEOUT
from genloop.request import FinishReason
from genloop.sampling.base import NO_TOKEN, Chosen, Draw
from genloop.scheduling.plan import NO_SLOT, Span
from genloop.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

_NOT_FINITE = (
    "the logits hold NaN or infinity, or every token is banned; an fp16 model that overflows needs "
    "--dtype bf16"
)


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_queue: int = DEFAULT_MAX_QUEUE
    queue_timeout: float = DEFAULT_QUEUE_TIMEOUT
    step_timeout: float = DEFAULT_STEP_TIMEOUT
    prefix_cache: bool = False
    look_ahead: bool = False
    """Launch each step before the last one's tokens are read. A stream that draws an end id then
    costs one needless row, which only a GPU has to spare."""


class _Flight(NamedTuple):
    """A step that has been launched, and whose tokens have not been read."""

    spans: list[Span]
    drawing: list[Generation]
    chosen: Future[Chosen | None]


class Loop:
    """`run` takes a thread. The other public methods may be called from any."""

    def __init__(self, runner: Runner, sender: Sender, policy: Policy) -> None:
        self._runner = runner
        self._sender = sender
        self._policy = policy
        self._breakdown = runner.breakdown
        self._stats = runner.stats
        self._scheduler = Scheduler(runner.capacity, policy.prefix_cache)
        # How other threads change the scheduler, which they may not touch.
        self._inbox: deque[tuple[Callable[[Generation], None], Generation]] = deque()
        self.inbox_lock = threading.RLock()
        self.last_progress = -math.inf
        self._probes: set[Generation] = set()
        self._events = asyncio.new_event_loop()
        self._idle: asyncio.Future[None] | None = None
        self._stopping = False

    def run(self) -> None:
        with contextlib.closing(self._events):
            self._events.run_until_complete(self._run())

    def add(self, generations: Iterable[Generation]) -> None:
        self._inbox.extend([(self._add, generation) for generation in generations])
        self._wake()

    def release(self, generation: Generation) -> None:
        with self.inbox_lock:
            self._inbox.append((self._release, generation))
            self._wake()

    def stop(self) -> None:
        self._stopping = True
        self._wake()

    def _add(self, generation: Generation) -> None:
        self._scheduler.add(generation)
        if generation.request.is_probe:
            self._probes.add(generation)

    def _release(self, generation: Generation) -> None:
        self._scheduler.release(generation)
        self._probes.discard(generation)
        if (later := len(generation.tokens) - generation.prompt_length - 1) > 0:
            self._stats.token_seconds.append((generation.last_at - generation.first_at) / later)

    def _wake(self) -> None:
        # A busy loop looks in its inbox before each plan.
        with self.inbox_lock:
            if idle := self._idle:
                self._idle = None
                self._events.call_soon_threadsafe(idle.set_result, None)

    async def _wait_for_work(self) -> None:
        with self.inbox_lock:
            if self._inbox or self._stopping:
                return
            idle = self._idle = self._events.create_future()
        await idle

    async def _run(self) -> None:
        flight = None
        while not self._stopping:
            while self._inbox:
                action, generation = self._inbox.popleft()
                action(generation)
            self._turn_away_the_stale()
            following = self._launch()
            if not self._policy.look_ahead:
                flight, following = following, None
            if flight:
                try:
                    await self._land(flight)
                except Exception as error:
                    self._abandon(following)
                    self._recover(flight, error)
                    following = None
            elif not following:
                await self._wait_for_work()
            flight = following
        self._abandon(flight)

    def _turn_away_the_stale(self) -> None:
        stale, limit = [], self._policy.queue_timeout
        for generation in cast("deque[Generation]", self._scheduler.waiting):
            if generation.slot == NO_SLOT and not generation.request.is_probe:
                if time.perf_counter() - generation.queued_at < limit:
                    break
                stale.append(generation)
        if stale:
            message = f"the request has waited for {limit:g} s (queue_timeout); try again later"
            self._fail(stale, OverloadedError(message))

    def _launch(self) -> _Flight | None:
        start, scheduler, stats = time.perf_counter(), self._scheduler, self._stats
        plan = scheduler.plan()
        stats.reused_tokens += plan.reused_tokens
        stats.preemptions += plan.preemptions
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.cache_share = 1 - scheduler.blocks.free / self._runner.capacity.blocks
        if not plan.spans:
            return None
        drawing = [(_generation(s), s.start + s.tokens) for s in plan.spans if s.logits]
        draws = [Draw(g.slot, position, g.recipe) for g, position in drawing]
        self._breakdown.steps += 1
        self._breakdown.add("schedule", start)
        chosen = self._runner.launch(plan, draws)
        return _Flight(plan.spans, [generation for generation, _ in drawing], chosen)

    async def _land(self, flight: _Flight) -> None:
        if not flight.chosen.done():
            await self._wait_in_time(flight.chosen)
        if not (chosen := flight.chosen.result()):
            return self._note_progress()  # A long prompt can go on for minutes without a token.
        tokens, start = chosen.tokens(), time.perf_counter()
        # Before the tokens, since the sender takes a token as proof that its details are there.
        for row, details in chosen.details().items():
            if _is_live(flight.drawing[row]):
                flight.drawing[row].details.append(details)
        news = []
        for generation, token in zip(flight.drawing, tokens, strict=True):
            if _is_live(generation):
                self._commit(generation, token, start)
                if generation.is_watched or generation.ending:
                    news.append(generation)
        self._sender.post(news)
        if max(tokens) != NO_TOKEN:
            self._note_progress()
        self._breakdown.add("schedule", start)

    def _note_progress(self) -> None:
        self.last_progress = time.perf_counter()
        if self._probes:
            self._sender.dismiss([probe for probe in self._probes if not probe.ending])

    async def _wait_in_time(self, step: Future[Chosen | None]) -> None:
        limit, waiting = self._policy.step_timeout, asyncio.wrap_future(step)
        # Not `asyncio.timeout`, which would cancel a step that has prompts yet to write.
        if not (await asyncio.wait([waiting], timeout=limit))[0]:
            waiting.add_done_callback(asyncio.Future.exception)
            raise GenerationError(f"a step did not end within {limit:g} s (step_timeout)")
        waiting.result()

    def _commit(self, generation: Generation, token: int, now: float) -> None:
        if token == NO_TOKEN:
            return self._finish(generation, GenerationError(_NOT_FINITE))
        self._scheduler.commit(generation, token)
        length, stats, generation.last_at = len(generation.tokens), self._stats, now
        if not generation.request.is_probe:
            stats.output_tokens += 1
            if length == generation.prompt_length + 1:
                generation.first_at = now
                stats.prompt_tokens += generation.prompt_length
                stats.first_token_seconds.append(now - generation.arrived_at)
        if reason := generation.finish_reason(length):
            self._finish(generation, reason)

    def _abandon(self, flight: _Flight | None) -> None:
        self._runner.void_launched()
        with contextlib.suppress(Exception):
            if flight and flight.chosen.done() and (chosen := flight.chosen.result()):
                chosen.wait()  # A kernel may still be reading its pinned memory.

    def _recover(self, failed: _Flight, error: Exception) -> None:
        """Fail the step's requests if need be. The others are computed again, since they may have
        counted on what the step was to leave in the cache."""
        if isinstance(error, CacheLostError):
            log.warning("The step model has lost its cache, so every stream is computed again.")
        else:
            trace = None if isinstance(error, GenloopError) else error
            log.error("A step failed: %s", error, exc_info=trace)
            kind = UnavailableError if isinstance(error, UnavailableError) else GenerationError
            self._fail([*filter(_is_live, map(_generation, failed.spans))], kind(str(error)))
        self._scheduler.start_over()

    def _fail(self, generations: list[Generation], error: GenloopError) -> None:
        for generation in generations:
            self._finish(generation, error)
        self._sender.post(generations)

    def _finish(self, generation: Generation, ending: FinishReason | GenloopError) -> None:
        generation.ending = ending
        self._scheduler.stop(generation)


def _generation(span: Span) -> Generation:
    return cast(Generation, span.sequence)


def _is_live(generation: Generation) -> bool:
    """It may have ended or been cancelled since its step was planned."""
    return not generation.ending and generation.slot != NO_SLOT
