"""One form for every quantized matrix: a row for each output, and a scale for each block of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from genloop.export.rows import Array, Rows, stacked
from genloop.protocol.manifest import Quantization


class QuantizedRows(NamedTuple):
    """A weight is `(value - zero point) * scale`."""

    values: Array
    """E4M3 floats, or unsigned levels as bytes. Of two 4-bit levels, the first is the low half."""
    scales: Array
    zero_points: Array | None = None
    """A byte for each block. Without them, it is the middle level, and 0 for floats."""


@dataclass(frozen=True)
class Scheme:
    """Matrices can be joined into one if this is equal."""

    kind: Quantization
    block: int
    has_zero_points: bool = False
    column_order: tuple[int, ...] | None = None
    """The input that each stored column multiplies, if they are not in order."""

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8


@dataclass(frozen=True)
class QuantizedMatrix:
    shape: tuple[int, int]
    scheme: Scheme
    rows: Rows[QuantizedRows]

    def dequantized(self) -> Rows[Array]:
        """In fp32, with the columns in the order of the inputs."""
        scheme, width = self.scheme, self.shape[1]
        places = np.argsort(scheme.column_order) if scheme.column_order else slice(width)

        def dequantize(rows: QuantizedRows) -> Array:
            values = unpack_nibbles(rows.values) if scheme.bits == 4 else rows.values
            blocks = values.astype(np.float32).reshape(len(values), -1, scheme.block)
            if rows.zero_points is not None:
                blocks -= rows.zero_points[..., None]
            elif scheme.kind != "fp8":
                blocks -= 1 << (scheme.bits - 1)
            blocks *= rows.scales[..., None]
            return blocks.reshape(len(values), -1)[:, places]

        return self.rows.map(dequantize)


def joined_matrices(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """One matrix with the rows of all these, which have one scheme."""
    first = matrices[0]
    shape = (sum(matrix.shape[0] for matrix in matrices), first.shape[1])
    return QuantizedMatrix(shape, first.scheme, stacked(matrix.rows for matrix in matrices))


def pack_nibbles(levels: Array) -> Array:
    """Two of a row's 4-bit levels in each byte. An odd row is padded."""
    padded = np.pad(levels, [(0, 0), (0, 1)]) if levels.shape[1] % 2 else levels
    pairs = np.ascontiguousarray(padded, np.uint8).view("<u2")
    packed: Array = (pairs | pairs >> 4).astype(np.uint8)
    return packed


def unpack_nibbles(packed: Array) -> Array:
    pairs = np.ascontiguousarray(packed).astype("<u2")
    levels: Array = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return levels
