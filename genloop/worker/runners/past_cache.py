"""The KV cache of a model that takes a past and returns a present, kept by slot between calls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from genloop.device.arrays import is_on_gpu, module_of, to_host
from genloop.device.base import Array, Device
from genloop.protocol.limits import Capacity
from genloop.worker.runners.columns import Copier, GpuCopier, Move, Tensors, copy_on_host

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice


class PastCache:
    """A row for each slot, with the sequence's first token in column 0.

    It lives wherever the model's first present arrived, and grows as it is filled.
    """

    def __init__(self, device: Device, capacity: Capacity) -> None:
        self._device = device
        self._capacity = capacity
        self._tensors: dict[str, Array] = {}
        self._copy: Copier = copy_on_host
        self._buffers: list[_BatchBuffer] = []
        self.is_on_gpu = False

    def gather(
        self, moves: Sequence[Move], width: int, contents: Sequence[object] = ()
    ) -> dict[str, Array]:
        """A past with a row for each move, whose other columns are zero. The next overwrites it.

        On a GPU, pasts of one shape always lie at one address, so a CUDA graph can read them there.
        If rows never change, `contents` names each, and one that is already in place is not copied.
        """
        [(row, _, _, _, columns), *others] = moves
        if not (self.is_on_gpu or others) and columns == width == self._shape[1]:
            # A whole row is a past as it is.
            return {name: tensor[row : row + 1] for name, tensor in self._tensors.items()}
        buffer = self._buffer_for(len(moves) * width)
        past = buffer.laid_out(len(moves), width)
        held = buffer.contents
        missing = [
            m for row, m in enumerate(moves) if not contents or held.get(row) != contents[row]
        ]
        if missing:
            self._copy(self._tensors, past, missing, clears=True)
        held.update(enumerate(contents))
        return dict(past)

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

    @property
    def _shape(self) -> tuple[int, int]:
        rows, _, columns, _ = next(iter(self._tensors.values())).shape
        return rows, columns

    def _buffer_for(self, columns: int) -> "_BatchBuffer":
        """The smallest that has room. Doubling keeps them all within twice the size of the last."""
        largest = 0
        for buffer in self._buffers:
            if columns <= (largest := buffer.columns):
                return buffer
        if not self.is_on_gpu:
            self._buffers.clear()  # No CUDA graph reads them.
        self._buffers.append(_BatchBuffer(self._tensors, max(columns, 2 * largest)))
        return self._buffers[-1]

    def _start(self, present: Tensors) -> None:
        self.is_on_gpu = all(map(is_on_gpu, present.values()))
        place = self._device.adopt if self.is_on_gpu else to_host
        self._tensors = _zeros_like({name: place(each) for name, each in present.items()}, 1, 1)
        if self.is_on_gpu:
            self._copy = GpuCopier(cast("CudaDevice", self._device))

    def _reserve(self, moves: Sequence[Move]) -> None:
        """Grow until the moves' targets fit."""
        rows = max(move.target_row for move in moves) + 1
        columns = max(move.target_column + move.columns for move in moves)
        old_rows, old_columns = self._shape
        if rows <= old_rows and columns <= old_columns:
            return
        rows = _grown(old_rows, rows, self._capacity.max_streams)
        columns = _grown(old_columns, columns, self._capacity.max_context)
        larger = _zeros_like(self._tensors, rows, columns)
        old = [Move(row, 0, row, 0, old_columns) for row in range(old_rows)]
        self._copy(self._tensors, larger, old)
        self._tensors = larger


class _BatchBuffer:
    """Memory for a past of any shape whose rows have this many columns between them."""

    def __init__(self, like: Tensors, columns: int) -> None:
        self.columns = columns
        self.contents: dict[int, object] = {}
        """What each row holds, as far as the caller has named it."""
        self._memory = _zeros_like(like, columns, 1)
        self._shape = (0, 0)
        self._past: Tensors = {}

    def laid_out(self, rows: int, width: int) -> Tensors:
        if width != self._shape[1]:
            self.contents.clear()
        if (rows, width) != self._shape:
            self._shape = rows, width
            self._past = {
                name: memory[: rows * width].reshape(rows, memory.shape[1], width, -1)
                for name, memory in self._memory.items()
            }
        return self._past


def _grown(size: int, needed: int, limit: int) -> int:
    """Doubling makes growth rare."""
    return size if needed <= size else max(needed, min(2 * size, limit))


def _zeros_like(tensors: Tensors, rows: int, columns: int) -> dict[str, Array]:
    return {
        name: module_of(like).zeros((rows, like.shape[1], columns, like.shape[3]), like.dtype)
        for name, like in tensors.items()
    }
