"""Accepts requests, hands them to the engine as ids, and routes its updates to the senders."""

import itertools
import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from genloop.frontend.admission import Admission, Ticket
from genloop.frontend.logits_budget import logits_bytes
from genloop.frontend.output_state import OutputState
from genloop.frontend.prompt import Prompt, prepare
from genloop.frontend.recording import Recording
from genloop.frontend.scores_budget import score_entries
from genloop.frontend.sender import Sender, Sink, Stream
from genloop.frontend.size import is_large
from genloop.frontend.transcription import TranscriptionState
from genloop.protocol.adapters import adapter_number
from genloop.protocol.errors import (
    GenerationError,
    GenloopError,
    InvalidRequestError,
    UnavailableError,
)
from genloop.protocol.messages import (
    Abort,
    Add,
    BeamRequest,
    EngineHandle,
    EngineOutputs,
    GrammarRequest,
)
from genloop.protocol.profile import StepProfile
from genloop.protocol.request import SAMPLING_RATE, Audio, Request
from genloop.protocol.sampling import SamplingParams
from genloop.protocol.scope import Scope
from genloop.protocol.settings import Settings
from genloop.protocol.step import EncoderInput
from genloop.text.replies.planner import ReplyPlanner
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
        self._tokenizer = tokenizer
        self._planner = ReplyPlanner(
            tokenizer, settings.tool_call_parser, settings.reasoning_parser
        )
        self._capacity = capacity = engine.worker_info.capacity
        self._settings = settings
        self._engine = engine
        self._device_ids = device_ids
        self._lock = threading.Lock()
        self._admission = Admission(capacity.max_streams + settings.max_queue)
        self._streams: dict[int, Stream] = {}
        self._ids = itertools.count(engine.first_sequence_id)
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
                for message, state in self._start(request, ticket, len(streams)):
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

    def _start(
        self, request: Request, ticket: Ticket, first_index: int
    ) -> Iterator[tuple[Add, OutputState]]:
        """The engine's message and the output's state, for each of the request's `n` sequences."""
        self._check_may_start(request, ticket)
        tokenizer = self._tokenizer
        sequence_ids = [next(self._ids) for _ in range(request.options.n)]
        if isinstance(request.prompt, Audio):
            recording = Recording(request, tokenizer, self._capacity)
            message = self._window_message(request, recording, ticket, sequence_ids[0])
            yield message, TranscriptionState(request, recording, first_index, tokenizer)
            return
        prompt = prepare(request, tokenizer, self._planner, self._capacity)
        messages = self._messages(request, prompt, ticket, sequence_ids)
        for index, message in enumerate(messages, first_index):
            ids, reply = prompt.ids, prompt.reply
            yield message, OutputState(request, ids, index, tokenizer, reply, prompt.encoder_ids)

    def _continue(self, stream: Stream) -> None:
        """If a window of the stream's recording has ended, give the engine the next."""
        state = stream.state
        if isinstance(state, TranscriptionState) and state.awaits_window:
            request, ticket = stream.request, stream.ticket
            message = self._window_message(request, state.recording, ticket, stream.sequence_id)
            state.awaits_window = stream.has_had_last_update = False
            self._engine.send([message._replace(is_continuation=True)])

    def _window_message(
        self, request: Request, recording: Recording, ticket: Ticket, sequence_id: int
    ) -> Add:
        window = recording.window()
        prompt = prepare(request, self._tokenizer, self._planner, self._capacity, window)
        return self._messages(request, prompt, ticket, [sequence_id])[0]

    def _check_may_start(self, request: Request, ticket: Ticket) -> None:
        self._check_running()
        if time.perf_counter() - ticket.taken_at > self._settings.queue_timeout:
            raise self._settings.queue_timeout_error()  # It was behind other large requests.
        if request.options.extra_args and not self._engine.worker_info.logits_processors:
            raise InvalidRequestError(
                "extra_args (vllm_xargs) are for logits processors, and this model has none"
            )

    def _messages(
        self, request: Request, prompt: Prompt, ticket: Ticket, sequence_ids: list[int]
    ) -> list[Add]:
        options = request.options
        beams = encoder_input = None
        if options.num_beams > 1:
            beams = BeamRequest(sequence_ids, options.length_penalty, options.early_stopping)
        if self._capacity.has_encoder:
            encoder_input = EncoderInput(next(self._ids), prompt.encoder_ids or [], prompt.features)
        # The worker's own samples are not a beam's tokens, nor are all of them a transcript's.
        has_device_ids = self._device_ids and not (beams or prompt.features)
        structure = prompt.structure
        grammar = GrammarRequest(sequence_ids[0], structure) if structure else None
        first_seed = secrets.randbits(64) if options.seed is None else options.seed
        adapter = adapter_number(options.lora_name, self._capacity.adapters)
        scope = Scope(adapter, options.cache_salt or "")
        messages = []
        for variant, sequence_id in enumerate(sequence_ids):
            params = SamplingParams.from_options(
                options,
                len(prompt.ids),
                seed=(first_seed + variant) % 2**64,
                end_ids=prompt.end_ids,
                bad_sequences=prompt.bad_sequences,
                rules=prompt.rules,
                min_length=prompt.min_length,
                return_logits=request.return_logits,
                return_device_ids=request.return_token_ids and has_device_ids,
                is_probe=request.is_probe or not options.max_tokens,
            )
            messages.append(
                Add(
                    sequence_id,
                    prompt.ids,
                    prompt.max_length,
                    params,
                    grammar,
                    arrived_at=ticket.taken_at,
                    is_probe=request.is_probe,
                    scope=scope,
                    beams=beams,
                    encoder_input=encoder_input,
                )
            )
        return messages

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
