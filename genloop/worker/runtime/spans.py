"""The `spans` and `copies` tensors, which tell a paged model where a step's tokens belong."""

from typing import NamedTuple, Self

import numpy as np

from genloop.device.base import Indices, Ints
from genloop.protocol.adapters import BASE
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.limits import Capacity

NO_BLOCK = -1


class Spans(NamedTuple):
    """The columns of the `spans` tensor."""

    starts: Ints
    tokens: Ints
    logits: Ints
    blocks: Ints
    adapters: Ints | None = None
    """Each span's LoRA adapter, from the tensor of that name if the step has it."""
    slots: Ints | None = None
    """Whose recurrent state each span continues, if the model has any."""
    ranks: Indices | None = None
    """If the spans have been reordered, the place that each had. Logits keep that order."""

    @classmethod
    def decode(cls, table: Ints, token_count: int, capacity: Capacity) -> Self:
        """Split and check the table. Any client can call the step model, and kernels trust it."""
        if not (0 < len(table) <= capacity.max_streams and table.shape[1] > 3):
            raise InvalidRequestError(f"spans cannot have the shape {table.shape}")
        starts, tokens, logits = table[:, :3].T
        blocks = table[:, 3:]
        ends = starts + tokens
        needed = np.arange(blocks.shape[1]) * capacity.block_size < ends[:, None]
        max_length = min(capacity.max_context, blocks.shape[1] * capacity.block_size)
        if not (
            table[:, :3].max() <= max_length
            and ((starts >= 0) & (tokens > 0) & (logits >= 0) & (logits <= tokens)).all()
            and ends.max() <= max_length
            and tokens.max() <= capacity.prefill_tokens
            and tokens.sum() == token_count
            and blocks[needed].min() >= 0
            and blocks.max() < capacity.blocks
        ):
            raise InvalidRequestError(f"spans do not fit {token_count} input_ids and {capacity}")
        return cls(starts, tokens, logits, blocks)

    def select(self, rows: slice | Indices) -> Self:
        columns = {name: each[rows] for name, each in self._asdict().items() if each is not None}
        return self._replace(**columns)

    def with_adapters(self, adapters: Ints, capacity: Capacity) -> Self:
        most = len(capacity.adapters)
        if adapters.shape != self.tokens.shape or not 0 <= adapters.min() <= adapters.max() <= most:
            raise InvalidRequestError(f"adapters must have a number from 0 to {most} for each span")
        return self._replace(adapters=adapters)

    def token_adapters(self, size: int) -> Ints:
        """Each packed token's adapter, padded to `size` with the base model's number."""
        numbers = np.full(size, BASE, np.int32)
        if self.adapters is not None:
            numbers[: self.tokens.sum()] = self.adapters.repeat(self.tokens)
        return numbers

    @property
    def offsets(self) -> Ints:
        """Where each span begins among the packed tokens, followed by where the last one ends."""
        return np.concatenate([[0], self.tokens.cumsum()], dtype=np.int32)

    @property
    def leading_decodes(self) -> int:
        """How many spans of one token come before the first longer one, or 0 if none is longer."""
        return int(np.argmax(self.tokens > 1))

    @property
    def positions(self) -> Ints:
        return ranges(self.starts, self.tokens)

    @property
    def logit_rows(self) -> Ints:
        """The indices of the packed tokens whose logits are wanted."""
        order = slice(None) if self.ranks is None else self.ranks.argsort()
        return ranges((self.offsets[1:] - self.logits)[order], self.logits[order])

    def reordered(self, order: Indices) -> Self:
        return self.select(order)._replace(ranks=order)


def check_copies(copies: Ints, capacity: Capacity) -> None:
    limits = (capacity.blocks, capacity.blocks, capacity.block_size + 1)
    if not ((copies >= 0) & (copies < limits)).all():
        raise InvalidRequestError(f"copies do not fit {capacity}")


def ranges(firsts: Ints, counts: Ints) -> Ints:
    """Concatenate `range(first, first + count)` for each pair."""
    shifts = np.repeat(firsts - (counts.cumsum() - counts), counts)
    return np.asarray(shifts + np.arange(shifts.size), np.int32)
