"""A GPU as a device, through CuPy."""

from collections.abc import Callable
from typing import Any, Self

import cupy
import numpy as np
from numpy.typing import NDArray

from genloop.device import cuda_arrays  # noqa: F401  (finds NVRTC)
from genloop.device.arrays import to_host
from genloop.device.base import Array, Event, Ints

_STAGING_BYTES = 4 << 20
_THREADS = 256
_TAKE = """
extern "C" __global__ void take(const int* source, const int* indices, int count, int* taken) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) taken[i] = source[indices[i]];
}
"""
_PUT = """
extern "C" __global__ void put(int* target, const int* indices_and_values, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) target[indices_and_values[i]] = indices_and_values[count + i];
}
"""


class _CudaEvent:
    def __init__(self, stream: Any) -> None:
        self._event = stream.record(cupy.cuda.Event())
        self._has_passed = False

    def wait(self) -> None:
        # Even a wait of no length would hand the GIL to another thread.
        if not self._has_passed:
            self._event.synchronize()
            self._has_passed = True

    def seconds_since(self, earlier: Self) -> float:
        return float(cupy.cuda.get_elapsed_time(earlier._event, self._event)) / 1000


class CudaDevice:
    is_gpu = True

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self._device = cupy.cuda.Device(index)
        self._device.use()
        # Triton copies tensors on the default stream, which a blocking stream would wait for.
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self._staging = self.pinned(_STAGING_BYTES)
        self._staged = 0
        self._spare_staging = self.pinned(_STAGING_BYTES)
        self._spare_is_free = self.record_event()
        self._take = self.compile(_TAKE, "take")
        self._put = self.compile(_PUT, "put")

    @property
    def free_memory(self) -> int:
        return int(self._device.mem_info[0])

    @property
    def total_memory(self) -> int:
        return int(self._device.mem_info[1])

    @property
    def compute_capability(self) -> int:
        return int(self._device.compute_capability)

    @property
    def multiprocessors(self) -> int:
        return int(self._device.attributes["MultiProcessorCount"])

    def select(self) -> None:
        self._device.use()

    def compile(self, source: str, name: str) -> Any:
        # Without fused multiply-adds, float32 results are NumPy's to the last bit.
        options = ("--std=c++17", "--fmad=false")
        kernel = cupy.RawKernel(source, name, options=options)
        kernel.compile()
        return kernel

    def empty(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
        return cupy.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
        return cupy.zeros(shape, dtype)

    def adopt(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray) and array.data.device_id == self.index:
            return array
        copy = cupy.empty(array.shape, array.dtype)
        self.write(copy, to_host(array))
        return copy

    def write(self, target: Array, source: NDArray[Any]) -> None:
        # A copy from pinned memory is queued without a wait, and frees the caller's array at once.
        data = np.ascontiguousarray(source).reshape(-1).view(np.uint8)
        for offset in range(0, data.size, _STAGING_BYTES):
            part = data[offset : offset + _STAGING_BYTES]
            staged = self._stage(part.size)
            staged[:] = part
            (target.data + offset).copy_from_host_async(staged.ctypes.data, part.size, self.stream)

    def copy(self, target: Array, source: Array) -> None:
        """Queue a copy of one contiguous device array to the start of another."""
        target.data.copy_from_device_async(source.data, source.nbytes, self.stream)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that a kernel can read and write at the same address, with no copy."""
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)

    def capture(self, queue_work: Callable[[], object]) -> Any:
        """The CUDA graph of what `queue_work` queues, none of which runs now.

        Other threads may go on using the GPU meanwhile.
        """
        self.stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
        try:
            queue_work()
        finally:
            graph = self.stream.end_capture()
        return graph

    def record_event(self) -> Event:
        return _CudaEvent(self.stream)

    def take(self, source: Array, indices: Ints) -> Array:
        taken = cupy.empty(indices.size, np.int32)
        arguments = (source, self.adopt(indices), np.int32(indices.size), taken)
        self._take((-(-indices.size // _THREADS),), (_THREADS,), arguments)
        return taken

    def put(self, target: Array, indices: Ints, values: Ints) -> None:
        arguments = (target, self.adopt(np.concatenate([indices, values])), np.int32(indices.size))
        self._put((-(-indices.size // _THREADS),), (_THREADS,), arguments)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def _stage(self, size: int) -> NDArray[np.uint8]:
        """Pinned memory that no queued copy is still to read."""
        if self._staged + size > _STAGING_BYTES:
            # Two buffers take turns, so that this waits for old copies and not for the whole queue.
            self._spare_is_free.wait()
            self._spare_is_free = self.record_event()
            self._staging, self._spare_staging = self._spare_staging, self._staging
            self._staged = 0
        start = self._staged
        self._staged += size
        staged: NDArray[np.uint8] = self._staging[start : start + size]
        return staged
