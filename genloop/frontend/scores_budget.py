"""Limits the host memory that requests with `prompt_logprobs` may hold.

An entry is one token's log probability at one position, and takes about 150 bytes. A request
reserves all of its own from admission until its last sequence ends.
"""

from collections.abc import Iterable

from genloop.protocol.errors import InvalidRequestError, OverloadedError
from genloop.protocol.messages import Add
from genloop.protocol.scores import MAX_REQUEST_ENTRIES, MAX_TOTAL_ENTRIES


def score_entries(sequences: Iterable[Add]) -> int:
    """What one request must reserve for these, its sequences. Raises if that is too much."""
    entries = sum(
        len(each.prompt) * (each.params.prompt_logprobs + 1)
        for each in sequences
        if each.params.prompt_logprobs is not None
    )
    if entries > MAX_REQUEST_ENTRIES:
        raise InvalidRequestError(
            f"prompt_logprobs would have {entries} entries, which is the prompt's tokens times n "
            f"times (prompt_logprobs + 1); the limit is {MAX_REQUEST_ENTRIES}"
        )
    return entries


def check_scores_fit(wanted: int, reserved: int) -> None:
    if wanted + reserved > MAX_TOTAL_ENTRIES:
        raise OverloadedError(
            f"open requests have reserved {reserved} entries for prompt_logprobs, this one needs "
            f"{wanted}, and the limit is {MAX_TOTAL_ENTRIES}; try again later"
        )
