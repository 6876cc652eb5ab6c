"""What the loop needs from a device."""

from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy or a CuPy array. The two share no type that a checker knows."""
Ints: TypeAlias = NDArray[np.int32]


class Device(Protocol):
    """Work is queued in order on one stream, and one thread at a time queues it."""

    is_gpu: bool

    def activate(self) -> None:
        """Direct the calling thread's array work to this device."""

    def synchronize(self) -> None:
        """Wait for all that has been queued."""

    def zeros(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Array: ...

    def adopt(self, array: Array) -> Array:
        """`array` on this device: itself if it is there already, otherwise a copy."""

    def write(self, target: Array, source: NDArray[Any]) -> None:
        """Queue a copy of host data into the contiguous `target`."""

    def take(self, source: Array, indices: Ints) -> Array:
        """Queue a gather of the INT32 `source` at these flat indices."""

    def put(self, target: Array, indices: Ints, values: Ints) -> None:
        """Queue a scatter into the INT32 `target` at these flat indices."""
