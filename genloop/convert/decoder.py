"""Reads a whole decoder from a graph, and refuses a graph that computes anything else.

No name of a node or a weight is trusted, and no config: a weight is whatever stands in its place.
"""

from dataclasses import dataclass

import onnx_ir as ir

from genloop.convert.attention import Attention, read_attention
from genloop.convert.blocks import (
    Linear,
    Norm,
    is_linear,
    read_activation,
    read_linear,
    read_stream,
    read_stream_norm,
)
from genloop.convert.graph import Floats, Graph, MismatchError, refuse
from genloop.convert.masks import check_positions


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: tuple[Linear, ...]
    """Two for a gated MLP: the gate, then the value."""
    activation: str
    mlp_out: Linear


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: Floats
    positions: Floats | None
    layers: list[Layer]
    final_norm: Norm
    head: Linear


def read_decoder(graph: Graph) -> Decoder:
    head = read_linear(graph, graph.logits)
    final_norm, stream = read_stream_norm(graph, head.input)
    layers: list[Layer] = []
    while any(is_linear(graph, addend) for addend in stream.inputs[:2]):
        layer, stream = _layer(graph, stream)
        layers.insert(0, layer)
    embedding, positions = _embeddings(graph, stream)
    if not layers:
        raise MismatchError("It has no layers.")
    for index, layer in enumerate(layers):
        _check_caches(graph, index, layer.attention)
    return Decoder(
        embedding=embedding, positions=positions, layers=layers, final_norm=final_norm, head=head
    )


def _layer(graph: Graph, stream: ir.Node) -> tuple[Layer, ir.Node]:
    """The layer that wrote `stream`, and the stream before it."""
    mlp_out, middle = _update(graph, stream)
    activation, mlp_in = _mlp(graph, mlp_out.input)
    attention_out, before = _update(graph, middle)
    attention = read_attention(graph, attention_out.input)
    qkv = (attention.query.linear, attention.key.linear, attention.value)
    layer = Layer(
        attention_norm=_shared_norm(graph, qkv, before),
        attention=attention,
        attention_out=attention_out,
        mlp_norm=_shared_norm(graph, mlp_in, middle),
        mlp_in=mlp_in,
        activation=activation,
        mlp_out=mlp_out,
    )
    return layer, before


def _update(graph: Graph, stream: ir.Node) -> tuple[Linear, ir.Node]:
    """The linear layer whose output was added to the stream, and the stream before that."""
    residual, update = stream.inputs[:2]
    if is_linear(graph, residual):
        residual, update = update, residual
    return read_linear(graph, update), read_stream(graph, residual)


def _mlp(graph: Graph, value: ir.Value | None) -> tuple[str, tuple[Linear, ...]]:
    product = graph.find(value, "Mul")
    gated: tuple[Linear, ...] = ()
    if product is not None and is_linear(graph, product.inputs[1]):
        value, gated = product.inputs[0], (read_linear(graph, product.inputs[1]),)
    activation, x = read_activation(graph, value)
    return activation, (read_linear(graph, x), *gated)


def _shared_norm(graph: Graph, linears: tuple[Linear, ...], stream: ir.Node) -> Norm:
    """The norm of `stream` that all these layers read."""
    for linear in linears:
        graph.check_same(linear.input, linears[0].input)
    norm, normalized = read_stream_norm(graph, linears[0].input)
    if normalized is not stream:
        refuse(normalized, "is normalized in place of the residual stream")
    return norm


def _embeddings(graph: Graph, stream: ir.Node) -> tuple[Floats, Floats | None]:
    tokens, positions = stream, None
    if stream.op_type != "Gather":
        tokens, by_position = (graph.need(addend, "Gather") for addend in stream.inputs[:2])
        check_positions(graph, by_position.inputs[1])
        positions = graph.weight(by_position.inputs[0], rank=2)
    graph.check_same(tokens.inputs[1], graph.input("input_ids"))
    return graph.weight(tokens.inputs[0], rank=2), positions


def _check_caches(graph: Graph, index: int, attention: Attention) -> None:
    """Check that the layer reads and extends its own past, if the file has any."""
    if not (attention.caches or graph.has_input("past_key_values.0.key")):
        return
    if len(attention.caches) != 2:
        raise MismatchError(f"Its layer {index} does not keep both its keys and its values.")
    for part, (past, present) in zip(("key", "value"), attention.caches, strict=True):
        graph.check_same(past, graph.input(f"past_key_values.{index}.{part}"))
        graph.check_output(f"present.{index}.{part}", present)
