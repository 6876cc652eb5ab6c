"""All that the engine knows of one sequence."""

import time

from genloop.engine.schedule import Sequence
from genloop.protocol.messages import Add
from genloop.protocol.request import FinishReason
from genloop.protocol.step import NewSequence

_TOKENS_PER_AUDIO_WINDOW = 1500


class SequenceState(Sequence):
    """Only the engine's thread touches it."""

    def __init__(self, message: Add) -> None:
        # A sequence that wants no output still draws one token, and drops it.
        self.wants_output = message.max_length > len(message.prompt)
        max_length = max(message.max_length, len(message.prompt) + 1)
        super().__init__(list(message.prompt), max_length, scope=message.scope)
        if message.params.prompt_logprobs is not None:
            self.to_score = len(message.prompt) - 1
        self.reported_scores = 0
        """How many of its scores have gone to the frontend."""
        self.id = message.sequence_id
        self.params = message.params
        self.grammar = message.grammar
        self.encoder_input = source = message.encoder_input
        if source:
            self.encoder_tokens = len(source.ids) or _TOKENS_PER_AUDIO_WINDOW
        self.is_probe = message.is_probe
        self.prompt_length = len(message.prompt)
        self.has_started = message.is_continuation
        """Whether it has ever been in a batch, and so is past the queue's timeout."""
        self.has_ended = False
        self.arrived_at = message.arrived_at
        self.queued_at = self.first_token_at = self.last_token_at = time.perf_counter()
        self._end_ids = frozenset(message.params.end_ids)

    def for_worker(self) -> NewSequence:
        grammar_id = self.grammar.grammar_id if self.grammar else None
        encoder_key = self.encoder_input.key if self.encoder_input else None
        return NewSequence(self.slot, self.tokens.copy(), self.params, grammar_id, encoder_key)

    def cut_at_end(self, new: list[int]) -> tuple[list[int], FinishReason | None]:
        """The new tokens that count, and why they end the sequence if they do.

        The worker goes on past an end id, because it does not wait to be told of one. Stop strings
        are for the frontend to find.
        """
        if not self.wants_output:
            return [], FinishReason.LENGTH
        if not self._end_ids.isdisjoint(new):
            last = next(index for index, token in enumerate(new) if token in self._end_ids)
            return new[: last + 1], self.reason_to_end(new[last], len(self.tokens) + last + 1)
        is_full = len(self.tokens) + len(new) == self.max_length
        return new, FinishReason.LENGTH if is_full else None

    def reason_to_end(self, token: int, length: int) -> FinishReason:
        """For a sequence whose last token this is. An end id that was forced is no natural end."""
        was_forced = self.params.rules and length - 1 in self.params.rules.forced
        is_natural = token in self._end_ids and not was_forced
        return FinishReason.STOP if is_natural else FinishReason.LENGTH
