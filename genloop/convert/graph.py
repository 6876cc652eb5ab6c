"""An ONNX file's graph, and the questions with which it is read backwards from its logits.

Every node that computes has to be asked for by name, and may have only the attributes and inputs
that are listed here. Nodes that only rearrange values are passed over: a change to one of those
scrambles the logits of any prompt, so the probes find it.
"""

from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import InlinePass

from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Precision

Floats = NDArray[Any]

_OLDEST_OPSET = 13  # Before it, Softmax had another meaning.
_REARRANGING = {"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# With these, exporters work out sizes from shapes. None of them orders two numbers, so a size
# cannot begin to behave differently past some length.
_SIZING = _REARRANGING | {"Add", "Cast", "Concat", "ConstantOfShape", "Div", "Equal", "Gather"}
_SIZING |= {"Mul", "Range", "Slice", "Where"}

_ANY = None
"""The attribute may have any value, since the code that asks for the node reads it."""
_NORM: dict[str, tuple[object, ...] | None] = {"axis": (-1,), "epsilon": _ANY, "stash_type": (1,)}
_ATTRIBUTES: dict[str, dict[str, tuple[object, ...] | None]] = {
    "Attention": {
        "is_causal": _ANY,
        "kv_num_heads": _ANY,
        "q_num_heads": _ANY,
        "scale": _ANY,
        "softcap": (0,),
    },
    "Cast": {"to": _ANY},
    "Concat": {"axis": _ANY},
    "ConstantOfShape": {"value": _ANY},
    "Gather": {"axis": (0,)},
    "Gelu": {"approximate": ("none", "tanh")},
    "Gemm": {"alpha": (1,), "beta": (1,), "transA": (0,), "transB": _ANY},
    "GroupQueryAttention": {
        "do_rotary": _ANY,
        "kv_num_heads": _ANY,
        "local_window_size": _ANY,
        "num_heads": _ANY,
        "qk_norm_epsilon": _ANY,
        "rotary_interleaved": (0,),
        "scale": _ANY,
        "sliding_window_cache": (0, 1),
        "softcap": (0,),
    },
    "LayerNormalization": _NORM,
    "RMSNormalization": _NORM,
    "ReduceMean": {"axes": _ANY, "keepdims": (1,), "noop_with_empty_axes": (0,)},
    "ReduceSum": {"keepdims": _ANY},
    "RotaryEmbedding": {"interleaved": (0,), "num_heads": _ANY, "rotary_embedding_dim": (0,)},
    "Shape": {"end": _ANY, "start": _ANY},
    "SimplifiedLayerNormalization": _NORM,
    "SkipLayerNormalization": {"epsilon": _ANY},
    "SkipSimplifiedLayerNormalization": {"epsilon": _ANY},
    "Softmax": {"axis": (-1, 3)},
    "ScatterND": {"reduction": ("none",)},
    "Split": {"axis": (-1, 2), "num_outputs": _ANY},
    "Trilu": {"upper": (1,)},
}
_INPUTS = {
    "Attention": range(6),
    "FastGelu": range(1),
    "Gelu": range(1),
    "GroupQueryAttention": (*range(9), 14, 15),
    "SkipLayerNormalization": range(4),
    "SkipSimplifiedLayerNormalization": range(3),
}
"""Which inputs may be given, for the operators that have further ones."""


class MismatchError(SetupError):
    """The file does not compute what genloop's own graph would, so trying again will not help."""


def refuse(where: ir.Node | ir.Value | None, problem: str) -> NoReturn:
    node = where.producer() if isinstance(where, ir.Value) else where
    if node is not None:
        raise MismatchError(f"Its {node.op_type} node {node.name or ''!r} {problem}.")
    raise MismatchError(f"Its tensor {where.name if where is not None else ''!r} {problem}.")


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def data_files(model: ir.Model) -> list[Path]:
    """The files that hold the model's external data."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    tensors += [attribute(node, "value") for node in model.graph]
    return sorted({Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor)})


class Graph:
    def __init__(self, model: ir.Model) -> None:
        if model.opset_imports.get("", 0) < _OLDEST_OPSET:
            raise MismatchError(f"Its opset is older than {_OLDEST_OPSET}.")
        if model.functions:
            InlinePass()(model)  # A function's name says nothing of what its body does.
        self._inputs = {value.name: value for value in model.graph.inputs}
        self._outputs = {value.name: value for value in model.graph.outputs}
        self._sizes: set[ir.Value] = set()
        if "input_ids" not in self._inputs or "logits" not in self._outputs:
            raise MismatchError("It has no input named input_ids, or no output named logits.")
        self.logits = self._outputs["logits"]
        weights = (value.const_value for value in model.graph.initializers.values())
        types = {tensor.dtype for tensor in weights if tensor is not None}
        if types & {ir.DataType.BFLOAT16, ir.DataType.INT8, ir.DataType.UINT8}:
            raise MismatchError("Its weights are quantized or bf16, and not fp32 or fp16.")
        # An fp16 file may keep some constants in fp32, and do some of its work in it.
        self.precision: Precision = "fp16" if ir.DataType.FLOAT16 in types else "fp32"
        self._lossless_casts = {ir.DataType.FLOAT} | (types & {ir.DataType.FLOAT16})

    def source(self, value: ir.Value | None) -> ir.Value:
        """The value before any nodes that only rearranged it, or cast it without loss."""
        if value is None:
            raise MismatchError("One of its nodes lacks an input.")
        while (node := value.producer()) is not None and not node.domain:
            if node.op_type not in _REARRANGING and not self._is_lossless_cast(node):
                break
            self.check_sizes(*node.inputs[1:])
            value = node.inputs[0]
            assert value is not None
        return value

    def find(self, value: ir.Value | None, *kinds: str, output: int | None = 0) -> ir.Node | None:
        """The node that computes `value` as that output, if it is of one of these kinds."""
        source = self.source(value)
        node = source.producer()
        if node is None or node.op_type not in kinds or output not in (None, source.index()):
            return None
        if node.domain not in ("", "com.microsoft"):
            refuse(node, f"is of the domain {node.domain!r}")
        allowed = _ATTRIBUTES.get(node.op_type, {})
        for name, given in node.attributes.items():
            values = allowed.get(name, ())
            if values is not _ANY and given.value not in values:
                refuse(node, f"has {name} = {given.value!r}")
        for index, given_input in enumerate(node.inputs):
            if given_input is not None and index not in _INPUTS.get(node.op_type, [index]):
                refuse(node, f"has the further input {given_input.name!r}")
        return node

    def need(self, value: ir.Value | None, *kinds: str) -> ir.Node:
        node = self.find(value, *kinds)
        if node is None:
            refuse(self.source(value), f"stands where a known model has {' or '.join(kinds)}")
        return node

    def need_operand(self, node: ir.Node, *kinds: str) -> tuple[ir.Node, ir.Value | None]:
        """Of a commutative node: the operand that is of one of these kinds, and the other one."""
        first, second = node.inputs
        found = self.find(first, *kinds)
        return (found, second) if found is not None else (self.need(second, *kinds), first)

    def check_same(self, value: ir.Value | None, expected: ir.Value | None) -> None:
        if self.source(value) is not self.source(expected):
            refuse(self.source(value), f"stands in place of {self.source(expected).name!r}")

    def has_input(self, name: str) -> bool:
        return name in self._inputs

    def input(self, name: str) -> ir.Value:
        if name not in self._inputs:
            raise MismatchError(f"It has no input named {name}.")
        return self._inputs[name]

    def check_output(self, name: str, value: ir.Value | None) -> None:
        if name not in self._outputs:
            raise MismatchError(f"It has no output named {name}.")
        self.check_same(self._outputs[name], value)

    def check_sizes(self, *values: ir.Value | None) -> None:
        """Check that these values follow from shapes and constants, and not from any tokens."""
        for value in values:
            if value is None or value in self._sizes or self.constant(value) is not None:
                continue
            node = value.producer()
            if node is None or node.domain or node.op_type not in {"Shape", *_SIZING}:
                refuse(value, "stands where a known model works out a size")
            if node.op_type != "Shape":
                self.check_sizes(*node.inputs)
            self._sizes.add(value)

    def constant(self, value: ir.Value | None) -> Floats | None:
        """The array that `value` always holds. External data is mapped, and not yet read."""
        if value is None:
            return None
        node = value.producer()
        if node is None or node.op_type == "Constant":
            tensor = ir.convenience.get_const_tensor(value)
            return None if tensor is None else _as_array(tensor)
        if node.op_type not in ("Identity", "Transpose") and not self._is_lossless_cast(node):
            return None
        array = self.constant(node.inputs[0])
        if array is None or node.op_type != "Transpose":
            return array
        return array.transpose(attribute(node, "perm"))

    def weight(self, value: ir.Value | None, rank: int) -> Floats:
        array = self.constant(value)
        if array is None or array.ndim != rank or array.dtype not in (np.float16, np.float32):
            refuse(value, f"stands where a known model has a weight of rank {rank}")
        return array

    def number(self, value: ir.Value | None) -> float:
        array = self.constant(value)
        if array is None or array.size != 1:
            refuse(value, "stands where a known model has a number")
        return float(array.item())

    def split_constant(self, node: ir.Node) -> tuple[ir.Value | None, ir.Value | None]:
        """A commutative node's operands, with the constant last."""
        first, second = node.inputs
        return (first, second) if self.constant(first) is None else (second, first)

    def operand(self, value: ir.Value | None, kind: str, number: float) -> ir.Value | None:
        """The x for which `value` is `kind(x, number)`."""
        node = self.need(value, kind)
        x, constant = self.split_constant(node) if kind in ("Add", "Mul") else node.inputs
        self.check_number(node, self.number(constant), number)
        return x

    def check_number(self, node: ir.Node, found: float, expected: float) -> None:
        """Check that the two differ by no more than rounding to the file's precision explains."""
        tolerance = 1e-6 if self.precision == "fp32" else 1e-3
        if not np.isclose(found, expected, rtol=tolerance, atol=0):
            refuse(node, f"uses {found:.7g}, where a known model uses {expected:.7g}")

    def _is_lossless_cast(self, node: ir.Node) -> bool:
        return node.op_type == "Cast" and attribute(node, "to") in self._lossless_casts


def _as_array(tensor: ir.TensorProtocol) -> Floats:
    if not isinstance(tensor, ir.ExternalTensor) or not tensor.size:
        return tensor.numpy()
    # onnx-ir will not follow a link, and the Hugging Face cache is made of them. ONNX Runtime
    # judges the file's paths when it loads the file for the probes.
    shape = tensor.shape.numpy()
    return np.memmap(tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, shape)
