"""What a sampler is given and what it promises."""

from collections.abc import Callable, Sequence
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


class Chosen(Protocol):
    """A token for each row, perhaps still being chosen."""

    on_device: Array
    """With 0 for NO_TOKEN, since it may be a step's input before anyone has read it."""

    def wait(self) -> None:
        """Until the table is complete and the logits are no longer being read."""

    def tokens(self) -> list[int]: ...


class Sample(Protocol):
    def __call__(self, logits: Array, table: Array) -> Chosen:
        """Choose a token for each row of `logits`, and write it to `table[slot, position]`."""


Sampler = Callable[[Sequence[Draw]], Sample]
"""In two calls, because the first can be made on another thread before the logits exist."""
