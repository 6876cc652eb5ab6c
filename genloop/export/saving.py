"""Writes a graph's weights to their file, on several threads and within a bound on memory."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from rich.filesize import decimal

from genloop.export.rows import Array, Piece, Rows

Progress = Callable[[str], None]

_MEMORY_BOUND = 256 << 20
_MAX_THREADS = 16
_ALIGNMENT = 64
_SECONDS_BETWEEN_REPORTS = 3


@dataclass(frozen=True)
class Pending:
    """Tensors that are made together, such as a quantized matrix and its scales."""

    tensors: Sequence[ir.ExternalTensor]
    rows: Rows[Sequence[Array]]


@dataclass(frozen=True)
class _Job:
    tensors: Sequence[ir.ExternalTensor]
    first_row: int
    total_rows: int
    piece: Piece[Sequence[Array]]


class WeightsFile:
    """Gives each tensor its place at once. Nothing is read until the file is written."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pending: list[Pending] = []
        self._size = 0

    def place(self, name: str, shape: Sequence[int], dtype: ir.DataType) -> ir.ExternalTensor:
        offset = self._size + -self._size % _ALIGNMENT
        length = int(np.prod(shape)) * dtype.bitwidth // 8
        self._size = offset + length
        return ir.ExternalTensor(
            self._name, offset, length, dtype, shape=ir.Shape(shape), name=name
        )

    def fill(self, tensors: Sequence[ir.ExternalTensor], rows: Rows[Sequence[Array]]) -> None:
        """Each piece gives an array for each of the tensors."""
        self._pending.append(Pending(tensors, rows))

    def write(self, folder: Path, progress: Progress) -> None:
        written, reported = 0, time.monotonic()
        with (folder / self._name).open("wb") as file:
            for size in self._write_pieces(file.fileno()):
                written += size
                if time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
                    progress(f"Wrote {decimal(written)} of {decimal(self._size)} of weights")
                    reported = time.monotonic()

    def _write_pieces(self, descriptor: int) -> Iterator[int]:
        """Yields each piece's size once it is written. One above the bound runs alone."""
        running: deque[tuple[Future[int], int]] = deque()
        memory = 0
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as threads:
            for job in self._jobs():
                while running and memory + job.piece.memory > _MEMORY_BOUND:
                    oldest, freed = running.popleft()
                    memory -= freed
                    yield oldest.result()
                running.append((threads.submit(_write_piece, descriptor, job), job.piece.memory))
                memory += job.piece.memory
            for future, _ in running:
                yield future.result()

    def _jobs(self) -> Iterator[_Job]:
        for pending in self._pending:
            # A tensor that stacks matrices may come by their rows, and not by its first axis.
            row, total_rows = 0, sum(piece.rows for piece in pending.rows.pieces)
            for piece in pending.rows.pieces:
                yield _Job(pending.tensors, row, total_rows, piece)
                row += piece.rows


def _write_piece(descriptor: int, job: _Job) -> int:
    total = 0
    for tensor, array in zip(job.tensors, job.piece.read(), strict=True):
        assert tensor.offset is not None
        row_bytes = tensor.nbytes // job.total_rows
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        assert len(data) == job.piece.rows * row_bytes, tensor.name
        total += len(data)
        offset = tensor.offset + job.first_row * row_bytes
        while data:  # One call writes at most 2 GB.
            count = os.pwrite(descriptor, data, offset)
            data, offset = data[count:], offset + count
    return total
