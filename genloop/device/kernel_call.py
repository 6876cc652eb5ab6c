"""One launch of a CUDA kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class KernelCall(NamedTuple):
    kernel: Any
    """A CuPy RawKernel."""
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: tuple[Any, ...]
    """CuPy arrays, NumPy arrays in pinned memory, integers, and None for a null pointer."""
    starts_early: bool = False
    """Whether it may start while the kernel before it runs, by programmatic dependent launch."""


Launcher = Callable[[KernelCall], object]


class Deferred(NamedTuple):
    """A step's logits, and the launch that is still to compute them, if it has been held back."""

    logits: Any
    launch: Launcher | None = None
    """Queues the step and then the given kernel, as one CUDA graph."""


def launch(kernel: Any, grid: tuple[int, ...], threads: int, arguments: tuple[Any, ...]) -> None:
    """Queue a CuPy RawKernel by itself. Integers must be NumPy's, so that their size is known."""
    null = np.intp(0)  # CuPy does not pass None as a null pointer.
    kernel(grid, (threads,), tuple(null if each is None else each for each in arguments))
