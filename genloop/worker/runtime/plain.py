"""Any ONNX graph as a function from named arrays to named arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from genloop.device.arrays import to_host
from genloop.device.base import Array, Device
from genloop.worker.runtime.session import open_session


class PlainSession(Protocol):
    def __call__(self, inputs: Mapping[str, Array], outputs: list[str]) -> dict[str, Array]:
        """On a GPU the outputs stay there, and the next call may overwrite them."""


def open_plain_session(graph: Path, device: Device, repeats_shapes: bool) -> PlainSession:
    """With `repeats_shapes`, a GPU replays CUDA graphs for the input shapes that come often."""
    if not device.is_gpu:
        return _CpuSession(graph)
    from genloop.device.cuda import CudaDevice  # These import CuPy.
    from genloop.worker.runtime.plain_cuda import CudaSession

    assert isinstance(device, CudaDevice)
    return CudaSession(graph, device, repeats_shapes)


class _CpuSession:
    def __init__(self, graph: Path) -> None:
        self._session = open_session(graph)

    def __call__(self, inputs: Mapping[str, Array], outputs: list[str]) -> dict[str, Array]:
        arrays = self._session.run(outputs, {name: to_host(a) for name, a in inputs.items()})
        return dict(zip(outputs, arrays, strict=True))
