"""Sends lanes of requests from several processes, and notes when each response came.

While the clock runs, a process only moves bytes: requests are encoded before, and responses
decoded after. `time.monotonic` is one clock for all processes.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier, Event
from typing import Any, NamedTuple, Self

import grpc

from genloop.bench.target import Target, decode
from genloop.bench.workload import Lane
from genloop.client.exchange import CHANNEL_OPTIONS

_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
_CONNECT_SECONDS = 10

_Received = list[tuple[float, bytes | str]]
"""Each response with its time, or the text of a failure of the call itself."""
_start: Barrier
_stop: Event


class Trace(NamedTuple):
    sent: float
    """When it was due, so that a late client cannot hide a queue."""
    chunks: list[tuple[float, int]]
    """The time and the token count of each response that had tokens."""
    prompt_tokens: int | None
    ended: float
    error: str | None


class Run(NamedTuple):
    traces: list[Trace]
    client_load: float
    """The share of the time that the busiest process's event loop was at work."""


class Load:
    def __init__(self, url: str, processes: int, timeout: float) -> None:
        self._url = url
        self._processes = processes
        self._timeout = timeout
        # Not forked, which gRPC does not survive.
        context = multiprocessing.get_context("spawn")
        self._stop = context.Event()
        shared = (context.Barrier(processes), self._stop)
        self._pool = ProcessPoolExecutor(processes, context, _join, shared)

    def run(self, target: Target, lanes: Sequence[Lane]) -> Run:
        """The lanes must be in the order of their offsets."""
        encoded = [(lane.offset, [*map(target.encode, lane.jobs)]) for lane in lanes]
        count = self._processes
        futures = [
            self._pool.submit(_work, self._url, encoded[first::count], self._timeout)
            for first in range(count)
        ]
        runs = [future.result() for future in futures]
        traces = [trace for run in runs for trace in run.traces]
        jobs = [job for first in range(count) for lane in lanes[first::count] for job in lane.jobs]
        traces = [
            trace._replace(prompt_tokens=len(job.prompt)) if isinstance(job.prompt, list) else trace
            for trace, job in zip(traces, jobs, strict=True)
        ]
        return Run(traces, max(run.client_load for run in runs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Requests in flight are read to their end, since a gRPC cancel can deadlock Triton."""
        self._stop.set()
        self._pool.shutdown()


def _join(start: Barrier, stop: Event) -> None:
    global _start, _stop
    _start, _stop = start, stop
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(url: str, lanes: list[tuple[float, list[bytes]]], timeout: float) -> Run:
    return asyncio.run(_drive(url, lanes, timeout))


async def _drive(url: str, lanes: list[tuple[float, list[bytes]]], patience: float) -> Run:
    async def follow(due: float, requests: list[bytes]) -> list[tuple[float, _Received]]:
        results = []
        for request in requests:
            if not _stop.is_set():
                results.append((due, await _exchange(method, request, patience)))
                due = time.monotonic()
        return results

    async with grpc.aio.insecure_channel(url, CHANNEL_OPTIONS) as channel:
        method = channel.stream_stream(_METHOD)
        with contextlib.suppress(TimeoutError):  # Each request will say what is wrong.
            await asyncio.wait_for(channel.channel_ready(), _CONNECT_SECONDS)
        _start.wait()
        origin, busy = time.monotonic(), time.thread_time()
        tasks = []
        for offset, requests in lanes:
            if (wait := origin + offset - time.monotonic()) > 0:
                await asyncio.to_thread(_stop.wait, wait)
            tasks.append(asyncio.create_task(follow(origin + offset, requests)))
        results = await asyncio.gather(*tasks)
        load = (time.thread_time() - busy) / (time.monotonic() - origin) if lanes else 0
    _start.wait()  # Decoding would take a core from the processes that are still timing.
    return Run([_trace(*result) for lane in results for result in lane], load)


async def _exchange(method: Any, request: bytes, patience: float) -> _Received:
    received: _Received = []
    try:
        async for data in method(iter([request]), timeout=patience):
            received.append((time.monotonic(), data))
    except grpc.RpcError as error:
        received.append((time.monotonic(), f"{error.code().name}: {error.details()}"))
    return received


def _trace(sent: float, received: _Received) -> Trace:
    chunks, prompt_tokens, error = [], None, None
    for moment, data in received:
        if isinstance(data, str):
            error = error or data
            continue
        reply = decode(data)
        error, prompt_tokens = error or reply.error, reply.prompt_tokens or prompt_tokens
        if reply.tokens:
            chunks.append((moment, reply.tokens))
    error = error or (None if chunks else "the stream ended without a token")
    return Trace(sent, chunks, prompt_tokens, received[-1][0] if received else sent, error)
