"""Turns a sequence's updates into outputs: text, stops, ids and log probabilities."""

from typing import Any

import numpy as np

from genloop.device.base import Array
from genloop.frontend.device_ids import DeviceIds, IdWindow
from genloop.frontend.reply_text import ReplyText
from genloop.frontend.stop_rules import StopRules
from genloop.protocol.errors import GenerationError
from genloop.protocol.messages import ResultArrays, TokenDetails, Update
from genloop.protocol.request import FinishReason, Logprob, Output, Request
from genloop.protocol.sampling import TokenLogprobs
from genloop.protocol.scores import unpack_scores
from genloop.text.detokenizer import Detokenizer
from genloop.text.replies.plan import ReplyPlan
from genloop.text.stops import StopMatcher
from genloop.text.tokenizer import Tokenizer


class OutputState:
    """One sequence's output so far. It is the same however the tokens are spread over updates."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        index: int,
        tokenizer: Tokenizer,
        plan: ReplyPlan | None = None,
        encoder_ids: list[int] | None = None,
    ) -> None:
        """`index` tells apart the sequences that answer through one sink.

        With `encoder_ids`, those are what the client gave, and `prompt` is the decoder's.
        """
        options = request.options
        skip_special = options.skip_special_tokens
        self.finish_reason: FinishReason | None = None
        self.error: GenerationError | None = None
        """Set if a stop rule has raised. The token that it was asked about is dropped."""
        self._options = options
        self._rules = StopRules(request.stop_rules) if request.stop_rules else None
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special)
        skipped = tokenizer.special_texts if skip_special else None
        self._reply = ReplyText(request.reply, plan) if request.reply else None
        self._markers = plan.markers if plan else None
        spelling = None
        if plan and options.stop:
            spelling = plan.markers.in_text
            kept = plan.markers.ids
            skipped = {token: text for token, text in (skipped or {}).items() if text not in kept}
        includes_stop = options.include_stop_str_in_output
        self._stops = StopMatcher(options.stop, includes_stop, skipped, spelling)
        self._prompt_length = len(prompt)
        self._input_length = len(encoder_ids or prompt)
        self._length = len(prompt)
        self._unsearched_length = len(prompt) + options.min_tokens
        """Up to this length, neither a stop string nor a stop rule ends the sequence."""
        self._cumulative_logprob = 0.0
        self._cached_tokens = 0
        self._unscored = iter(prompt)
        # The rest is what the next output will carry.
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprobs] = []
        self._logits: list[Array] = []
        self._device_ids: DeviceIds | None = None
        self._prompt_logprobs: list[Logprob | None] = []
        self._first_prompt_token: Logprob | None = None
        if options.prompt_logprobs is not None:
            self._prompt_logprobs.append(None)
            self._first_prompt_token = self._logprob(next(self._unscored), 0.0, 0)
        if request.echo_prompt:
            given, ids = request.prompt, encoder_ids or prompt
            echo = given if isinstance(given, str) else tokenizer.decode(ids, skip_special)
            self._pieces.append(echo)

    @property
    def has_news(self) -> bool:
        return bool(self._tokens or self._prompt_logprobs)

    def add(self, update: Update, arrays: ResultArrays) -> None:
        """Tokens that come after a stop string or a stop rule's end are dropped."""
        if self.finish_reason or self.error:
            return
        _, tokens, reason, _, details, cached_tokens, scores = update
        self._cached_tokens += cached_tokens
        if scores:
            self._add_scores(scores)
        length_before = self._length
        ends_with_end_id = reason is FinishReason.STOP and bool(tokens)  # A probe may have none.
        hides_last = ends_with_end_id and not self._shows_end_token(tokens[-1])
        shown = tokens[:-1] if hides_last else tokens
        if self._options.stop or self._rules or self._markers:
            self._search(shown)
        else:
            self._emit("".join(map(self._detokenizer.push, shown)))
            self._length += len(shown)
        if reason and not (self.finish_reason or self.error):
            self._length += hides_last
            self.finish(reason)
        count = self._length - length_before
        self._tokens += tokens[:count]
        if details:
            self._add_details(details, arrays, length_before, count)

    def finish(self, reason: FinishReason) -> None:
        """End here unless it has ended already, and release the text that was held back."""
        if not self.finish_reason:
            self.finish_reason = reason
            self._append(self._detokenizer.flush())
            self._emit(self._stops.held)

    def take(self) -> Output:
        """All that has been added since the last call."""
        tokens, self._tokens = self._tokens, []
        ids: Any
        if self._device_ids and tokens:
            ids = self._device_ids.take(self._length)
        else:
            ids = np.array(tokens, np.int32)
        if self._reply and self.finish_reason:
            self._pieces.append(self._reply.finish(self.finish_reason, self._stops.found))
            self._reply = None
        text = "".join(self._pieces)
        self._pieces.clear()
        output = Output(text, ids, self._input_length, self.finish_reason, self._index)
        if self._logprobs:
            output.logprobs = [*map(self._chosen_logprob, tokens, self._logprobs)]
            self._logprobs.clear()
        if self._logits:
            output.logits, self._logits = self._logits, []
        if self._prompt_logprobs:
            output.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, []
            output.first_prompt_token, self._first_prompt_token = self._first_prompt_token, None
        output.cumulative_logprob = self._cumulative_logprob
        output.num_cached_tokens = self._cached_tokens
        return output

    def _add_scores(self, packed: bytes) -> None:
        for logprobs in unpack_scores(packed, self._options.prompt_logprobs or 0):
            self._prompt_logprobs.append(self._chosen_logprob(next(self._unscored), logprobs))

    def _add_details(
        self, details: TokenDetails, arrays: ResultArrays, length_before: int, count: int
    ) -> None:
        for logprobs in details.logprobs[:count]:
            self._logprobs.append(logprobs)
            self._cumulative_logprob += logprobs.logprob
        # Copies, because a view would hold on to other sequences' rows and to Triton's buffer.
        self._logits += [arrays.logits[row].copy() for row in details.logit_rows[:count]]
        if details.id_row:
            self._device_ids = self._device_ids or DeviceIds(self._prompt_length)
            self._device_ids.update(IdWindow(arrays.device_ids, *details.id_row), length_before)

    def _chosen_logprob(self, token: int, logprobs: TokenLogprobs) -> Logprob:
        ranked = enumerate(logprobs.top, 1)
        top = tuple(self._logprob(other, logprob, rank) for rank, (other, logprob) in ranked)
        return self._logprob(token, logprobs.logprob, logprobs.rank, top)

    def _logprob(
        self, token: int, logprob: float, rank: int, top: tuple[Logprob, ...] = ()
    ) -> Logprob:
        text, own_bytes = self._tokenizer.text_of(token), self._tokenizer.partial_bytes(token)
        return Logprob(token, text, logprob, rank, top, own_bytes)

    def _search(self, tokens: list[int]) -> None:
        """Read the tokens up to the one at which a stop string, a rule or the reply ends."""
        for token in tokens:
            piece = self._detokenizer.push(token)
            try:
                is_last = self._rules_stop_at(token, piece)
            except GenerationError as error:
                self.error = error
                return
            self._length += 1
            if self._markers:
                piece = self._markers.in_piece(token, piece)
            self._append(piece, self._stops.stand_ins.get(token, ""))
            if is_last or (self._reply and self._reply.has_ended):
                self.finish(FinishReason.STOP)
            if self.finish_reason:
                return

    def _rules_stop_at(self, token: int, piece: str) -> bool:
        if not self._rules:
            return False
        self._rules.push(token, piece)
        return self._length >= self._unsearched_length and self._rules.should_stop()

    def _append(self, piece: str, stand_in: str = "") -> None:
        if self._length <= self._unsearched_length:
            self._emit(piece)
            return
        self._emit(self._stops.push(piece + stand_in))
        if self._stops.stopped:
            self.finish_reason = FinishReason.STOP

    def _emit(self, text: str) -> None:
        self._pieces.append(self._reply.push(text) if self._reply else text)

    def _shows_end_token(self, token: int) -> bool:
        return self._options.include_stop_str_in_output and token in self._options.stop_token_ids
