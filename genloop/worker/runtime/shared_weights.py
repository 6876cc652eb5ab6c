"""Puts a graph's weights in GPU memory that both ONNX Runtime and the fused kernels read."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from genloop.device.base import Array
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import require_file

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice


class SharedWeights:
    """ONNX Runtime would make a copy of its own of an initializer. So they become inputs."""

    def __init__(self, model: onnx.ModelProto, folder: Path, device: "CudaDevice") -> None:
        """`model` is changed to take its weights as inputs."""
        self._gpu = device.index
        self._weights: list[onnx.TensorProto] = []
        self.arrays: dict[str, Array] = {}
        """The bytes of each initializer, by name."""
        constants: list[onnx.TensorProto] = []
        for tensor in model.graph.initializer:
            self.arrays[tensor.name] = device.adopt(read_bytes(tensor, folder))
            # Sizes must stay on the host, and a scalar is too small to matter.
            is_weight = tensor.dims and tensor.data_type != onnx.TensorProto.INT64
            (self._weights if is_weight else constants).append(tensor)
        model.graph.input.extend(
            onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
            for weight in self._weights
        )
        del model.graph.initializer[:]
        model.graph.initializer.extend(constants)
        device.synchronize()

    def bind(self, binding: Any) -> None:
        for weight in self._weights:
            pointer = self.arrays[weight.name].data.ptr
            shape = tuple(weight.dims)
            binding.bind_input(weight.name, "cuda", self._gpu, weight.data_type, shape, pointer)


def read_bytes(weight: onnx.TensorProto, folder: Path) -> Array:
    if not uses_external_data(weight):
        return np.frombuffer(weight.raw_data, np.uint8)
    place = ExternalDataInfo(weight)
    path = require_file(folder, place.location)
    try:
        return np.memmap(path, np.uint8, "r", place.offset or 0, place.length)
    except ValueError as error:
        raise SetupError(f"{path} is cut short. Export the model again.") from error
