"""Reads ranges of a safetensors file's tensors.

The library maps the file, so that all that it has read stays in the process's resident memory, and
it gives NumPy no 8-bit floats. So it only checks the file.
"""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from genloop.export.rows import Array
from genloop.protocol.errors import SetupError

_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    """As safetensors names it, such as BF16."""
    shape: tuple[int, ...]
    size: int
    """In bytes."""

    def read(self) -> Array:
        return self._read(0, self.shape)

    def read_rows(self, start: int, stop: int) -> Array:
        row_shape = self.shape[1:]
        return self._read(start * math.prod(row_shape), (stop - start, *row_shape))

    def _read(self, first_element: int, shape: tuple[int, ...]) -> Array:
        values = np.empty(shape, _TYPES[self.dtype])
        with self.path.open("rb") as file:
            file.seek(self.offset + first_element * values.itemsize, os.SEEK_SET)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise SetupError(f"{self.path} was cut short while it was read. Fetch it again.")
        return values


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        safe_open(path, framework="numpy")
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{path} cannot be read ({error}). Fetch it again.") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, fields in header.items():
        first, end = fields["data_offsets"]
        shape = tuple(fields["shape"])
        tensors[name] = StoredTensor(path, start + first, fields["dtype"], shape, end - first)
    return tensors
