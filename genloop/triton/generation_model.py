"""The decoupled Triton model that clients call: a `Generator` behind the tensors of a dialect."""

import functools
import gc
from typing import Any

import msgspec

from genloop.dialects.inputs import Cancel, Describe, Probe
from genloop.dialects.outputs import Call, Reply
from genloop.dialects.registry import dialect_named
from genloop.frontend.frontend import as_refusal
from genloop.frontend.tokenizing import TokenizingQueue
from genloop.protocol.errors import GenloopError, SetupError
from genloop.protocol.request import FinishReason, Request, Tokenize
from genloop.triton.generator import Generator
from genloop.triton.instance import loading
from genloop.triton.siblings import Siblings
from genloop.triton.sink import StreamSink
from genloop.triton.stream import ResponseStream


class GenerationModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as instance:
            if not instance.decoupled:
                raise SetupError(f"{instance.name} must be decoupled in its config.")
            self._generator = Generator(args)
            self._dialect = dialect_named(self._generator.settings.dialect)
            self._tokenizing = TokenizingQueue()
            self._siblings: Siblings | None = None
            if instance.has_frontend and instance.frontends > 1:
                self._siblings = Siblings(instance, self._generator.cancel)
        # Without this, each full garbage collection would pause to walk all that was imported.
        gc.freeze()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            stream = ResponseStream(request)
            try:
                requested = request.requested_output_names()
                defaults = self._generator.sampling_defaults
                call = self._dialect.decode(
                    stream.inputs, request.parameters(), requested, defaults
                )
                # The inputs lie in shared memory, which a queued request should not hold.
                stream.inputs.clear()
                self._dispatch(call, stream)
            except BaseException as error:  # A panic in the tokenizer's Rust code is no Exception.
                self._refuse(stream, error)

    def is_ready(self) -> bool:
        """Triton calls this from 26.03 on, for the model's ready route. It must not block."""
        return self._generator.is_ready

    def finalize(self) -> None:
        if self._siblings:
            self._siblings.close()
        self._tokenizing.close()
        self._generator.finalize()

    def _refuse(self, stream: ResponseStream, error: BaseException) -> None:
        # This is not inlined in `execute`. A variable there that held the error would make a cycle
        # through its traceback, and keep the inputs in shared memory until the next collection.
        refusal = as_refusal(error)
        self._generator.count_outcome(refusal.kind)
        stream.fail(refusal)

    def _dispatch(self, call: Call, stream: ResponseStream) -> None:
        if isinstance(call.action, list):
            return self._generate(call.action, call.reply, stream)
        sink = StreamSink(stream, call.reply)
        match call.action:
            case Cancel(key):
                (self._siblings.tell if self._siblings else self._generator.cancel)(key)
                sink.answer("", FinishReason.CANCELLED)
            case Describe():
                report = msgspec.json.encode(self._generator.report())
                sink.answer(report.decode(), FinishReason.STOP)
            case Probe():
                self._probe(sink)
            case Tokenize():
                self._tokenizing.submit(functools.partial(self._tokenize, call.action, sink))

    def _generate(self, requests: list[Request], reply: Reply, stream: ResponseStream) -> None:
        sequences = sum(request.options.n for request in requests)
        sink = StreamSink(stream, reply, sequences, self._generator.count_outcome)
        self._generator.submit(requests, sink)
        for key in filter(None, (request.cancel_key for request in requests)):
            if self._siblings and self._siblings.have_cancelled(key):
                self._generator.cancel(key)

    def _tokenize(self, request: Tokenize, sink: StreamSink) -> None:
        try:
            sink.answer(self._generator.tokenize(request), FinishReason.STOP)
        except BaseException as error:  # A panic in the tokenizer's Rust code is no Exception.
            sink.fail(as_refusal(error))

    def _probe(self, sink: StreamSink) -> None:
        """A probe's errors are not counted among the outcomes of requests."""
        try:
            self._generator.probe(sink)
        except GenloopError as error:
            sink.fail(error)
