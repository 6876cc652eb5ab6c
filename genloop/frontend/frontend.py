"""Accepts requests, hands them to the engine as ids, and routes its updates to the senders."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from genloop.frontend.admission import Admission, Ticket
from genloop.frontend.logits_budget import logits_bytes
from genloop.frontend.scores_budget import score_entries
from genloop.frontend.sender import Sender, Sink, Stream
from genloop.frontend.sequences import SequenceMaker
from genloop.frontend.size import is_large
from genloop.frontend.transcription import TranscriptionState
from genloop.protocol.errors import (
    GenerationError,
    GenloopError,
    InvalidRequestError,
    UnavailableError,
)
from genloop.protocol.messages import (
    Abort,
    Add,
    EngineHandle,
    EngineOutputs,
)
from genloop.protocol.profile import StepProfile
from genloop.protocol.request import SAMPLING_RATE, Audio, Request
from genloop.protocol.settings import Settings
from genloop.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_UNREAD_UPDATES = 8
"""How many updates may pile up for a stream whose text nobody needs before it ends."""


class Frontend:
    """Its methods may be called from any thread. Each of its `senders` needs a thread to run on."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        engine: EngineHandle,
        settings: Settings,
        profile: StepProfile,
        *,
        sender_count: int = 1,
        device_ids: bool = False,
    ) -> None:
        """With `device_ids`, a request's `token_ids` come from the worker's device memory."""
        self.senders = [Sender(self._on_end, self._continue, profile) for _ in range(sender_count)]
        self.stop_reason = ""
        self._maker = SequenceMaker(tokenizer, engine, settings, device_ids)
        self._capacity = capacity = engine.worker_info.capacity
        self._settings = settings
        self._engine = engine
        self._lock = threading.Lock()
        self._admission = Admission(capacity.max_streams + settings.max_queue)
        self._streams: dict[int, Stream] = {}
        self._tokenizing = ThreadPoolExecutor(1, "genloop-tokenizer")

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return self._admission.is_empty and not any(each.open_count for each in self.senders)

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """Accept all and end `sink` in due course, or raise and leave `sink` untouched.

        Their sequences are numbered from 0, through each request's `n` in turn.
        """
        is_slow = is_large(requests)
        count = sum(request.options.n for request in requests)
        cancel_keys = [request.cancel_key for request in requests if request.cancel_key]
        samples = sum(len(r.prompt.samples) for r in requests if isinstance(r.prompt, Audio))
        with self._lock:
            self._check_running()
            # The places are taken before any work is spent on the requests.
            ticket = self._admission.reserve(
                count, cancel_keys, requests[0].is_probe, samples // SAMPLING_RATE
            )
            if is_slow:
                # On another thread, or other clients' requests and cancellations would wait.
                self._tokenizing.submit(self._open_or_fail, ticket, requests, sink)
                return
        self._open(ticket, requests, sink)

    def cancel(self, key: str) -> None:
        with self._lock:
            for ticket in self._admission.tickets_with(key):
                ticket.cancelled_keys.add(key)
                self._apply_cancellations(ticket)

    def deliver(self, outputs: EngineOutputs) -> None:
        """One thread calls this. First tokens and endings go ahead of other responses."""
        urgent: defaultdict[Sender, list[Stream]] = defaultdict(list)
        routine: defaultdict[Sender, list[Stream]] = defaultdict(list)
        for update in outputs.updates:
            stream = self._streams.get(update.sequence_id)
            if not stream:
                continue  # It has ended here, and the engine is yet to hear of it.
            # This comes first, since the sender clears it when it starts a recording's next window.
            stream.has_had_last_update = bool(update.finish_reason or update.failure)
            stream.updates.append((update, outputs.arrays))
            request = stream.request
            if update.finish_reason or update.failure:
                urgent[stream.sender].append(stream)
            elif update.scores:
                routine[stream.sender].append(stream)
            elif request.streaming:
                (routine if stream.has_had_tokens else urgent)[stream.sender].append(stream)
                stream.has_had_tokens = True
            elif request.may_stop_on_text or len(stream.updates) >= _MAX_UNREAD_UPDATES:
                routine[stream.sender].append(stream)
        for sender in urgent.keys() | routine.keys():
            sender.post(urgent[sender], routine[sender])

    def stop(self, reason: str) -> None:
        """Refuse new requests with this reason, and have each sender's `run` return."""
        with self._lock:
            self.stop_reason = self.stop_reason or reason
        for sender in self.senders:
            sender.stop()

    def close(self) -> None:
        """After `stop`, wait until the requests that were being tokenized have been refused."""
        self._tokenizing.shutdown()

    def _check_running(self) -> None:
        if self.stop_reason:
            raise UnavailableError(self.stop_reason)

    def _open_or_fail(self, ticket: Ticket, requests: Sequence[Request], sink: Sink) -> None:
        try:
            self._open(ticket, requests, sink)
        except BaseException as error:  # A panic in the tokenizer's Rust code is no Exception.
            try:
                sink.fail(as_refusal(error))
            except Exception:
                log.exception("A refusal could not be sent")

    def _open(self, ticket: Ticket, requests: Sequence[Request], sink: Sink) -> None:
        # One sender has all of a request's sequences, since they answer through one sink.
        sender = min(self.senders, key=lambda each: each.open_count)
        streams: list[Stream] = []
        messages: list[Add] = []
        try:
            for request in requests:
                self._check_may_start(request, ticket)
                for message, state in self._maker.start(request, ticket, len(streams)):
                    streams.append(
                        Stream(message.sequence_id, request, ticket, sink, state, sender)
                    )
                    messages.append(message)
            logits_size = logits_bytes(messages, self._capacity.vocabulary)
            entries = score_entries(messages)
            with self._lock:
                self._check_running()
                self._admission.reserve_logits(ticket, logits_size)
                self._admission.reserve_scores(ticket, entries)
                ticket.sequence_ids = [stream.sequence_id for stream in streams]
                self._streams.update(zip(ticket.sequence_ids, streams, strict=True))
                sender.open(streams)
                # Under the lock, so that no Abort can overtake these.
                self._engine.send(messages)
                self._apply_cancellations(ticket)
        except BaseException:
            with self._lock:
                self._admission.give_back(ticket, ticket.places)
            raise

    def _continue(self, stream: Stream) -> None:
        """If a window of the stream's recording has ended, give the engine the next."""
        state = stream.state
        if isinstance(state, TranscriptionState) and state.awaits_window:
            request, ticket = stream.request, stream.ticket
            message = self._maker.window_message(
                request, state.recording, ticket, stream.sequence_id
            )
            state.awaits_window = stream.has_had_last_update = False
            self._engine.send([message._replace(is_continuation=True)])

    def _check_may_start(self, request: Request, ticket: Ticket) -> None:
        self._check_running()
        if time.perf_counter() - ticket.taken_at > self._settings.queue_timeout:
            raise self._settings.queue_timeout_error()  # It was behind other large requests.
        if request.options.extra_args and not self._engine.worker_info.logits_processors:
            raise InvalidRequestError(
                "extra_args (vllm_xargs) are for logits processors, and this model has none"
            )

    def _apply_cancellations(self, ticket: Ticket) -> None:
        for stream in map(self._streams.get, ticket.sequence_ids if ticket.cancelled_keys else ()):
            if stream and stream.request.cancel_key in ticket.cancelled_keys:
                stream.is_cancelled = True
                stream.sender.post([stream])

    def _on_end(self, stream: Stream) -> None:
        with self._lock:
            if self._streams.pop(stream.sequence_id, None):
                self._admission.give_back(stream.ticket, 1)
                # The engine does not know of a stop string, a stop rule or a cancellation.
                if not stream.has_had_last_update:
                    self._engine.send([Abort(stream.sequence_id)])


def as_refusal(error: BaseException) -> GenloopError:
    """What to tell a client whose request could not be started. A surprise is logged too."""
    if isinstance(error, GenloopError):
        return error
    log.error("A request could not be started", exc_info=error)
    return GenerationError(f"the request could not be started: {error!r}")
