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
from genloop.client.chat import ChatOptions, ChatQuestion
from genloop.client.exchange import CLOSE_SECONDS, Event, Exchange, Model
from genloop.client.question import (
    Messages,
    Prompt,
    Question,
    SamplingOptions,
    completion,
    prompt_input,
)
from genloop.client.results import Chunk, Completion
from genloop.client.speech import Recording, SpeechOptions, SpeechQuestion
from genloop.dialects.registry import DEFAULT_NAME
from genloop.protocol.errors import UnavailableError


class Stream:
    """An iterator of chunks. Leaving its `with` block, or dropping it, cancels the generation."""

    def __init__(self, events: "queue.SimpleQueue[Event]", cancel: Callable[[], None]) -> None:
        self._events = events
        self._cancel = weakref.finalize(self, cancel)
        self._ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        event = None if self._ended else self._events.get()
        if not isinstance(event, Chunk):
            self._ended = True
            raise event or StopIteration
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

    def __init__(
        self, url: str = exchange.DEFAULT_URL, *, model: str = DEFAULT_NAME, token_ids: bool = True
    ) -> None:
        """Without `token_ids`, results have none, which spares a server on a GPU a device copy."""
        self._model = Model(url, model)
        self._with_ids = token_ids
        self._channel = grpc.insecure_channel(url, exchange.CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._lock = threading.Lock()
        self._readers: dict[Exchange, threading.Thread] = {}
        self._closed = False

    def generate(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Completion:
        """Continue a text or a list of token ids, and return the whole result."""
        with self._start(self._question(prompt, options, streaming=False)) as stream:
            return completion(list(stream))

    def stream(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Stream:
        """Start continuing a text or a list of token ids. A refusal is raised by the iterator."""
        return self._start(self._question(prompt, options, streaming=True))

    def chat(
        self,
        messages: Messages,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Answer a conversation. Without `max_tokens`, the answer runs to its end."""
        question = ChatQuestion(messages, chat_template_kwargs, options, False, self._with_ids)
        with self._start(question) as stream:
            return completion(list(stream))

    def stream_chat(
        self,
        messages: Messages,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        question = ChatQuestion(messages, chat_template_kwargs, options, True, self._with_ids)
        return self._start(question)

    def transcribe(self, audio: Recording, **options: Unpack[SpeechOptions]) -> Completion:
        """Write down a recording: a file's path, a file's bytes, or samples at 16 kHz."""
        with self._start_speech(audio, options, streaming=False) as stream:
            return completion(list(stream))

    def stream_transcribe(self, audio: Recording, **options: Unpack[SpeechOptions]) -> Stream:
        """Decode a recording, and start writing it down."""
        return self._start_speech(audio, options, streaming=True)

    def close(self) -> None:
        """Cancel what is still running, wait for the server to end it, and disconnect."""
        with self._lock:
            self._closed = True
            readers = dict(self._readers)
        for call in readers:
            call.cancel()
        deadline = time.monotonic() + CLOSE_SECONDS
        for reader in readers.values():
            reader.join(deadline - time.monotonic())
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _question(self, prompt: Prompt, options: Mapping[str, object], streaming: bool) -> Question:
        return Question(prompt_input(prompt), options, streaming, self._with_ids)

    def _start_speech(
        self, audio: Recording, options: Mapping[str, object], streaming: bool
    ) -> Stream:
        question = SpeechQuestion(options, streaming, self._with_ids)
        question.load(audio)
        return self._start(question)

    def _start(self, question: Question) -> Stream:
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        call = Exchange(self._model, question, requests.put, events.put)
        with self._lock:
            if self._closed:
                raise UnavailableError("the client is closed")
            # A thread of its own reads to the end, whatever becomes of the caller.
            reader = threading.Thread(target=self._read, args=(call, requests), daemon=True)
            self._readers[call] = reader
            reader.start()
        return Stream(events, call.cancel)

    def _read(self, call: Exchange, requests: "queue.SimpleQueue[Any]") -> None:
        model, ask = self._model, self._stub.ModelConfig
        with call.reading():
            call.begin(*model.signatures or model.learn(ask(model.config_request, CLOSE_SECONDS)))
            for response in self._stub.ModelStreamInfer(iter(requests.get, None)):
                call.on_response(response)
        with self._lock:
            del self._readers[call]
