"""A prompt's logprobs at the gateway: vLLM's `prompt_logprobs`, and the memory that they hold."""

from collections.abc import Sequence
from typing import Any

from genloop.client.question import Inputs
from genloop.protocol.errors import InvalidRequestError, OverloadedError
from genloop.protocol.request import Logprob
from genloop.protocol.scores import MAX_TOTAL_ENTRIES

MAX_REQUEST_ENTRIES = MAX_TOTAL_ENTRIES
"""A request's prompts go to the model together, and a frontend of it takes no more at once."""
MAX_HELD_ENTRIES = 2 * MAX_REQUEST_ENTRIES


class ScoreBudget:
    """Counts the entries in the answers that one gateway process has not finished sending.

    The model's own limit does not cover them, since it forgets a prompt once it has answered it.
    """

    def __init__(self) -> None:
        self._held: dict[object, int] = {}
        self._total = 0

    def hold(self, request: object, scores: Sequence[Logprob | None]) -> None:
        entries = sum(1 + len(score.top) for score in scores if score)
        own = self._held.get(request, 0) + entries
        _check_entries(own)
        if self._total + entries > MAX_HELD_ENTRIES:
            raise OverloadedError(
                f"unsent answers hold {self._total} entries of prompt logprobs, and the limit is "
                f"{MAX_HELD_ENTRIES}; try again later"
            )
        self._held[request] = own
        self._total += entries

    def release(self, request: object) -> None:
        self._total -= self._held.pop(request, 0)


def check_known_size(prompts: list[Inputs], n: int, top: int) -> None:
    """Refuse too many entries at once, as far as the prompts are token ids already."""
    _check_entries(sum(len(prompt.get("input_ids", ())) for prompt in prompts) * n * (top + 1))


def as_prompt_logprobs(scores: Sequence[Logprob | None], top: int) -> list[dict[int, Any] | None]:
    """vLLM's form: for each position, its token and then the `top` likeliest, by id."""
    return [
        {each.token_id: _entry(each) for each in (score, *score.top[:top])}
        if score and score.rank  # An echoed prompt's first token has no rank.
        else None
        for score in scores
    ]


def _entry(token: Logprob) -> dict[str, Any]:
    return {"logprob": token.logprob, "rank": token.rank, "decoded_token": token.text}


def _check_entries(entries: int) -> None:
    if entries > MAX_REQUEST_ENTRIES:
        raise InvalidRequestError(
            f"the prompts' logprobs would have {entries} entries or more, and the limit is "
            f"{MAX_REQUEST_ENTRIES}; send fewer prompts, or ask for fewer of the likeliest tokens"
        )
