"""Runs generations over one asyncio gRPC channel. `AsyncClient` and the gateway are built on it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from tritonclient.grpc import service_pb2_grpc

from genloop.client.exchange import CHANNEL_OPTIONS, CLOSE_SECONDS, Event, Exchange, Model
from genloop.client.question import Question
from genloop.protocol.errors import UnavailableError


class AsyncChannel:
    def __init__(self, url: str, model: str, ends_early: bool = False) -> None:
        """`ends_early` is passed on to each `Exchange`."""
        self._ends_early = ends_early
        self._model = Model(url, model)
        self._readers: dict[asyncio.Task[None], Exchange] = {}
        self._channel: Any = None
        self._closed = False

    def start(
        self,
        question: Question,
        deliver: Callable[[Event], None],
        prepare: Callable[[], None] | None = None,
    ) -> Callable[[], None]:
        """Start a generation, whose events go to `deliver`. Returns a function that cancels it.

        `prepare` is slow work that completes the question. It runs first, on a thread.
        """
        if self._closed:
            raise UnavailableError("the client is closed")
        loop = asyncio.get_running_loop()
        if not self._channel:
            # Not before, because a channel belongs to the loop that is running when it is made.
            self._channel = grpc.aio.insecure_channel(self._model.url, CHANNEL_OPTIONS)
            self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        requests: asyncio.Queue[Any] = asyncio.Queue()
        call = Exchange(self._model, question, requests.put_nowait, deliver, self._ends_early)
        # A task of its own reads to the end: cancelling a task that is in a read cancels the RPC.
        reader = loop.create_task(self._read(call, requests, prepare))
        self._readers[reader] = call
        reader.add_done_callback(self._readers.pop)

        def cancel() -> None:
            # The garbage collector may call this from any thread, and after the loop has closed.
            if not reader.done() and not loop.is_closed():
                loop.call_soon_threadsafe(call.cancel)

        return cancel

    async def close(self) -> None:
        """Cancel what is still running, wait for the server to end it, and disconnect."""
        self._closed = True
        for call in self._readers.values():
            call.cancel()
        if self._readers:
            await asyncio.wait(self._readers, timeout=CLOSE_SECONDS)
        if self._channel:
            await self._channel.close()

    async def _read(
        self, call: Exchange, requests: "asyncio.Queue[Any]", prepare: Callable[[], None] | None
    ) -> None:
        async def outgoing() -> AsyncIterator[Any]:
            while request := await requests.get():
                yield request

        model, ask = self._model, self._stub.ModelConfig
        with call.reading():
            if prepare:
                await asyncio.to_thread(prepare)
            signatures = model.signatures or model.learn(
                await ask(model.config_request, timeout=CLOSE_SECONDS)
            )
            call.begin(*signatures)
            async for response in self._stub.ModelStreamInfer(outgoing()):
                call.on_response(response)
