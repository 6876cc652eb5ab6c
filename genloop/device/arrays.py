"""Helpers for an array that may be NumPy's or CuPy's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from genloop.device.base import Array


def is_on_gpu(array: object) -> bool:
    # If CuPy has not been imported, this cannot be one of its arrays.
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def module_of(array: Array) -> Any:
    return sys.modules["cupy"] if is_on_gpu(array) else np


def to_host(array: Array) -> Array:
    if not is_on_gpu(array):
        return array
    with array.device:
        return array.get()


@contextlib.contextmanager
def working_on(array: Array) -> Iterator[Any]:
    """Its module, with its GPU made current."""
    with array.device if is_on_gpu(array) else contextlib.nullcontext():
        yield module_of(array)


def widen_bf16(bits: Array) -> Array:
    """Float32 from BF16's bits, which are a float32's upper half."""
    with working_on(bits):
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)


def narrow_to_bf16(values: Array) -> Array:
    """The bits of the nearest BF16, with ties to even."""
    with working_on(values) as xp:
        values = values.astype(np.float32, order="C")
        bits = values.view(np.uint32)
        rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
        # Rounding could carry a NaN into infinity or zero.
        return xp.where(xp.isnan(values), np.uint32(0x7FC0), rounded).astype(np.uint16)
