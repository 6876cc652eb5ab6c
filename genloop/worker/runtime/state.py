"""The recurrent state of every sequence, for models with linear attention.

The operators update a state in place, but take no table of rows as attention does: the state of a
step's i-th span must be row i. So the pool puts the spans in the order of their rows, and moves a
state only when a sequence joins or leaves the batch.
"""

from collections import defaultdict

import numpy as np

from genloop.device.arrays import to_host
from genloop.device.base import Array, Device
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.manifest import StateTensor, StepManifest
from genloop.worker.runtime.spans import Spans, ranges

_NONE = -1


def decode_batch_sizes(streams: int) -> list[int]:
    """The sizes of the CUDA graphs. They are close, since a padding row reads a whole state."""
    sizes = [1, 2, 3, *range(4, 32, 4), *range(32, streams, 8)]
    return [size for size in sizes if size < streams] + [streams]


def pool_rows(streams: int, is_padded: bool) -> int:
    """A row for each stream, and spare ones to move states through and to pad a batch with."""
    padding = np.diff([0, *decode_batch_sizes(streams)]).max() - 1 if is_padded else 0
    return streams + max(1, int(padding))


class SlotChecker:
    """Refuses steps that a recurrent state would silently get wrong."""

    def __init__(self, streams: int) -> None:
        self._lengths = np.zeros(streams, np.int32)
        """How many tokens each slot's state has taken in."""

    def follow(self, spans: Spans, tensor: Array | None) -> Spans:
        """Check a step's `slots` tensor, and return the spans with their slots."""
        if tensor is None:
            raise InvalidRequestError("a step of a model with recurrent state needs slots")
        slots, streams = to_host(tensor), len(self._lengths)
        if not (
            slots.shape == spans.starts.shape
            and 0 <= slots.min() <= slots.max() < streams
            and np.bincount(slots).max() == 1
        ):
            raise InvalidRequestError(f"slots must give each span its own number below {streams}")
        if ((spans.starts != 0) & (spans.starts != self._lengths[slots])).any():
            raise InvalidRequestError(
                "spans must start at 0 or where their slot's last span ended, since a recurrent "
                "state cannot be rolled back"
            )
        self._lengths[slots] = spans.starts + spans.tokens
        return spans._replace(slots=slots)


class StatePool:
    """Keeps one state for each slot. A span that starts at 0 begins a new one."""

    def __init__(self, model: StepManifest, streams: int, device: Device) -> None:
        self._device = device
        rows = pool_rows(streams, device.is_gpu)
        self._slot_of_row = np.full(rows, _NONE, np.int32)
        self._row_of_slot = np.full(streams, _NONE, np.int32)

        # Tensors of one kind are stacked in one array, so that moving a state takes few calls.
        by_kind = defaultdict(list)
        for state in model.state_tensors:
            by_kind[state.shape, state.precision].append(state)
        self._stacks: list[Array] = []
        self.arrays: dict[StateTensor, Array] = {}
        for (shape, precision), members in by_kind.items():
            dtype = np.float32 if precision == "fp32" else np.uint16
            stack = device.zeros((len(members), rows, *shape), dtype)
            self._stacks.append(stack)
            self.arrays.update(zip(members, stack, strict=True))

    def warm_up(self) -> None:
        """Have CuPy compile its kernels, so that no request waits for them."""
        self._copy(0, 1)
        self._clear(0)

    def arrange(self, input_ids: Array, spans: Spans, batch_size: int) -> tuple[Array, Spans]:
        """Bring the spans' states to the first rows, and return the step in the order of those.

        The remaining rows of `batch_size` are vacated, because padding writes to them.
        """
        slots = spans.slots
        assert slots is not None
        count = len(slots)
        for slot in slots[spans.starts == 0].tolist():
            self._forget(slot)
        rows = self._row_of_slot[slots]
        is_placed = (rows != _NONE) & (rows < count)
        if not is_placed.all():
            targets = np.setdiff1d(np.arange(count), rows[is_placed])
            for slot, target in zip(slots[~is_placed].tolist(), targets.tolist(), strict=True):
                self._vacate(target)
                self._place(slot, target)
        for row in range(count, batch_size):
            self._vacate(row)

        rows = self._row_of_slot[slots]
        if (rows == np.arange(count)).all():
            return input_ids, spans
        order = rows.argsort()
        token_order = ranges(spans.offsets[order], spans.tokens[order])
        return self._device.take(self._device.adopt(input_ids), token_order), spans.reordered(order)

    def _vacate(self, row: int) -> None:
        slot = int(self._slot_of_row[row])
        if slot != _NONE:
            last_free_row = int(np.flatnonzero(self._slot_of_row == _NONE)[-1])
            self._place(slot, last_free_row)

    def _place(self, slot: int, row: int) -> None:
        """Move the slot's state to a free row, or begin one there."""
        old_row = int(self._row_of_slot[slot])
        if old_row == _NONE:
            self._clear(row)
        else:
            self._copy(old_row, row)
        self._forget(slot)
        self._row_of_slot[slot] = row
        self._slot_of_row[row] = slot

    def _forget(self, slot: int) -> None:
        row = self._row_of_slot[slot]
        if row != _NONE:
            self._slot_of_row[row] = self._row_of_slot[slot] = _NONE

    def _copy(self, source: int, target: int) -> None:
        for stack in self._stacks:
            stack[:, target] = stack[:, source]

    def _clear(self, row: int) -> None:
        for stack in self._stacks:
            stack[:, row] = 0
