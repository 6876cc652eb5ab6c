"""The client for ordinary code."""

import queue
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self, Unpack

import grpc
from tritonclient.grpc import service_pb2_grpc

from genloop.client import exchange
from genloop.client.exchange import Event, Exchange, Prompt, SamplingOptions
from genloop.client.results import Chunk, Completion
from genloop.errors import GenloopError, UnavailableError
from genloop.wire.vllm import DEFAULT_NAME


class Stream:
    """An iterator of chunks. Leaving its `with` block, or dropping it, cancels the generation."""

    def __init__(self, events: "queue.SimpleQueue[Event]", cancel: Callable[[], None]) -> None:
        self._events = events
        self._cancel = weakref.finalize(self, cancel)
        self._ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if self._ended:
            raise StopIteration
        event = self._events.get()
        self._ended = exchange.is_last(event)
        if isinstance(event, GenloopError):
            raise event
        return event

    def cancel(self) -> None:
        """Ask the server to stop, from any thread. Iterating on reaches the last chunk."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client:
    """A connection to a generation model, which threads may share."""

    def __init__(self, url: str = exchange.DEFAULT_URL, *, model: str = DEFAULT_NAME) -> None:
        self._url = url
        self._model = model
        self._channel = grpc.insecure_channel(url, exchange.CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._lock = threading.Lock()
        self._readers: dict[Exchange, threading.Thread] = {}
        self._closed = False

    def generate(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Completion:
        """Continue a text or a list of token ids, and return the whole result."""
        with self._start(prompt, options, streaming=False) as stream:
            return exchange.completion(next(stream))

    def stream(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Stream:
        """Start continuing a text or a list of token ids. A refusal is raised by the iterator."""
        return self._start(prompt, options, streaming=True)

    def close(self) -> None:
        """Cancel what is still running, wait for the server to end it, and disconnect."""
        with self._lock:
            self._closed = True
            readers = dict(self._readers)
        for call in readers:
            call.cancel()
        deadline = time.monotonic() + exchange.CLOSE_SECONDS
        for reader in readers.values():
            reader.join(deadline - time.monotonic())
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, prompt: Prompt, options: Mapping[str, object], streaming: bool) -> Stream:
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        call = Exchange(self._model, prompt, options, streaming, requests.put, events.put)
        with self._lock:
            if self._closed:
                raise UnavailableError("the client is closed")
            responses = self._stub.ModelStreamInfer(iter(requests.get, None))
            # A thread of its own reads to the end, whatever becomes of the caller.
            reader = threading.Thread(target=self._read, args=(call, responses), daemon=True)
            self._readers[call] = reader
            reader.start()
        return Stream(events, call.cancel)

    def _read(self, call: Exchange, responses: Any) -> None:
        with call.reading(self._url):
            for response in responses:
                call.on_response(response)
        with self._lock:
            del self._readers[call]
