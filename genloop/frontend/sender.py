"""A thread that makes text and sends it, while the worker runs the next steps."""

import contextlib
import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from genloop.frontend.admission import Ticket
from genloop.frontend.output_state import OutputState
from genloop.protocol.errors import GenerationError, GenloopError
from genloop.protocol.messages import ResultArrays, Update
from genloop.protocol.profile import StepProfile
from genloop.protocol.request import FinishReason, Output, Request

log = logging.getLogger(__name__)

# Asking whether a client has gone is a round trip to the server. Each stream is asked about this
# often, unless that would take more than this share of the thread's time.
_POLL_SECONDS = 0.02
_POLL_SHARE = 0.03


class Sink(Protocol):
    """Where one request's responses go. One thread calls it, and never for an ended sequence."""

    def send(self, output: Output) -> None:
        """An output that has a finish reason ends its sequence."""

    def fail(self, error: GenloopError) -> None:
        """End one sequence with an error."""

    def is_cancelled(self) -> bool: ...


@dataclass(eq=False, slots=True)
class Stream:
    """One open sequence. Other threads only append to `updates` and set its flags."""

    sequence_id: int
    request: Request
    ticket: Ticket
    sink: Sink
    state: OutputState
    sender: "Sender"
    updates: deque[tuple[Update, ResultArrays]] = field(default_factory=deque)
    is_cancelled: bool = False
    has_had_tokens: bool = False
    has_had_last_update: bool = False


class Sender:
    """Every accepted sequence ends here, exactly once.

    It queues streams and not updates. So when sending falls behind, a stream's waiting tokens leave
    as one response, and the backlog does not grow.
    """

    def __init__(
        self,
        on_end: Callable[[Stream], None],
        on_progress: Callable[[Stream], None],
        profile: StepProfile,
    ) -> None:
        """`on_end` is called just before a stream's last response is sent.

        `on_progress` is called whenever a stream's updates have been read and it is still open.
        """
        self._on_end = on_end
        self._on_progress = on_progress
        self._profile = profile
        self._changed = threading.Condition(threading.Lock())
        # These are ordered sets.
        self._open: OrderedDict[Stream, None] = OrderedDict()
        self._urgent: OrderedDict[Stream, None] = OrderedDict()
        self._routine: OrderedDict[Stream, None] = OrderedDict()
        self._stopping = False

    @property
    def open_count(self) -> int:
        """A stream counts until its last response has been sent."""
        return len(self._open)

    def open(self, streams: Iterable[Stream]) -> None:
        with self._changed:
            if not self._open:
                self._changed.notify()  # Its wait has no timeout while there is nothing to poll.
            self._open.update(dict.fromkeys(streams))

    def post(self, urgent: Iterable[Stream], routine: Iterable[Stream] = ()) -> None:
        """These streams have something to send. The urgent ones go ahead of all others."""
        with self._changed:
            self._urgent.update(dict.fromkeys(urgent))
            self._routine.update(dict.fromkeys(routine))
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()

    def run(self) -> None:
        """Returns after `stop`."""
        next_poll = 0.0
        while not self._stopping:
            stream = self._next_stream(timeout=next_poll - time.monotonic())
            if stream:
                self._serve(stream)
            start = time.monotonic()
            if start >= next_poll and self._open:
                interval = _POLL_SECONDS / len(self._open)
                self._poll_next()
                next_poll = start + max(interval, (time.monotonic() - start) / _POLL_SHARE)

    def fail_open_streams(self, error: GenloopError) -> None:
        """Call it on the sender's thread, once `run` has returned or raised."""
        for stream in list(self._open):
            self._end(stream, error)

    def _next_stream(self, timeout: float) -> Stream | None:
        with self._changed:
            if not (self._urgent or self._routine or self._stopping):
                self._changed.wait(timeout if self._open else None)
            if self._urgent:
                stream, _ = self._urgent.popitem(last=False)
                self._routine.pop(stream, None)
                return stream
            return self._routine.popitem(last=False)[0] if self._routine else None

    def _poll_next(self) -> None:
        """One stream at a time and in turn, so that polling makes no gap in the others' text."""
        with self._changed:
            stream = next(iter(self._open))
            self._open.move_to_end(stream)
        self._serve(stream, only_if_cancelled=True)

    def _serve(self, stream: Stream, only_if_cancelled: bool = False) -> None:
        if stream not in self._open:
            return  # The engine ran ahead of a stop string or a cancellation.
        try:
            if only_if_cancelled:
                if not stream.sink.is_cancelled():
                    return
                stream.is_cancelled = True
            self._send_updates(stream)
        except BaseException as error:  # A panic in the tokenizer's Rust code is no Exception.
            log.exception("A response could not be sent")
            self._end(stream, GenerationError(f"a response could not be sent: {error}"))

    def _send_updates(self, stream: Stream) -> None:
        start, state, failure = time.perf_counter(), stream.state, None
        while stream.updates:
            update, arrays = stream.updates.popleft()
            state.add(update, arrays)
            failure = update.failure
        if stream.is_cancelled:
            state.finish(FinishReason.CANCELLED)
        start = self._profile.add("text", start)
        if state.finish_reason:
            self._end(stream, state.take())
        else:
            if stream.request.streaming and state.has_news:
                stream.sink.send(state.take())
            if state.error:
                self._end(stream, state.error)
            elif failure:
                self._end(stream, failure.as_error())
            else:
                self._on_progress(stream)
        self._profile.add("send", start)

    def _end(self, stream: Stream, last: Output | GenloopError) -> None:
        # First, so that its place in the queue is free before the client can hear and ask again.
        self._on_end(stream)
        try:
            if isinstance(last, GenloopError):
                stream.sink.fail(last)
            else:
                stream.sink.send(last)
        except Exception as error:
            log.exception("A last response could not be sent")
            with contextlib.suppress(Exception):
                stream.sink.fail(GenerationError(f"a response could not be sent: {error}"))
        with self._changed:
            del self._open[stream]
