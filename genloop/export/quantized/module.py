"""The tensors of one quantized linear layer, and what the formats' readers have in common."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from genloop.export.quantized.config import OTHER_COPY
from genloop.export.quantized.matrix import pack_nibbles, unpack_nibbles
from genloop.export.rows import Array
from genloop.export.weights import FLOATS, Weights
from genloop.protocol.errors import SetupError

# The sizes that ONNX Runtime has kernels for on both devices.
_BLOCKS = (128, 64, 32, 16)


@dataclass(frozen=True)
class StoredModule:
    weights: Weights
    name: str
    rows: int
    width: int

    def has(self, part: str) -> bool:
        return self.tensor(part) in self.weights

    def tensor(self, part: str) -> str:
        return f"{self.name}.{part}"

    def shape(self, part: str) -> tuple[int, ...]:
        return self.weights.shape(self.tensor(part))

    def claim_matrix(self, part: str, shape: tuple[int, ...], dtype: str) -> str:
        """Check the tensor that holds the weights, and return its name."""
        self.weights.claim_packed(self.tensor(part), shape, dtype, self.rows * self.width)
        return self.tensor(part)

    def claim(self, part: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> str:
        """Check a tensor that holds no parameters of the model, such as scales."""
        dtype = self.weights.dtype(self.tensor(part))
        if dtype not in dtypes:
            self.refuse(f"{part} is {dtype}, and not {' or '.join(dtypes)}")
        self.weights.claim_packed(self.tensor(part), shape, dtype, parameters=0)
        return self.tensor(part)

    def packed_bits(self, part: str, axis: int) -> int:
        """The bits of a weight, where `axis` of this int32 tensor runs along a row of them."""
        shape = self.shape(part)
        bits = 32 * shape[axis] / self.width if len(shape) == 2 else 0
        if bits not in (4, 8):
            self.refuse(f"{part} has shape {shape}, which is not 4 or 8 bits for each weight")
        return int(bits)

    def block_within(self, group: int) -> int:
        """The largest block that lies within one group. A group's scale is repeated for each."""
        for block in _BLOCKS:
            if group % block == 0 and self.width % block == 0:
                return block
        self.refuse(f"rows of {self.width} in groups of {group} are not multiples of 16")

    def by_block(self, by_group: Array, group: int) -> Array:
        """Scales or zero points with a column for each group, given one for each block."""
        return by_group[:, np.arange(0, self.width, self.block_within(group)) // group]

    def column_order(self, part: str, group: int) -> Array | None:
        """The order that brings each group's columns together, if act-order has spread them.

        The tensor gives each column's group.
        """
        if not self.has(part):
            return None
        groups = self.weights.read(self.claim(part, (self.width,), ("I32", "I64")))
        # compressed-tensors leaves -1 in one that it did not use.
        if np.all(groups == -1):
            return None
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(self.width) // group):
            self.refuse(f"{part} does not put {group} columns in each group")
        return None if np.array_equal(order, np.arange(self.width)) else order

    def refuse(self, cause: str) -> NoReturn:
        raise SetupError(f"The quantized layer {self.name} cannot be read: {cause}. {OTHER_COPY}")


def reordered(values: Array, bits: int, order: Array | None) -> Array:
    """Packed levels with their columns in this order."""
    if order is None:
        return values
    if bits == 8:
        return values.take(order, axis=1)
    return pack_nibbles(unpack_nibbles(values).take(order, axis=1))
