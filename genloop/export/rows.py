"""Arrays that are read and converted a few rows at a time, so that none is in memory whole."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T", covariant=True)
U = TypeVar("U")

# Few enough to stay in the processor's cache, and enough that threads seldom wait for the GIL.
_WEIGHTS_AT_ONCE = 1 << 20
# A piece is in memory as it is stored, in fp32, and as it will be written.
_WORKING_BYTES_PER_WEIGHT = 12
_FP32_OF_FP16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@dataclass(frozen=True)
class Piece(Generic[T]):
    rows: int
    memory: int
    """Roughly how many bytes are in use while it is read."""
    read: Callable[[], T]


@dataclass(frozen=True)
class Rows(Generic[T]):
    """Consecutive ranges of an array's first axis. A piece may also give several such arrays."""

    pieces: tuple[Piece[T], ...]

    def __call__(self: "Rows[Array]") -> Array:
        """The whole array."""
        parts = [piece.read() for piece in self.pieces]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def map(self, convert: Callable[[T], U]) -> "Rows[U]":
        """`convert` must treat each row by itself."""

        def converted(piece: Piece[T]) -> Piece[U]:
            return Piece(piece.rows, piece.memory, lambda: convert(piece.read()))

        return Rows(tuple(map(converted, self.pieces)))


def in_ranges(rows: int, width: int, read: Callable[[int, int], U]) -> Rows[U]:
    """`read` gives the rows from its first argument up to its second."""
    step = max(1, _WEIGHTS_AT_ONCE // max(1, width))
    pieces = []
    for start in range(0, rows, step):
        count = min(step, rows - start)
        memory = count * width * _WORKING_BYTES_PER_WEIGHT
        pieces.append(Piece(count, memory, functools.partial(read, start, start + count)))
    return Rows(tuple(pieces))


def as_rows(read: Callable[[], Array], shape: Sequence[int]) -> Rows[Array]:
    """Any function that gives a whole array counts as one piece."""
    if isinstance(read, Rows):
        return read
    return Rows((Piece(shape[0], math.prod(shape) * _WORKING_BYTES_PER_WEIGHT, read),))


def stacked(parts: Iterable[Rows[T]]) -> Rows[T]:
    """The rows of each, one after another."""
    return Rows(tuple(piece for part in parts for piece in part.pieces))


def as_fp32(values: Array) -> Array:
    if values.dtype == np.float16:
        # A table is twice as fast as NumPy's conversion.
        return _FP32_OF_FP16.take(values.view(np.uint16), mode="wrap")
    return np.asarray(values, np.float32)
