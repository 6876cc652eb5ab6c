"""ONNX files with other exporters' signatures, made by varying genloop's standard graph."""

from unittest import mock

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from genloop.export import graph as step_graph
from genloop.export.attention import Attention
from genloop.export.builder import CONTRIB
from genloop.export.checkpoint import read_decoder
from genloop.export.standard_attention import StandardAttention
from genloop.export.weights import Weights
from genloop.protocol.manifest import Target


def _cache_tensors(graph, decoder, layer, head_size):
    """The layer's two pasts, and a function that declares its presents."""

    def shape(length):
        return ["batch", decoder.kv_heads, length, head_size]

    def declare(presents):
        for part, present in zip(("key", "value"), presents, strict=True):
            graph.output(f"present.{layer}.{part}", present, shape("total"), graph.float_type)
        return presents

    names = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
    return [graph.input(name, shape("past"), graph.float_type) for name in names], declare


class Cacheless(StandardAttention):
    def _extend_cache(self, layer, key, value):
        return [key, value]

    def wanted(self, x):
        return x


class Appending(Cacheless):
    """As optimum and mobius: a pair of tensors a layer, which new tokens are appended to."""

    def _extend_cache(self, layer, key, value):
        pasts, declare = _cache_tensors(self._graph, self._decoder, layer, self._decoder.head_size)
        pairs = zip(pasts, (key, value), strict=True)
        return declare([self._graph.op("Concat", past, new, axis=2) for past, new in pairs])


class GroupQuery(Cacheless):
    """As onnxruntime-genai: each row's length is its mask's sum, and the head size is symbolic."""

    def __init__(self, graph, decoder, operators):
        Attention.__init__(self, graph, decoder, operators)
        op, int32 = graph.op, int(ir.DataType.INT32)
        self._ids = graph.input("input_ids", ["batch", "tokens"])
        mask = graph.input("attention_mask", ["batch", "total"])
        self._batch_and_tokens = op("Shape", self._ids)
        sums = op("ReduceSum", op("Cast", mask, to=int32), graph.integers(1), keepdims=0)
        width = op("Gather", op("Shape", mask), graph.scalar(1, ir.DataType.INT64))
        self._lengths = (
            op("Sub", sums, graph.scalar(1, ir.DataType.INT32)),
            op("Cast", width, to=int32),
        )

    def __call__(self, spec, qkv, qk_norms=(), sinks=None):
        graph, decoder = self._graph, self._decoder
        pasts, declare = _cache_tensors(graph, decoder, spec.layer, "kv_cache_dim")
        attended, *presents = graph.ops(
            3,
            "GroupQueryAttention",
            *(
                self._unpacked(qkv, -1),
                None,
                None,
                *pasts,
                *self._lengths,
                *self._tables(spec.rotary),
            ),
            domain=CONTRIB,
            num_heads=decoder.heads,
            kv_num_heads=decoder.kv_heads,
            do_rotary=1,
        )
        declare(presents)
        return graph.op("Reshape", attended, graph.integers(-1, spec.qkv_sizes[0]))


# The attention, the ids' type, and the inputs that the graph works out for itself.
FLAVOURS = {
    "optimum": (Appending, TensorProto.INT64, []),
    "mobius": (Appending, TensorProto.INT64, []),
    "genai": (GroupQuery, TensorProto.INT64, []),
    "past, positions from the mask": (Appending, TensorProto.INT64, ["position_ids"]),
    "past, positions that ignore padding": (Appending, TensorProto.INT64, ["columns"]),
    "full, masked": (Cacheless, TensorProto.INT64, []),
    "full, ids alone": (Cacheless, TensorProto.INT32, ["position_ids", "attention_mask"]),
}


def _constant(name, value):
    return helper.make_node("Constant", [], [name], value_int=value)


def _positions(counted):
    """Each new token's position, as the number of `counted` entries before it."""
    return [
        helper.make_node("CumSum", [counted, "one"], ["before"], exclusive=1),
        helper.make_node("Shape", ["input_ids"], ["new"], start=1),
        helper.make_node("Neg", ["new"], ["first"]),
        helper.make_node("Shape", [counted], ["end"], start=1),
        helper.make_node("Constant", [], ["axes"], value_ints=[1]),
        helper.make_node("Slice", ["before", "first", "end", "axes"], ["position_ids"]),
    ]


def _ones(like, name):
    return [
        helper.make_node("Shape", [like], [f"{name}.shape"]),
        helper.make_node("Expand", ["one", f"{name}.shape"], [name]),
    ]


def write_merged_decoder(checkpoint, path):
    """As optimum's decoder_model_merged.onnx: `use_cache_branch` picks one of two graphs.

    The first ignores the past. The second fails unless it is given exactly one new token.
    """
    model = onnx.load(write_graph(checkpoint, "optimum", path))
    graph = model.graph
    pasts = [value.name for value in graph.input if value.name.startswith("past")]

    def integers(name, *values):
        return helper.make_node("Constant", [], [name], value_ints=values)

    def branch(name, prelude, replaced):
        own = {output for node in (*prelude, *graph.node) for output in node.output}
        renamed = {tensor: f"{name}/{tensor}" for tensor in own if tensor}
        body = helper.make_graph([*prelude, *graph.node], name, [], graph.output)
        for index, node in enumerate(body.node):
            inputs = [replaced.get(i, i) if index >= len(prelude) else i for i in node.input]
            node.input[:] = [renamed.get(tensor, tensor) for tensor in inputs]
            node.output[:] = [renamed.get(tensor, tensor) for tensor in node.output]
        for output in body.output:
            output.name = renamed[output.name]
        return body

    emptied = [integers("start", 0), integers("past_axis", 2)]
    for past in pasts:
        arguments = [past, "start", "start", "past_axis"]
        emptied.append(helper.make_node("Slice", arguments, [f"no_{past}"]))
    one_token = [
        integers("column", 0, 1),
        helper.make_node("Reshape", ["input_ids", "column"], ["one_id"]),
    ]
    choice = helper.make_node(
        "If",
        ["use_cache_branch"],
        [output.name for output in graph.output],
        then_branch=branch("with_past", one_token, {"input_ids": "one_id"}),
        else_branch=branch("no_past", emptied, {past: f"no_{past}" for past in pasts}),
    )
    del graph.node[:]
    del graph.value_info[:]
    graph.node.append(choice)
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    onnx.save(model, path)
    return path


def write_graph(checkpoint, flavour, path, device="cpu", precision=None, logits="logits"):
    attention, ids_type, implied = FLAVOURS[flavour]
    decoder = read_decoder(checkpoint)
    path.parent.mkdir(parents=True, exist_ok=True)
    with mock.patch.object(step_graph, "StandardAttention", attention):
        target = Target(device, precision, "onnxruntime")
        step_graph.StepGraph(decoder, Weights(checkpoint), target).save(path.parent)
    model = onnx.load(path.with_name("model.onnx"))
    for name in ("model.onnx", "model.onnx.data"):
        path.with_name(name).unlink()

    graph, prelude = model.graph, [_constant("one", 1)]
    if "attention_mask" in implied:
        prelude += _ones("input_ids", "attention_mask")
    if "position_ids" in implied:
        prelude += _positions("attention_mask")
    if "columns" in implied:
        prelude += _ones("attention_mask", "columns") + _positions("columns")
    made = {name for node in prelude for name in node.output}
    for value in list(graph.input):
        if value.name in made:
            graph.input.remove(value)
        elif value.type.tensor_type.elem_type == TensorProto.INT32:
            value.type.tensor_type.elem_type = ids_type

    flat = graph.output.pop()
    graph.node[-1].output[0] = "flat"
    nodes = [
        *prelude,
        *graph.node,
        helper.make_node("Shape", ["input_ids"], ["rows"]),
        helper.make_node("Constant", [], ["rest"], value_ints=[decoder.vocabulary]),
        helper.make_node("Concat", ["rows", "rest"], ["unflat"], axis=0),
        helper.make_node("Reshape", ["flat", "unflat"], [logits]),
    ]
    del graph.node[:]
    graph.node.extend(nodes)
    shape = ["batch", "tokens", decoder.vocabulary]
    graph.output.append(
        helper.make_tensor_value_info(logits, flat.type.tensor_type.elem_type, shape)
    )
    model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
    onnx.save(model, path, format="protobuf", save_as_external_data=flavour in ("genai", "mobius"))
    return path
