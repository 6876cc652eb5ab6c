"""What a sampler is given and what it promises."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from genloop.device.base import Array
from genloop.request import Options

NO_TOKEN = -1
"""The result for a row that holds NaN or +inf, or no finite score."""


class Draw(NamedTuple):
    """How to choose from one row of logits."""

    slot: int
    position: int
    """Where the token goes in the slot's row. The ids before it are what the penalties see."""
    prompt_length: int
    options: Options
    seed: int
    """Unsigned, 64 bits. With `position` it fixes the draw, whatever else is in the batch."""
    banned: tuple[int, ...] = ()


class Chosen(NamedTuple):
    """A token for each row, twice over."""

    tokens: list[int]
    on_device: Array


class Sampler(Protocol):
    def __call__(self, logits: Array, draws: Sequence[Draw], table: Array) -> Chosen:
        """Choose a token for each row of `logits`, and write it to `table[slot, position]`.

        On return the table is complete and `logits` is no longer being read.
        """
