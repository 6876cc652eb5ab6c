"""One accepted request, from its prompt to its last token."""

import secrets

from genloop.errors import GenloopError, InvalidRequestError
from genloop.limits import Capacity
from genloop.request import FinishReason, Request
from genloop.sampling.base import Draw
from genloop.scheduling.plan import Sequence
from genloop.text.tokenizer import Tokenizer

# No vocabulary averages near this, so a longer text cannot fit and is not worth tokenizing.
_MOST_CHARACTERS_PER_TOKEN = 64


class Generation(Sequence):
    """The loop appends to `tokens` and then sets `ending`. The sender reads them in reverse order,
    so it never sees an ending without the tokens before it, and neither needs a lock."""

    def __init__(self, request: Request, tokenizer: Tokenizer, capacity: Capacity) -> None:
        self._options = options = request.options
        prompt = _prompt_ids(request.prompt, tokenizer, capacity)
        super().__init__(prompt, min(len(prompt) + options.max_tokens, capacity.max_context))
        self.request = request
        self.prompt_length = len(prompt)
        self.ending: FinishReason | GenloopError | None = None
        self.is_watched = request.streaming or bool(options.stop)
        """Whether its text is needed before it ends."""
        _check_ids("stop_token_ids", list(options.stop_token_ids), capacity)
        end_ids = options.stop_token_ids + (() if options.ignore_eos else tokenizer.end_ids)
        # A tokenizer may have added tokens that the model lacks, and a ban on one would stray.
        self._end_ids = frozenset(token for token in end_ids if token < capacity.vocabulary)
        self._seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64

    def draw_at(self, position: int) -> Draw:
        too_early = position - self.prompt_length < self._options.min_tokens
        banned = tuple(self._end_ids) if too_early else ()
        return Draw(self.slot, position, self.prompt_length, self._options, self._seed, banned)

    def finish_reason(self, length: int) -> FinishReason | None:
        """Whether it is over once it has `length` tokens. Stop strings are the sender's part."""
        if self.tokens[length - 1] in self._end_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if length == self.longest else None


def _prompt_ids(prompt: str | list[int], tokenizer: Tokenizer, capacity: Capacity) -> list[int]:
    field = "text_input" if isinstance(prompt, str) else "input_ids"
    most = capacity.max_context - 1
    limit = f"the limit is {most} tokens, to leave one of max_context {most + 1} for the output"
    if isinstance(prompt, str) and len(prompt) > most * _MOST_CHARACTERS_PER_TOKEN:
        raise InvalidRequestError(f"{field} has {len(prompt)} characters; {limit}")
    ids = tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
    if len(ids) > most:
        raise InvalidRequestError(f"{field} has {len(ids)} tokens; {limit}")
    if not ids:
        if tokenizer.start_id is None:
            raise InvalidRequestError(f"{field} is empty, and this model has no start token")
        return [tokenizer.start_id]
    _check_ids(field, ids, capacity)
    return ids


def _check_ids(field: str, ids: list[int], capacity: Capacity) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < capacity.vocabulary:
            raise InvalidRequestError(
                f"{field} holds the token id {token}; ids run from 0 to {capacity.vocabulary - 1}"
            )
