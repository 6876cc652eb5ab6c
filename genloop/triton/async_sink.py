"""Hands the frontend's outputs for one request to a coroutine."""

import asyncio
from collections.abc import Callable

from genloop.device.arrays import is_on_gpu, working_on
from genloop.protocol.errors import GenloopError
from genloop.protocol.request import Output


class AsyncSink:
    """A `Sink` whose outputs are awaited on the event loop that made it.

    A sender never waits for the reader, so a slow loop delays nobody else.
    """

    def __init__(self, sequences: int, on_end: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Output | GenloopError | None] = asyncio.Queue()
        self._open_sequences = sequences
        self._on_end = on_end
        self._is_abandoned = False

    async def next_output(self) -> Output | None:
        """None once every sequence has ended. It raises the request's error if it has one."""
        item = await self._queue.get()
        if isinstance(item, GenloopError):
            raise item
        return item

    def abandon(self) -> None:
        """Nobody will read on. The sender notices, and stops what is still running."""
        self._is_abandoned = True

    def send(self, output: Output) -> None:
        if not self._open_sequences:
            return
        if is_on_gpu(output.token_ids):
            # A view would hold on to the engine's buffer for as long as the reader keeps it.
            with working_on(output.token_ids):
                output.token_ids = output.token_ids.copy()
        self._put(output)
        if output.finish_reason:
            self._open_sequences -= 1
            if not self._open_sequences:
                self._on_end(str(output.finish_reason))
                self._put(None)

    def fail(self, error: GenloopError) -> None:
        if self._open_sequences:
            self._open_sequences = 0
            self._on_end(error.kind)
            self._put(error)

    def is_cancelled(self) -> bool:
        return self._is_abandoned or not self._open_sequences

    def _put(self, item: Output | GenloopError | None) -> None:
        if not self._is_abandoned:
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)
