"""NVIDIA's libraries, reached without CuPy and without creating a CUDA context."""

import ctypes
import sys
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


def preload_compiler(cuda_major: int) -> None:
    """Load the NVRTC of this CUDA from pip's packages, where CuPy 13 does not look for it.

    Where pip has none, CuPy's own search finds the system's or reports that there is none.
    """
    pattern = f"nvidia/*/lib/libnvrtc.so.{cuda_major}"
    if library := next((path for folder in sys.path for path in Path(folder).glob(pattern)), None):
        # NVRTC opens its builtins by name, and not every release looks beside itself.
        for path in (*library.parent.glob("libnvrtc-builtins.so.*"), library):
            ctypes.CDLL(str(path))
