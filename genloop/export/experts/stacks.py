"""One matrix of every expert, as floats, as quantized levels or in MXFP4.

A stack's rows are the first expert's, then the second's, and so on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar

import numpy as np

from genloop.export.quantize import BLOCK, quantize
from genloop.export.quantized.matrix import QuantizedMatrix, QuantizedRows, Scheme
from genloop.export.rows import Array, Piece, Rows
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Quantization

MXFP4_BLOCK = 32
_SMALLEST_BLOCK = 32

T = TypeVar("T")
Shape = tuple[int, int, int]
"""Experts, outputs and inputs."""


@dataclass(frozen=True)
class FloatStack:
    name: str
    shape: Shape
    rows: Rows[Array]

    def rounded(self, kind: Quantization) -> "QuantizedStack":
        scheme = Scheme(kind, BLOCK)
        rows = self.rows.map(lambda values: QuantizedRows(*quantize(values, scheme.bits)))
        return QuantizedStack(self.name, self.shape, scheme, rows)


@dataclass(frozen=True)
class QuantizedStack:
    name: str
    shape: Shape
    scheme: Scheme
    rows: Rows[QuantizedRows]

    def expanded(self) -> FloatStack:
        count, rows, width = self.shape
        matrix = QuantizedMatrix((count * rows, width), self.scheme, self.rows)
        return FloatStack(self.name, self.shape, matrix.dequantized())


@dataclass(frozen=True)
class Mxfp4Stack:
    """A weight is a 4-bit float, times a power of two that is shared by a block of its row."""

    name: str
    shape: Shape
    values: Callable[[int], Array]
    """Gives one expert's matrix. Of the two values in a byte, the first is the low half."""
    exponents: Rows[Array]


Stack = FloatStack | QuantizedStack | Mxfp4Stack


def shared_scheme(module: str, matrices: Sequence[QuantizedMatrix | None]) -> Scheme:
    """One scheme that holds all these exactly, since an operator takes a layer's experts in one."""

    def refuse(cause: str) -> NoReturn:
        raise SetupError(
            f"The experts in {module} {cause}, which ONNX Runtime cannot run. Use another "
            "quantized copy of the model, or its original with --quantize."
        )

    schemes = [matrix.scheme for matrix in matrices if matrix]
    if len(schemes) < len(matrices) or len({scheme.kind for scheme in schemes}) > 1:
        refuse("are not all quantized to one type")
    if any(scheme.column_order for scheme in schemes):
        refuse("are quantized in act-order (desc_act)")
    kind, block = schemes[0].kind, min(scheme.block for scheme in schemes)
    if block < _SMALLEST_BLOCK and kind != "fp8":
        refuse(f"have groups that are not multiples of {_SMALLEST_BLOCK}")
    has_zero_points = any(scheme.has_zero_points for scheme in schemes)
    has_odd_blocks = any(matrix.shape[1] // block % 2 for matrix in matrices if matrix)
    if kind == "int4" and has_zero_points and has_odd_blocks:
        # CUDA would take the half byte that pads a row's zero points for one more block.
        block = max(block // 2, _SMALLEST_BLOCK)
    return Scheme(kind, block, has_zero_points)


def in_scheme(matrix: QuantizedMatrix, scheme: Scheme) -> Rows[QuantizedRows]:
    """The same weights with smaller blocks, or with their middle level as a zero point."""
    repeats = matrix.scheme.block // scheme.block

    def convert(rows: QuantizedRows) -> QuantizedRows:
        scales = rows.scales.repeat(repeats, axis=1)
        if not scheme.has_zero_points:
            return QuantizedRows(rows.values, scales)
        if rows.zero_points is None:
            middle = np.full(scales.shape, 1 << (scheme.bits - 1), np.uint8)
            return QuantizedRows(rows.values, scales, middle)
        return QuantizedRows(rows.values, scales, rows.zero_points.repeat(repeats, axis=1))

    return matrix.rows.map(convert)


def interleaved(gate: Rows[Array], up: Rows[Array]) -> Rows[Array]:
    """A row of each in turn."""
    return _paired(gate, up, _alternate)


def interleaved_levels(gate: Rows[QuantizedRows], up: Rows[QuantizedRows]) -> Rows[QuantizedRows]:
    def alternate(first: QuantizedRows, second: QuantizedRows) -> QuantizedRows:
        parts = zip(first, second, strict=True)
        return QuantizedRows(
            *(_alternate(a, b) for a, b in parts if a is not None and b is not None)
        )

    return _paired(gate, up, alternate)


def _paired(gate: Rows[T], up: Rows[T], join: Callable[[T, T], T]) -> Rows[T]:
    def read(first: Piece[T], second: Piece[T]) -> T:
        return join(first.read(), second.read())

    pairs = zip(gate.pieces, up.pieces, strict=True)
    return Rows(tuple(Piece(2 * a.rows, 2 * a.memory, partial(read, a, b)) for a, b in pairs))


def _alternate(first: Array, second: Array) -> Array:
    return np.stack([first, second], axis=1).reshape(2 * len(first), -1)
