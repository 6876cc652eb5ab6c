"""Copies runs of columns between the tensors of a past, on the host or on a GPU."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from genloop.device.base import Array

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


class Copier(Protocol):
    def __call__(
        self, sources: Tensors, targets: Tensors, moves: Sequence[Move], clears: bool = False
    ) -> None:
        """If it `clears`, the other columns of each move's target row become zero."""


def copy_on_host(
    sources: Tensors, targets: Tensors, moves: Sequence[Move], clears: bool = False
) -> None:
    for source_row, source_column, target_row, start, count in moves:
        read = np.s_[source_row, :, source_column : source_column + count]
        for name, source in sources.items():
            row = targets[name][target_row]
            row[:, start : start + count] = source[read]
            if clears:
                row[:, :start] = row[:, start + count :] = 0


class GpuCopier:
    """Makes every move in every tensor with one launch. A model may have a hundred tensors."""

    def __init__(self, device: "CudaDevice") -> None:
        self._device = device
        source = Path(__file__).with_name("copy_columns.cu").read_text()
        self._kernel = device.compile(source, "copy_columns")

    def __call__(
        self, sources: Tensors, targets: Tensors, moves: Sequence[Move], clears: bool = False
    ) -> None:
        table: list[int] = []
        for name, source in sources.items():
            target = targets[name]
            _, heads, source_width, head_size = source.shape
            table += [source.data.ptr, target.data.ptr, source_width, target.shape[2]]
            table += [heads, head_size * source.itemsize]
        table += itertools.chain(*moves)
        on_device = self._device.adopt(np.array(table, np.int64))
        grid = (_BLOCKS_PER_MOVE, len(moves), len(sources))
        self._kernel(grid, (_THREADS,), (on_device, np.int32(clears)))
