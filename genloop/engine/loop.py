"""The step loop: schedule, launch, commit."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, cast

from genloop.engine.generation import Generation
from genloop.engine.prompt import prepare
from genloop.engine.runner import Runner
from genloop.engine.sender import Sender, Sink
from genloop.engine.transcript import Transcript
from genloop.errors import CacheLostError, GenerationError, GenloopError
from genloop.request import FinishReason, Request
from genloop.sampling.base import NO_TOKEN, Chosen, Draw
from genloop.scheduling.plan import NO_SLOT, Span
from genloop.scheduling.scheduler import Scheduler
from genloop.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NOT_FINITE = (
    "the logits hold NaN or infinity, or every token is banned; an fp16 model that overflows needs "
    "--dtype bf16"
)


class _Flight(NamedTuple):
    """A step that has been launched, and whose tokens have not been read."""

    spans: list[Span]
    drawing: list[Generation]
    chosen: Future[Chosen | None]


class Engine:
    """Runs every stream from threads of its own. Its methods may be called from any thread."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        max_queue: int,
        *,
        prefix_cache: bool = False,
        look_ahead: bool = False,
    ) -> None:
        """With `look_ahead`, each step is launched before the last one's tokens are read. A stream
        that draws an end id then costs one needless row, which only a GPU has to spare."""
        self._runner = runner
        self._tokenizer = tokenizer
        self._look_ahead = look_ahead
        self._breakdown = runner.breakdown
        self._scheduler = Scheduler(runner.capacity, prefix_cache)
        self._sender = Sender(
            runner.table.ids,
            runner.breakdown,
            most_open=runner.capacity.max_streams + max_queue,
            on_end=lambda generation: self._between_steps(self._scheduler.release, generation),
        )
        self._inbox: deque[tuple[Callable[[Generation], None], Generation]] = deque()
        self._intake = threading.RLock()
        self._loop = asyncio.new_event_loop()
        self._idle: asyncio.Future[None] | None = None
        self._closing = False
        self._threads = ThreadPoolExecutor(2, "genloop-engine")
        looper = runner.thread if runner.inline else self._threads
        self._running = [
            self._threads.submit(self._sender.run),
            looper.submit(self._loop.run_until_complete, self._run()),
        ]

    @property
    def reused_tokens(self) -> int:
        return self._scheduler.reused_tokens

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """Accept all and end `sink` in due course, or raise and leave `sink` untouched.

        Their sequences are numbered from 0, through each request's `n` in turn.
        """
        generations: list[Generation] = []
        for request in requests:
            prompt = prepare(request, self._tokenizer, self._runner.capacity)
            first, count = len(generations), request.options.n
            generations += [Generation(request, prompt, first + i, i) for i in range(count)]
        transcripts = {each: Transcript(each, self._tokenizer) for each in generations}
        # Locked, or a request cancelled at once could be released before it was added.
        with self._intake:
            self._sender.open(transcripts, sink)
            for generation in generations:
                self._between_steps(self._scheduler.add, generation)

    def cancel(self, key: str) -> None:
        self._sender.cancel(key)

    def close(self) -> None:
        """End the open requests with an error, and wait for the threads."""
        self._sender.stop()
        self._closing = True
        self._wake()
        for running in self._running:
            running.result()
        self._threads.shutdown()
        self._loop.close()

    def _between_steps(self, action: Callable[[Generation], None], generation: Generation) -> None:
        """Have the loop change the scheduler, which no other thread may touch."""
        with self._intake:
            self._inbox.append((action, generation))
            self._wake()

    def _wake(self) -> None:
        # A busy loop looks in its inbox before each plan.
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

    async def _run(self) -> None:
        flight = None
        while not self._closing:
            while self._inbox:
                action, generation = self._inbox.popleft()
                action(generation)
            following = self._launch()
            self._sender.has_way.set()
            if not self._look_ahead:
                flight, following = following, None
            if flight:
                try:
                    await self._land(flight)
                except Exception as error:
                    await _discard(following)
                    self._recover(flight, error)
                    following = None
            elif not following:
                await self._wait_for_work()
            flight = following
        await _discard(flight)

    def _launch(self) -> _Flight | None:
        start = time.perf_counter()
        plan = self._scheduler.plan()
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
            await asyncio.wrap_future(flight.chosen)
        if not (chosen := flight.chosen.result()):
            return
        tokens, start = chosen.tokens(), time.perf_counter()
        if self._runner.step_is_queued:
            # The GPU has one step left, so the next must be queued without a fight for the GIL.
            self._sender.has_way.clear()
        # Before the tokens, since the sender takes a token as proof that its details are there.
        for row, details in chosen.details().items():
            if _is_live(flight.drawing[row]):
                flight.drawing[row].details.append(details)
        news = []
        for generation, token in zip(flight.drawing, tokens, strict=True):
            if not _is_live(generation):
                continue
            if token == NO_TOKEN:
                self._finish(generation, GenerationError(_NOT_FINITE))
            else:
                self._scheduler.commit(generation, token)
                if reason := generation.finish_reason(len(generation.tokens)):
                    self._finish(generation, reason)
            if generation.is_watched or generation.ending:
                news.append(generation)
        self._sender.post(news)
        self._breakdown.add("schedule", start)

    def _recover(self, failed: _Flight, error: Exception) -> None:
        """Fail the step's requests if need be. The others are computed again, since they may have
        counted on what the step was to leave in the cache."""
        if isinstance(error, CacheLostError):
            log.warning("The step model has lost its cache, so every stream is computed again.")
        else:
            trace = None if isinstance(error, GenloopError) else error
            log.error("A step failed: %s", error, exc_info=trace)
            generations = [*filter(_is_live, map(_generation, failed.spans))]
            for generation in generations:
                self._finish(generation, GenerationError(str(error)))
            self._sender.post(generations)
        self._scheduler.start_over()

    def _finish(self, generation: Generation, ending: FinishReason | GenerationError) -> None:
        generation.ending = ending
        self._scheduler.stop(generation)


def _generation(span: Span) -> Generation:
    return cast(Generation, span.sequence)


def _is_live(generation: Generation) -> bool:
    """It may have ended or been cancelled since its step was planned."""
    return not generation.ending and generation.slot != NO_SLOT


async def _discard(flight: _Flight | None) -> None:
    with contextlib.suppress(Exception):
        if flight and (chosen := await asyncio.wrap_future(flight.chosen)):
            chosen.wait()
