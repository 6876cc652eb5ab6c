"""A chain of kernels as a CUDA graph. CuPy cannot overlap kernels or change a graph's arguments."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from genloop.device.cuda import CudaDevice
from genloop.device.kernel_call import KernelCall

_OVERLAP = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class KernelGraph:
    """Its first kernel, and its last if it has one, get new arguments at every launch."""

    def __init__(
        self,
        device: CudaDevice,
        first: KernelCall,
        middle: Sequence[KernelCall],
        last: KernelCall | None,
    ) -> None:
        self._stream = driver.CUstream(device.stream.ptr)
        self._nodes: list[Any] = []

        # CuPy's capture would destroy the graph that the nodes belong to, once it is instantiated.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(*driver.cuStreamBeginCapture(self._stream, mode))
        try:
            self._queue(first, is_changed=True)
            for call in middle:
                self._queue(call)
            if last:
                self._queue(last, is_changed=True)
        finally:
            [graph] = _checked(*driver.cuStreamEndCapture(self._stream))
        [self._executable] = _checked(*driver.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, driver.cuGraphDestroy, graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable)

    def launch(self, first: KernelCall, last: KernelCall | None) -> None:
        """Launches that are already queued keep the arguments that they were given."""
        for node, call in zip(self._nodes, filter(None, (first, last)), strict=True):
            node_call = driver.CUDA_KERNEL_NODE_PARAMS()
            node_call.func = call.kernel.kernel.ptr
            node_call.gridDimX, node_call.gridDimY, node_call.gridDimZ = call.grid
            node_call.blockDimX, node_call.blockDimY, node_call.blockDimZ = call.threads, 1, 1
            node_call.sharedMemBytes = call.shared_bytes
            arguments = _packed(call)
            node_call.kernelParams = arguments.ctypes.data
            _checked(*driver.cuGraphExecKernelNodeSetParams(self._executable, node, node_call))
        _checked(*driver.cuGraphLaunch(self._executable, self._stream))

    def _queue(self, call: KernelCall, is_changed: bool = False) -> None:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = call.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = call.threads, 1, 1
        config.sharedMemBytes = call.shared_bytes
        config.hStream = self._stream
        if call.starts_early:
            overlap = driver.CUlaunchAttribute()
            overlap.id = _OVERLAP
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [overlap]
            config.numAttrs = 1
        arguments = _packed(call)
        _checked(*driver.cuLaunchKernelEx(config, call.kernel.kernel.ptr, arguments.ctypes.data, 0))
        if is_changed:
            # What the next node would depend on is the node that has just been added.
            _, _, _, dependencies, *_ = _checked(*driver.cuStreamGetCaptureInfo(self._stream))
            self._nodes.append(driver.CUgraphNode(int(dependencies[0])))


def _packed(call: KernelCall) -> Any:
    """A pointer to each argument, followed by the arguments in 8 bytes each."""
    count = len(call.arguments)
    packed = np.empty(2 * count, np.int64)
    packed[count:] = [*map(_word, call.arguments)]
    packed[:count] = packed.ctypes.data + 8 * np.arange(count, 2 * count)
    return packed


def _word(argument: Any) -> int:
    if isinstance(argument, np.ndarray):
        return int(argument.ctypes.data)
    if argument is None or isinstance(argument, int | np.integer):
        return int(argument or 0)
    return int(argument.data.ptr)


def _checked(status: Any, *results: Any) -> tuple[Any, ...]:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"A CUDA call failed with {status.name}")
    return results
