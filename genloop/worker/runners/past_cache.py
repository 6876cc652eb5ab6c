"""The KV cache of a model that takes a past and returns a present, kept by slot between calls."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from genloop.device.arrays import is_on_gpu, module_of, to_host
from genloop.device.base import Array, Device
from genloop.protocol.limits import Capacity

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

Tensors = Mapping[str, Array]
"""`[rows, heads, columns, head size]` arrays, by the name of the past input that each is for."""

_THREADS = 256
_BLOCKS_PER_MOVE = 16


class Move(NamedTuple):
    """A run of columns to copy from a row of one tensor to a row of another, for every head."""

    source_row: int
    source_column: int
    target_row: int
    target_column: int
    columns: int


class PastCache:
    """A row for each slot, with the sequence's first token in column 0.

    It lives wherever the model's first present arrived, and grows as it is filled.
    """

    def __init__(self, device: Device, capacity: Capacity) -> None:
        self._device = device
        self._capacity = capacity
        self._tensors: dict[str, Array] = {}
        self._copy: Callable[[Tensors, Tensors, Sequence[Move]], None] = _copy_on_host
        self.is_on_gpu = False

    def gather(self, moves: Sequence[Move], width: int) -> dict[str, Array]:
        """A past with a row for each move. Its other columns are zero."""
        past = _zeros_like(self._tensors, len(moves), width)
        self._copy(self._tensors, past, moves)
        return past

    def store(self, present: Tensors, moves: Sequence[Move]) -> None:
        """Keep a call's new columns."""
        if not self._tensors:
            self._start(present)
        place = self._device.adopt if self.is_on_gpu else to_host
        self._reserve(moves)
        self._copy({name: place(tensor) for name, tensor in present.items()}, self._tensors, moves)

    def copy_rows(self, moves: Sequence[Move]) -> None:
        """Copy within the cache. No row may be both a source and a target."""
        self._reserve([*moves, *(move._replace(target_row=move.source_row) for move in moves)])
        self._copy(self._tensors, self._tensors, moves)

    def _start(self, present: Tensors) -> None:
        self.is_on_gpu = all(map(is_on_gpu, present.values()))
        place = self._device.adopt if self.is_on_gpu else to_host
        self._tensors = _zeros_like({name: place(each) for name, each in present.items()}, 1, 1)
        if self.is_on_gpu:
            self._copy = _GpuCopier(cast("CudaDevice", self._device))

    def _reserve(self, moves: Sequence[Move]) -> None:
        """Grow until the moves' targets fit."""
        rows = max(move.target_row for move in moves) + 1
        columns = max(move.target_column + move.columns for move in moves)
        old_rows, _, old_columns, _ = next(iter(self._tensors.values())).shape
        if rows <= old_rows and columns <= old_columns:
            return
        rows = _grown(old_rows, rows, self._capacity.max_streams)
        columns = _grown(old_columns, columns, self._capacity.max_context)
        larger = _zeros_like(self._tensors, rows, columns)
        old = [Move(row, 0, row, 0, old_columns) for row in range(old_rows)]
        self._copy(self._tensors, larger, old)
        self._tensors = larger


def _grown(size: int, needed: int, limit: int) -> int:
    """Doubling makes growth rare."""
    return size if needed <= size else max(needed, min(2 * size, limit))


def _zeros_like(tensors: Tensors, rows: int, columns: int) -> dict[str, Array]:
    return {
        name: module_of(like).zeros((rows, like.shape[1], columns, like.shape[3]), like.dtype)
        for name, like in tensors.items()
    }


def _copy_on_host(sources: Tensors, targets: Tensors, moves: Sequence[Move]) -> None:
    for source_row, source_column, target_row, target_column, count in moves:
        read = np.s_[source_row, :, source_column : source_column + count]
        written = np.s_[target_row, :, target_column : target_column + count]
        for name, source in sources.items():
            targets[name][written] = source[read]


class _GpuCopier:
    """Makes every move in every tensor with one launch. A model may have a hundred tensors."""

    def __init__(self, device: "CudaDevice") -> None:
        self._device = device
        source = Path(__file__).with_name("copy_columns.cu").read_text()
        self._kernel = device.compile(source, "copy_columns")

    def __call__(self, sources: Tensors, targets: Tensors, moves: Sequence[Move]) -> None:
        table: list[int] = []
        for name, source in sources.items():
            target = targets[name]
            _, heads, source_width, head_size = source.shape
            table += [source.data.ptr, target.data.ptr, source_width, target.shape[2]]
            table += [heads, head_size * source.itemsize]
        for move in moves:
            table += move
        grid = (_BLOCKS_PER_MOVE, len(moves), len(sources))
        self._kernel(grid, (_THREADS,), (self._device.adopt(np.array(table, np.int64)),))
