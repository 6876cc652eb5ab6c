"""The log probabilities of a prompt's own tokens, as they travel from the worker to a frontend.

A prompt has thousands of them, so they are packed as bytes, which the engine passes on unread.
"""

from typing import Any

import numpy as np

from genloop.protocol.sampling import TokenLogprobs

# An entry is one token's log probability at one position.
MAX_REQUEST_ENTRIES = 1 << 19
MAX_TOTAL_ENTRIES = 1 << 21


def score_dtype(top: int) -> np.dtype[np.void]:
    """One token's record, with the `top` likeliest tokens at its position."""
    fields: list[Any] = [
        ("logprob", np.float32),
        ("rank", np.int32),
        ("top_ids", np.int32, (top,)),
        ("top_logprobs", np.float32, (top,)),
    ]
    return np.dtype(fields)


def unpack_scores(packed: bytes, top: int) -> list[TokenLogprobs]:
    records = np.frombuffer(packed, score_dtype(top))
    columns = [records[name].tolist() for name in ("logprob", "rank", "top_ids", "top_logprobs")]
    return [
        TokenLogprobs(logprob, rank, list(zip(ids, values, strict=True)))
        for logprob, rank, ids, values in zip(*columns, strict=True)
    ]
