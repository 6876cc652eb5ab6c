"""Every live sequence's token ids, kept on the device where the logits are."""

from collections.abc import Sequence

import numpy as np

from genloop.device.base import Array, Device, Ints
from genloop.protocol.step import Fork
from genloop.worker.runtime.spans import ranges

Run = tuple[int, int, int]
"""A slot, a start and a count."""


class TokenTable:
    """A row for each slot. The sampler appends to it, and the next step reads its input from it,
    so ids never have to visit the host between two steps."""

    def __init__(self, device: Device, slots: int, context: int) -> None:
        self._device = device
        self._context = context
        self.ids = device.zeros((slots, context), np.int32)
        self._last_sampled: tuple[Ints, Array] | None = None

    def write(self, slot: int, ids: Sequence[int]) -> None:
        """Fill the start of a row."""
        self._last_sampled = None
        self._device.write(self.ids[slot, : len(ids)], np.array(ids, np.int32))

    def scatter(self, runs: Sequence[Run], ids: Sequence[int]) -> None:
        """Write `ids` to these runs, end to end."""
        self._last_sampled = None
        self._device.put(self.ids, self._run_indices(runs), np.array(ids, np.int32))

    def fork(self, forks: Sequence[Fork]) -> None:
        """Copy each parent's row to its child's, and append the new tokens."""
        moved = [(fork.parent, fork.slot) for fork in forks if fork.parent != fork.slot]
        if moved:
            parents, children = self._device.adopt(np.array(moved).T)
            longest = max(fork.length for fork in forks)
            self.ids[children, :longest] = self.ids[parents, :longest]
        self.scatter([(f.slot, f.length, 1) for f in forks], [fork.token for fork in forks])

    def note_sampled(self, slots: Ints, positions: Ints, ids: Array) -> None:
        """Note that the sampler has written `ids` to these places.

        They are usually the next step's whole input, and passing them on saves a gather.
        """
        self._last_sampled = self._indices(slots, positions), ids

    def gather(self, slots: Ints, positions: Ints) -> Array:
        """The id at each slot and position."""
        return self._take(self._indices(slots, positions))

    def gather_runs(self, runs: Sequence[Run]) -> Array:
        """The ids of these runs, end to end."""
        return self._take(self._run_indices(runs))

    def _take(self, indices: Ints) -> Array:
        if self._last_sampled and np.array_equal(self._last_sampled[0], indices):
            return self._last_sampled[1]
        return self._device.take(self.ids, indices)

    def _indices(self, slots: Ints, positions: Ints) -> Ints:
        return np.asarray(slots * self._context + positions, np.int32)

    def _run_indices(self, runs: Sequence[Run]) -> Ints:
        slots, starts, counts = np.array(runs, np.int32).T
        return ranges(self._indices(slots, starts), counts)
