"""The host as a device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.device.arrays import to_host
from genloop.device.base import Array, Ints


class HostDevice:
    is_gpu = False

    def activate(self) -> None:
        """Every thread can use NumPy as it is."""

    def synchronize(self) -> None:
        """NumPy queues nothing."""

    def zeros(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
        return np.zeros(shape, dtype)

    def adopt(self, array: Array) -> Array:
        return to_host(array)

    def write(self, target: Array, source: NDArray[Any]) -> None:
        target[...] = source

    def take(self, source: Array, indices: Ints) -> Array:
        return source.take(indices)

    def put(self, target: Array, indices: Ints, values: Ints) -> None:
        target.put(indices, values)
