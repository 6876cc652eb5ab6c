"""Puts a graph's weights in GPU memory that both ONNX Runtime and the fused kernels read."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from genloop.device.base import Array
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import WEIGHTS_FILE

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice


class SharedWeights:
    """ONNX Runtime would make a copy of its own of an initializer. So they become inputs."""

    def __init__(self, model: onnx.ModelProto, folder: Path, device: "CudaDevice") -> None:
        """`model` is changed to take its weights as inputs."""
        self._gpu = device.index
        self._weights = list(model.graph.initializer)
        self.arrays: dict[str, Array] = {}
        """The bytes of each, by name."""
        path = folder / WEIGHTS_FILE
        for weight in self._weights:
            self.arrays[weight.name] = device.adopt(_read(weight, path))
            as_input = onnx.helper.make_tensor_value_info(
                weight.name, weight.data_type, weight.dims
            )
            model.graph.input.append(as_input)
        del model.graph.initializer[:]
        device.synchronize()

    def bind(self, binding: Any) -> None:
        for weight in self._weights:
            pointer = self.arrays[weight.name].data.ptr
            shape = tuple(weight.dims)
            binding.bind_input(weight.name, "cuda", self._gpu, weight.data_type, shape, pointer)


def _read(weight: onnx.TensorProto, path: Path) -> Array:
    if not uses_external_data(weight):
        return np.frombuffer(weight.raw_data, np.uint8)
    place = ExternalDataInfo(weight)
    try:
        return np.memmap(path, np.uint8, "r", place.offset or 0, place.length)
    except ValueError as error:
        raise SetupError(f"{path} is cut short. Export the model again.") from error
