"""Asks the NVIDIA driver about GPUs, without CuPy and without creating a CUDA context."""

import ctypes
from pathlib import Path

_LIBRARY = "libcuda.so.1"


def gpu_count() -> int:
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def driver_library() -> Path | None:
    """The file that the loader picks for the driver's library."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    mapped = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return next((Path(line[line.index("/") :]) for line in mapped if "/libcuda.so" in line), None)
