"""A thin layer over onnx-ir for writing a graph from top to bottom."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from genloop.export.rows import Array, Rows, as_fp32, as_rows
from genloop.export.saving import Progress, WeightsFile
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import GRAPH_FILE, WEIGHTS_FILE, Precision

CONTRIB = "com.microsoft"
FLOAT_TYPES: dict[Precision, ir.DataType] = {
    "fp32": ir.DataType.FLOAT,
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
}

_MAX_BYTES_IN_GRAPH = 256

Shape = Sequence[int | str]


class Constant(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: ir.DataType


class Builder:
    def __init__(
        self,
        precision: Precision,
        standard: bool,
        graph: ir.Graph | None = None,
        weights_file: str = WEIGHTS_FILE,
    ) -> None:
        """To add to a `graph` that has been saved, give the new weights a file of their own."""
        self.float_type = FLOAT_TYPES[precision]
        self._precision = precision
        opsets, self._ir_version = ({"": 17}, 8) if standard else ({"": 21, CONTRIB: 1}, 10)
        self._graph = graph or ir.Graph([], [], nodes=[], opset_imports=opsets, name="step")
        self._file = WeightsFile(weights_file)

    def input(self, name: str, shape: Shape, dtype: ir.DataType = ir.DataType.INT32) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: ir.Value, shape: Shape, dtype: ir.DataType) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        self._graph.outputs.append(value)

    def weight(self, name: str, shape: Sequence[int], read: Callable[[], Array]) -> ir.Value:
        """A float constant. It is read only while it is saved, in pieces if `read` is `Rows`."""
        rows = as_rows(read, shape).map(lambda values: self.to_float_type(name, values))
        return self.stored(name, shape, self.float_type, rows)

    def stored(
        self, name: str, shape: Sequence[int], dtype: ir.DataType, read: Callable[[], Array]
    ) -> ir.Value:
        """A constant that is saved as `read` gives it."""
        if math.prod(shape) * dtype.bitwidth // 8 <= _MAX_BYTES_IN_GRAPH:
            return self._constant(ir.Tensor(np.ascontiguousarray(read()), dtype, name=name))
        rows = as_rows(read, shape).map(lambda values: [values])
        return self.stored_together([Constant(name, shape, dtype)], rows)[0]

    def stored_together(
        self, constants: Sequence[Constant], rows: Rows[Sequence[Array]]
    ) -> list[ir.Value]:
        """Constants that have as many rows each, and that one reading gives."""
        if constants[0].name not in self._graph.initializers:
            tensors = [self._file.place(*constant) for constant in constants]
            self._file.fill(tensors, rows)
            for tensor in tensors:
                self._constant(tensor)
        return [self._graph.initializers[constant.name] for constant in constants]

    def to_float_type(self, name: str, values: Array) -> Array:
        if values.dtype == self.float_type.numpy():
            return values
        try:
            with np.errstate(over="raise"):
                # Through float32: NumPy reports an overflow, and ml_dtypes does not.
                return as_fp32(values).astype(self.float_type.numpy(), copy=False)
        except FloatingPointError as error:
            raise SetupError(f"{name} overflows {self._precision}. Use another --dtype.") from error

    def integers(self, *values: int) -> ir.Value:
        return self._constant(ir.Tensor(np.array(values, np.int64), name=f"integers{list(values)}"))

    def scalar(self, value: float, dtype: ir.DataType | None = None) -> ir.Value:
        dtype = dtype or self.float_type
        return self._constant(
            ir.Tensor(np.array(value, dtype.numpy()), name=f"{dtype.name}({value})")
        )

    def widened(self, x: ir.Value) -> ir.Value:
        return x if self._precision == "fp32" else self.op("Cast", x, to=int(ir.DataType.FLOAT))

    def narrowed(self, x: ir.Value) -> ir.Value:
        return x if self._precision == "fp32" else self.op("Cast", x, to=int(self.float_type))

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.ops(1, kind, *inputs, **attributes)[0]

    def ops(
        self, outputs: int, kind: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node that has several outputs."""
        if domain:
            self._graph.opset_imports.setdefault(domain, 1)
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs)
        self._graph.append(node)
        return node.outputs

    def save(self, folder: Path, progress: Progress = lambda _: None) -> None:
        self._file.write(folder, progress)
        model = ir.Model(self._graph, ir_version=self._ir_version, producer_name="genloop")
        ir.save(model, folder / GRAPH_FILE)

    def _constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        assert tensor.name
        if tensor.name not in self._graph.initializers:
            value = ir.Value(
                name=tensor.name,
                type=ir.TensorType(tensor.dtype),
                shape=ir.Shape(tensor.shape.numpy()),
                const_value=tensor,
            )
            self._graph.register_initializer(value)
        return self._graph.initializers[tensor.name]
