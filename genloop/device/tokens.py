"""Every live sequence's token ids, kept where the logits are."""

from collections.abc import Iterable

import numpy as np

from genloop.device.base import Array, Device


class TokenTable:
    """One row a slot. Steps read their input ids here, and the sampler appends to it.

    A position is written once in its slot's life, so other threads may read finished positions.
    """

    def __init__(self, device: Device, slots: int, context: int) -> None:
        self._device = device
        self._context = context
        self.ids = device.zeros((slots, context), np.int32)

    def write(self, slot: int, tokens: list[int]) -> None:
        self._device.write(self.ids[slot, : len(tokens)], np.array(tokens, np.int32))

    def gather(self, runs: Iterable[tuple[int, int, int]]) -> Array:
        """The ids of each (slot, start, count), end to end."""
        indices: list[int] = []
        for slot, start, count in runs:
            first = slot * self._context + start
            indices += range(first, first + count)
        return self._device.take(self.ids, np.array(indices, np.int32))
