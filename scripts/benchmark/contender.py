"""The work that every contender is given, and the process that each runs in."""

import contextlib
import multiprocessing
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import numpy as np
from weights import SHAPES, cached_a_token, state_bytes, weight_bytes

from genloop.protocol.limits import Limits
from genloop.protocol.manifest import DeviceKind, Quantization, Target
from genloop.worker.runtime.state import pool_rows

Figures = dict[str, Any]
FAILED = "failed"
"""The key under which a contender's figures list what went wrong."""

_READY_SECONDS = 420
_STOP_SECONDS = 45
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Work:
    shape: str
    device: DeviceKind
    tokens: int
    folder: Path
    vllm_command: str | None = None
    quantization: Quantization | None = None
    only: tuple[int, ...] = ()
    """The numbers of streams, for a contender that is not timed at all of them."""

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def target(self) -> Target:
        half = "bf16" if SHAPES[self.shape].config["torch_dtype"] == "bfloat16" else "fp16"
        return Target(self.device, half if self.on_gpu else "fp32", "python", self.quantization)

    @property
    def batch(self) -> int:
        return 64 if self.on_gpu else 8

    @property
    def levels(self) -> tuple[int, ...]:
        """The numbers of streams that a server is timed at."""
        return self.only or ((1, 8, 64, 256) if self.on_gpu else (1, 8))

    @property
    def patience(self) -> float:
        """The seconds that one figure may take before its contender is taken to hang."""
        return 90 if self.on_gpu else 900

    @property
    def limits(self) -> Limits:
        """No more cache than the work needs, since the contenders share one card."""
        if not self.on_gpu:
            return Limits(max_context=max(128, 2 * self.tokens))
        streams = max(self.levels)
        tokens = streams * -(-2 * self.tokens // 256) * 256
        cache = 2 * tokens * cached_a_token(self.shape)
        states = pool_rows(streams, is_padded=True) * state_bytes(self.shape)
        return Limits(max_streams=streams, cache_memory=cache + states)

    def memory(self, contender: str) -> int:
        """About what it takes. vLLM is given twice the cache, and frontends have CUDA contexts."""
        if not self.on_gpu:
            return 4 * weight_bytes(self.shape) + (1 << 29)
        cache = (self.limits.cache_memory or 0) * (2 if contender == "vllm" else 1)
        return weight_bytes(self.shape) + cache + (5 << 30)

    def prompts(self, count: int) -> Any:
        return np.random.default_rng().integers(256, size=(count, self.tokens))


Stages = Callable[[Work], Iterator[Figures]]
"""Yields once when it is ready, and then figures as it measures them."""


class Contender:
    """One that fails or hangs leaves the figures that it had, and the rest go on."""

    def __init__(self, name: str, stages: Stages, work: Work) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self.work = work
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(stages, work, theirs))
        self._process.start()
        self._started = time.monotonic()
        self._failure: str | None = None
        theirs.close()

    def wait_until_ready(self) -> None:
        self._receive(self._started + _READY_SECONDS - time.monotonic())
        if not self._failure:
            self._note("ready")

    def measure(self) -> Iterator[Figures]:
        if not self._failure:
            with contextlib.suppress(BrokenPipeError):  # If it has died, `_receive` says so.
                self._pipe.send(True)
        while not self._failure:
            figures = self._receive(self.work.patience)
            if figures is None:
                break
            yield figures
        if self._failure:
            yield {FAILED: [self._failure]}
        else:
            self._note("measured")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._pipe.close()
        if error:
            self._process.terminate()
        self._join()

    def _receive(self, seconds: float) -> Figures | None:
        """None if it has no more figures, or has failed."""
        try:
            if self._pipe.poll(max(0, seconds)):
                figures: Figures | None = self._pipe.recv()
                return figures
            self._failure = "it hung"
            self._process.terminate()
        except (EOFError, ConnectionResetError):
            self._failure = "it ended early, with the error that it printed"
        self._note(f"FAILED: {self._failure}")
        self._join()
        return None

    def _join(self) -> None:
        self._process.join(_STOP_SECONDS)
        self._process.kill()
        self._process.join()

    def _note(self, state: str) -> None:
        seconds = time.monotonic() - self._started
        print(f"{seconds:4.0f} s  {self.work.shape} {self.name}: {state}", file=sys.stderr)


def median_seconds(action: Callable[[], object], budget: float, least: int = 3) -> float:
    """Of as many runs as fit in `budget` seconds."""
    times: list[float] = []
    while len(times) < least or sum(times) < budget:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _run(stages: Stages, work: Work, pipe: Connection) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, _unwind)
    running = stages(work)
    try:
        pipe.send(next(running))
        pipe.recv()
        for figures in running:
            pipe.send(figures)
        pipe.send(None)
    except (EOFError, BrokenPipeError):
        pass  # The parent has stopped listening.
    finally:
        running.close()


def _unwind(*_: object) -> None:
    """Exits by an exception, so that the contender's servers are stopped on the way."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit(1)
