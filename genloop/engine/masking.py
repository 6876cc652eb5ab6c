"""The grammars' masks for a step, made while it runs.

A step is planned before the loop has read the last one's tokens, and a draft model's never reach
the loop. So the guides get them here, straight from the sampler.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np

from genloop.engine.generation import Generation
from genloop.grammar.guide import Guide
from genloop.sampling.base import Chosen, Masks
from genloop.scheduling.plan import Draft


class GuidedRow(NamedTuple):
    row: int
    guide: Guide
    position: int


class Masker:
    """One thread at a time, in the order of the steps."""

    def __init__(self, vocabulary: int) -> None:
        self._words = -(-vocabulary // 32)
        self._unread: tuple[Sequence[GuidedRow], Chosen] | None = None

    def expect(self, rows: Sequence[GuidedRow], chosen: Chosen) -> None:
        self._unread = rows, chosen

    def read(self) -> None:
        """Wait for the tokens that are expected."""
        if self._unread:
            (rows, chosen), self._unread = self._unread, None
            tokens = chosen.tokens()
            for row, guide, position in rows:
                guide.write(position, [max(0, tokens[row])])

    def masks(self, rows: Sequence[GuidedRow], drafts: Iterable[Draft]) -> Masks:
        self.read()
        for sequence, start, tokens in drafts:
            if guide := cast(Generation, sequence).guide:
                guide.write(start, tokens)
        masks = np.zeros((len(rows), self._words), np.uint32)
        for mask, (_, guide, position) in zip(masks, rows, strict=True):
            if (bits := guide.mask(position)) is not None:
                # A tokenizer may have fewer tokens than its model, or more.
                mask[: len(bits)] = bits[: self._words]
        return masks
