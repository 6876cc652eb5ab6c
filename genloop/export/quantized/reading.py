"""Finds a linear layer's quantized matrix in a checkpoint, whichever format that has."""

from collections.abc import Callable

from genloop.export.quantized.column_major import read_awq, read_gptq
from genloop.export.quantized.matrix import QuantizedMatrix
from genloop.export.quantized.module import StoredModule
from genloop.export.quantized.row_major import read_row_major
from genloop.export.weights import FLOATS, Weights

PACKED_PARTS = ("qweight", "weight_packed")
"""What a module has in place of `weight`, if its levels are packed."""
# Each method's reader, and the names under which it may keep a layer's weights.
_READERS = {
    "awq": (read_awq, ["qweight"]),
    "gptq": (read_gptq, ["qweight"]),
    "fp8": (read_row_major, ["weight"]),
    "compressed-tensors": (read_row_major, ["weight_packed", "weight"]),
}


def read_quantized(
    weights: Weights, stored_name: Callable[[str], str], module: str, shape: tuple[int, int]
) -> QuantizedMatrix | None:
    """The module's matrix, which is `[out, in]`. None means that it is not stored quantized."""
    if not weights.format:
        return None
    read, parts = _READERS[weights.format.method]
    for part in parts:
        name = stored_name(f"{module}.{part}")
        if name in weights and weights.dtype(name) not in FLOATS:
            return read(
                StoredModule(weights, name.removesuffix(f".{part}"), *shape), weights.format
            )
    return None
