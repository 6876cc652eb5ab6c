"""The recurrent state of a graph's linear attention. `runtime.state` fills its inputs."""

import functools

import onnx_ir as ir

from genloop.export.builder import FLOAT_TYPES, Builder, Shape
from genloop.protocol.manifest import Precision, StateTensor


class RecurrentState:
    def __init__(self, graph: Builder, precision: Precision) -> None:
        self._graph = graph
        self.precision = precision
        """That of the activations."""
        self.tensors: list[StateTensor] = []
        """Those that the graph updates in place, for the manifest."""

    @functools.cached_property
    def offsets(self) -> ir.Value:
        """Where each row's tokens begin among the packed ones, and where the last row's end."""
        return self._graph.input("state_offsets", ["state_rows + 1"])

    def read(self, tensor: StateTensor) -> ir.Value:
        self.tensors.append(tensor)
        shape: Shape = ["state_rows", *tensor.shape]
        return self._graph.input(tensor.name, shape, FLOAT_TYPES[tensor.precision])

    def write(self, tensor: StateTensor, updated: ir.Value) -> None:
        shape: Shape = ["state_rows", *tensor.shape]
        self._graph.output(tensor.output, updated, shape, FLOAT_TYPES[tensor.precision])
