"""Sends lanes of requests from several processes, and notes when each response came.

While the clock runs, a process only moves bytes: requests are encoded before, and responses
decoded after. `time.monotonic` is one clock for all processes.
"""

import asyncio
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier, Event
from typing import Any, NamedTuple, Self

from genloop.bench import grpc_transport
from genloop.bench.openai_target import OpenAITarget
from genloop.bench.target import Target
from genloop.bench.trace import Received, Trace
from genloop.bench.workload import Lane
from genloop.client.exchange import is_http

_EncodedLanes = list[tuple[float, list[Any]]]
"""Each lane's offset, and its requests as the transport takes them."""

_start: Barrier
_stop: Event


class Run(NamedTuple):
    traces: list[Trace]
    client_load: float
    """The share of the time that the busiest process's event loop was at work."""


class Load:
    def __init__(self, url: str, processes: int, timeout: float) -> None:
        """`url` is Triton's gRPC address, or the base URL of OpenAI's routes."""
        self._url = url
        self._processes = processes
        self._timeout = timeout
        # Not forked, which gRPC does not survive.
        context = multiprocessing.get_context("spawn")
        self._stop = context.Event()
        shared = (context.Barrier(processes), self._stop)
        self._pool = ProcessPoolExecutor(processes, context, _join, shared)

    def run(self, target: Target | OpenAITarget, lanes: Sequence[Lane]) -> Run:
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


def _work(url: str, lanes: _EncodedLanes, timeout: float) -> Run:
    return asyncio.run(_drive(url, lanes, timeout))


async def _drive(url: str, lanes: _EncodedLanes, patience: float) -> Run:
    async def follow(due: float, requests: list[Any]) -> list[tuple[float, Received]]:
        results = []
        for request in requests:
            if not _stop.is_set():
                results.append((due, await send(request)))
                due = time.monotonic()
        return results

    transport = _transport(url)
    # The lanes that begin at once are connected before the clock starts.
    streams = max(1, sum(offset == 0 for offset, _ in lanes))
    async with transport.connect(url, streams, patience) as send:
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
    return Run([transport.decode(*result) for lane in results for result in lane], load)


def _transport(url: str) -> Any:
    """The module with the `connect` and the `decode` for this kind of server."""
    if not is_http(url):
        return grpc_transport
    # Imported here, because aiohttp is optional.
    from genloop.bench import http_transport

    return http_transport
