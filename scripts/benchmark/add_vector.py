"""A logits processor that adds one vector to every row."""

import functools
from typing import Any


def add_vector(logits: Any, rows: Any) -> Any:
    logits += _vector(rows.xp, logits.shape[1], logits.dtype)
    return logits


@functools.cache
def _vector(xp: Any, size: int, dtype: Any) -> Any:
    return xp.linspace(0, 1, size).astype(dtype)
