"""Reads a `Decoder` from an exported graph, which stays the definition of the model.

The nodes must be exactly those of a dense Llama-like model, in order, with no input or attribute
that the kernels do not implement.
"""

from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from genloop.protocol import adapters
from genloop.worker.kernels.decoder import (
    Activation,
    Attention,
    Decoder,
    Format,
    Layer,
    Linear,
    Lora,
    NotCoveredError,
)

_LAYOUT = ["span_offsets", "span_starts", "block_table"]
_BITS: dict[int, Format] = {4: "int4", 8: "int8"}


class _Node(NamedTuple):
    inputs: list[str]
    """Those after the first, padded with empty names."""
    outputs: Sequence[str]
    attributes: dict[str, Any]


class _LoraNodes(NamedTuple):
    shrink: onnx.NodeProto
    mask: onnx.NodeProto
    expand: onnx.NodeProto


def read_covered(path: Path) -> tuple[onnx.ModelProto, Decoder]:
    """The graph without its large weights, and what it computes. Raises NotCoveredError."""
    try:
        model = onnx.load(path, load_external_data=False)
    except DecodeError as error:
        raise NotCoveredError("the graph cannot be read") from error
    try:
        return model, _Matcher(model.graph).decoder()
    except NotCoveredError as error:
        raise NotCoveredError(f"the graph is not a dense Llama-like one, as {error}") from None


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotCoveredError(otherwise)


def _without_lora(
    nodes: Sequence[onnx.NodeProto],
) -> tuple[dict[str, _LoraNodes], list[onnx.NodeProto]]:
    """The nodes of each LoRA update, by the value that it is added to, and all the other nodes."""
    producers = {node.output[0]: node for node in nodes}
    updates, taken = {}, set()
    for node in nodes:
        select = producers.get(node.input[0]) if node.op_type == "Gemm" else None
        if select and select.op_type == "Where":
            mask, shrink = (producers[name] for name in select.input[:2])
            updates[node.input[2]] = _LoraNodes(shrink, mask, node)
            taken |= {each.output[0] for each in (shrink, mask, select, node)}
    return updates, [node for node in nodes if node.output[0] not in taken]


class _Matcher:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._updates, base_nodes = _without_lora(graph.node)
        self._nodes = deque(base_nodes)
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._epsilons: set[float] = set()
        self._value = ""
        """The output of the last node, which the next must take as its first input."""
        self._stream = ""

    def decoder(self) -> Decoder:
        _require(self._nodes, "it is empty")
        embedding = self._value = self._nodes[0].input[0]
        _require(
            self._take("Gather").inputs[0] == "input_ids", "it does not start with an embedding"
        )
        scale = self._tensor(self._take("Mul").inputs[0]) if self._next_is("Mul") else None
        _require(not (scale and scale.dims), "its embedding is scaled by channel")
        self._stream = self._value
        gain = self._note_norm(self._take("SimplifiedLayerNormalization", ["epsilon"]), 0)
        layers = []
        while not self._next_is("Gather"):
            layers.append(self._layer(gain))
            gain = self._add_and_norm()
        _require(self._take("Gather").inputs[0] == "logit_rows", "it gathers between its layers")
        head = self._linear()
        if self._next_is("Cast"):
            self._take("Cast", ["to"])
        _require(not (self._updates or head.lora), "it has LoRA outside its layers' products")
        _require(self._value == "logits", "it changes the logits after its head")
        _require(len(self._epsilons) == 1, "its norms differ in epsilon")
        return Decoder(
            is_bf16=self._tensor(embedding).data_type == onnx.TensorProto.BFLOAT16,
            epsilon=self._epsilons.pop(),
            embedding=embedding,
            embedding_scale=scale.name if scale else "",
            layers=tuple(layers),
            final_gain=gain,
            head=head,
        )

    def _layer(self, attention_gain: str) -> Layer:
        qkv = self._linear()
        known = ["num_heads", "kv_num_heads", "do_rotary", "local_window_size", "scale"]
        inputs, _, attributes = self._take("PagedAttention", [*known, "qk_norm_epsilon"], arity=17)
        keys, values, key_cache, value_cache, *layout, cos, sin, slots, sinks = inputs[:11]
        query_gain, key_gain, *cache_scales = inputs[11:15]
        is_plain = layout == _LAYOUT and not any([keys, values, slots, sinks, *cache_scales])
        _require(is_plain and attributes.get("do_rotary"), "its attention is of another kind")
        heads, kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
        head_size = qkv.outputs // (heads + 2 * kv_heads)
        # A block's shared memory holds no more.
        fits = head_size <= 128 or (head_size <= 256 and heads <= 4 * kv_heads)
        _require(fits, f"it has {heads // kv_heads} heads of {head_size} for each key head")
        attention = Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rotary_size=2 * self._tensor(cos).dims[1],
            scale=attributes.get("scale") or head_size**-0.5,
            qk_epsilon=attributes.get("qk_norm_epsilon", 1e-6),
        )
        window = attributes.get("local_window_size", -1)
        attention_out = self._linear()
        post_attention_gain = self._post_norm()
        mlp_gain = self._add_and_norm()
        gate_and_value = self._linear()
        activation = self._gated()
        mlp_out = self._linear()
        return Layer(
            attention_gain=attention_gain,
            qkv=qkv,
            attention=attention,
            query_gain=query_gain,
            key_gain=key_gain,
            cos=cos,
            sin=sin,
            key_cache=key_cache,
            value_cache=value_cache,
            window=window if window > 0 else None,
            attention_out=attention_out,
            post_attention_gain=post_attention_gain,
            mlp_gain=mlp_gain,
            gate_and_value=gate_and_value,
            activation=activation,
            mlp_out=mlp_out,
            post_mlp_gain=self._post_norm(),
        )

    def _gated(self) -> Activation:
        if not self._next_is("Split"):
            self._take("SwiGLU", arity=1)
            return "silu"
        _, value = self._take("Split", ["axis"]).outputs
        self._take("FastGelu", arity=1)
        _require(self._take("Mul").inputs[0] == value, "its gate multiplies something else")
        return "gelu_tanh"

    def _post_norm(self) -> str:
        operator = "SimplifiedLayerNormalization"
        if not self._next_is(operator):
            return ""
        return self._note_norm(self._take(operator, ["epsilon"]), 0)

    def _add_and_norm(self) -> str:
        node = self._take("SkipSimplifiedLayerNormalization", ["epsilon"], arity=3)
        _require(node.inputs[0] == self._stream, "a norm adds something else than the residual")
        self._stream = node.outputs[-1]
        return self._note_norm(node, 1)

    def _note_norm(self, node: _Node, gain_index: int) -> str:
        self._epsilons.add(node.attributes["epsilon"])
        return str(self._tensor(node.inputs[gain_index]).name)

    def _linear(self) -> Linear:
        x = self._value
        if self._next_is("MatMulNBits"):
            fields = self._integer_matrix()
        elif self._next_is("MatMulBlockQuantizedFp8Weight"):
            fields = self._fp8_matrix()
        else:
            (weights, bias, *_), _, attributes = self._take("Gemm", ["transB"], arity=3)
            _require(attributes.get("transB"), "a matrix is stored transposed")
            outputs, inputs = self._tensor(weights).dims
            fields = {"outputs": outputs, "inputs": inputs, "weights": weights, "bias": bias}
        if self._next_is("Add") and not fields.get("bias"):
            fields["bias"] = self._tensor(self._take("Add").inputs[0]).name
        if self._value in self._updates:
            _require("format" not in fields, "it has LoRA on quantized weights")
            fields["lora"] = self._lora(x)
        linear = Linear(**fields)
        sizes = (linear.inputs, linear.group)
        _require(
            not any(size % linear.weights_per_load for size in sizes),
            f"a matrix's width or group is no multiple of {linear.weights_per_load}",
        )
        return linear

    def _lora(self, x: str) -> Lora:
        shrink, mask, expand = self._updates.pop(self._value)
        is_plain = (
            shrink.op_type == "Gemm" and shrink.input[0] == x and mask.input[1] == adapters.INPUT
        )
        _require(is_plain, "it has LoRA of another kind")
        self._value = expand.output[0]
        a = self._tensor(shrink.input[1])
        return Lora(rank=a.dims[0], a=a.name, b=expand.input[1], own_ranks=mask.input[0])

    def _integer_matrix(self) -> dict[str, Any]:
        known = ["K", "N", "bits", "block_size", "accuracy_level"]
        (weights, scales, zero_points, *_), _, sizes = self._take("MatMulNBits", known, arity=4)
        _require(sizes["bits"] in _BITS, f"it has weights of {sizes['bits']} bits")
        if zero_points:
            is_packed = self._tensor(zero_points).data_type == onnx.TensorProto.UINT8
            _require(is_packed and sizes["bits"] == 4, "its zero points are not of 4 bits")
        return {
            "outputs": sizes["N"],
            "inputs": sizes["K"],
            "format": _BITS[sizes["bits"]],
            "group": sizes["block_size"],
            "weights": weights,
            "scales": scales,
            "zero_points": zero_points,
        }

    def _fp8_matrix(self) -> dict[str, Any]:
        node = self._take("MatMulBlockQuantizedFp8Weight", ["block_size"], arity=3)
        outputs, inputs = self._tensor(node.inputs[0]).dims
        return {
            "outputs": outputs,
            "inputs": inputs,
            "format": "fp8",
            "group": node.attributes.get("block_size", 128),
            "weights": node.inputs[0],
            "scales": node.inputs[1],
        }

    def _next_is(self, operator: str) -> bool:
        return bool(self._nodes) and self._nodes[0].op_type == operator

    def _take(self, operator: str, attributes: Collection[str] = (), arity: int = 2) -> _Node:
        """The next node. It may have up to `arity` inputs, and only these attributes."""
        _require(self._nodes, f"it ends where a {operator} would be")
        node = self._nodes.popleft()
        _require(node.op_type == operator, f"it has a {node.op_type} where a {operator} would be")
        is_chained = node.input[0] == self._value and len(node.input) <= arity
        _require(is_chained, f"its {operator} has other inputs")
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        for name in given:
            _require(name in attributes, f"its {operator} has the attribute {name}")
        self._value = node.output[0]
        return _Node([*node.input[1:], *[""] * arity], node.output, given)

    def _tensor(self, name: str) -> onnx.TensorProto:
        _require(name in self._tensors, f"its {name} is computed, and is no weight")
        tensor: onnx.TensorProto = self._tensors[name]
        return tensor
