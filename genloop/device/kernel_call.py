"""One launch of a CUDA kernel, as data."""

from collections.abc import Callable
from typing import Any, NamedTuple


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
