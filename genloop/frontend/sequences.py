"""Turns a request into its sequences: a message for the engine, and a state for the output."""

import itertools
import secrets
from collections.abc import Iterator

from genloop.frontend.admission import Ticket
from genloop.frontend.output_state import OutputState
from genloop.frontend.prompt import Prompt, prepare
from genloop.frontend.recording import Recording
from genloop.frontend.transcription import TranscriptionState
from genloop.protocol.adapters import adapter_number
from genloop.protocol.messages import (
    Add,
    BeamRequest,
    EngineHandle,
    GrammarRequest,
)
from genloop.protocol.request import Audio, Request
from genloop.protocol.sampling import SamplingParams
from genloop.protocol.scope import Scope
from genloop.protocol.settings import Settings
from genloop.protocol.step import EncoderInput
from genloop.text.replies.planner import ReplyPlanner
from genloop.text.tokenizer import Tokenizer


class SequenceMaker:
    """Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, engine: EngineHandle, settings: Settings, device_ids: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._planner = ReplyPlanner(
            tokenizer, settings.tool_call_parser, settings.reasoning_parser
        )
        self._capacity = engine.worker_info.capacity
        self._device_ids = device_ids
        self._ids = itertools.count(engine.first_sequence_id)

    def start(
        self, request: Request, ticket: Ticket, first_index: int
    ) -> Iterator[tuple[Add, OutputState]]:
        """The engine's message and the output's state, for each of the request's `n` sequences."""
        tokenizer = self._tokenizer
        sequence_ids = [next(self._ids) for _ in range(request.options.n)]
        if isinstance(request.prompt, Audio):
            recording = Recording(request, tokenizer, self._capacity)
            message = self.window_message(request, recording, ticket, sequence_ids[0])
            yield message, TranscriptionState(request, recording, first_index, tokenizer)
            return
        prompt = prepare(request, tokenizer, self._planner, self._capacity)
        messages = self._messages(request, prompt, ticket, sequence_ids)
        for index, message in enumerate(messages, first_index):
            ids, reply = prompt.ids, prompt.reply
            yield message, OutputState(request, ids, index, tokenizer, reply, prompt.encoder_ids)

    def window_message(
        self, request: Request, recording: Recording, ticket: Ticket, sequence_id: int
    ) -> Add:
        """The message for the window that the recording is at."""
        window = recording.window()
        prompt = prepare(request, self._tokenizer, self._planner, self._capacity, window)
        return self._messages(request, prompt, ticket, [sequence_id])[0]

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
