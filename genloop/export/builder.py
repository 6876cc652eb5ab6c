"""A thin layer over onnx-ir for writing a graph from top to bottom."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import GRAPH_FILE, WEIGHTS_FILE, Precision

CONTRIB = "com.microsoft"
FLOAT_TYPES: dict[Precision, ir.DataType] = {
    "fp32": ir.DataType.FLOAT,
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
}

Shape = Sequence[int | str]


class Builder:
    def __init__(self, precision: Precision, standard: bool) -> None:
        self.float_type = FLOAT_TYPES[precision]
        self._precision = precision
        opsets, self._ir_version = ({"": 17}, 8) if standard else ({"": 21, CONTRIB: 1}, 10)
        self._graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name="step")

    def input(self, name: str, shape: Shape, dtype: ir.DataType = ir.DataType.INT32) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: ir.Value, shape: Shape, dtype: ir.DataType) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        self._graph.outputs.append(value)

    def weight(self, name: str, shape: Shape, read: Callable[[], NDArray[Any]]) -> ir.Value:
        """A float constant. A matrix is read only while it is saved, one at a time."""

        def convert() -> ir.TensorProtocol:
            try:
                with np.errstate(over="raise"):
                    values = read()
                    if values.dtype != self.float_type.numpy():
                        # Through float32: NumPy reports an overflow, and ml_dtypes does not.
                        values = np.asarray(values, np.float32).astype(self.float_type.numpy())
            except FloatingPointError as error:
                raise SetupError(
                    f"{name} overflows {self._precision}. Use another --dtype."
                ) from error
            return ir.Tensor(np.ascontiguousarray(values), self.float_type, name=name)

        if len(shape) == 1:
            # Small ones are saved inside the graph, where onnx-ir would bury our error in its own.
            return self._constant(convert())
        return self._constant(ir.LazyTensor(convert, self.float_type, ir.Shape(shape), name=name))

    def stored(
        self, name: str, shape: Shape, dtype: ir.DataType, read: Callable[[], NDArray[Any]]
    ) -> ir.Value:
        """A constant that is saved as `read` gives it."""
        tensor = ir.LazyTensor(lambda: ir.Tensor(read(), dtype), dtype, ir.Shape(shape), name=name)
        return self._constant(tensor)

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
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs)
        self._graph.append(node)
        return node.outputs

    def save(self, folder: Path) -> None:
        model = ir.Model(self._graph, ir_version=self._ir_version, producer_name="genloop")
        ir.save(model, folder / GRAPH_FILE, external_data=WEIGHTS_FILE)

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
