"""Attention for the two graphs of an encoder-decoder model, in standard operators.

The encoder's graph returns the keys and values that each decoder layer attends to, so they are
computed once for a request. The tensors have the names that optimum gives them.
"""

import onnx_ir as ir

from genloop.export.attention import Attention
from genloop.export.builder import Builder, Shape
from genloop.export.decoder import Decoder
from genloop.export.operators import Operators
from genloop.export.standard_attention import MASKED, StandardAttention

_PARTS = ("key", "value")


class EncoderAttention(Attention):
    """Every token sees every other. Rows of text are padded on the right."""

    def __init__(self, graph: Builder, decoder: Decoder, operators: Operators) -> None:
        super().__init__(graph, decoder, operators)
        self.bias: ir.Value | None = None
        """A family may set this `[heads, tokens, tokens]`, to add it to the scores."""
        self._mask: ir.Value | None = None

    def input_ids(self) -> ir.Value:
        graph = self._graph
        ids = graph.input("input_ids", ["batch", "tokens"])
        self._mask = graph.input("attention_mask", ["batch", "tokens"])
        self._batch_and_tokens = graph.op("Shape", ids)
        return graph.op("Reshape", ids, graph.integers(-1))

    def pack(self, x: ir.Value) -> ir.Value:
        """In place of `input_ids`, start from vectors that are `[batch, tokens, hidden]`."""
        graph = self._graph
        self._batch_and_tokens = graph.op("Shape", x, end=2)
        return graph.op("Reshape", x, graph.integers(-1, self._decoder.hidden))

    def positions(self) -> ir.Value:
        op = self._graph.op
        rows = op("Expand", self._places(), self._batch_and_tokens)
        return op("Reshape", rows, self._graph.integers(-1))

    def distance(self) -> ir.Value:
        """How many places each key lies before each query, as `[tokens, tokens]`."""
        graph, places = self._graph, self._places()
        return graph.op("Sub", graph.op("Unsqueeze", places, graph.integers(1)), places)

    def attend(self, qkv: list[ir.Value]) -> ir.Value:
        graph, encoder = self._graph, self._decoder
        query, key, value = (_heads(graph, x, self._batch_and_tokens, encoder.heads) for x in qkv)
        return _attend(graph, encoder, query, key, value, self._mask, self.bias)

    def give_to_decoder(
        self, layer: int, key_and_value: list[ir.Value], heads: int, size: int
    ) -> None:
        """Return the keys and values of a decoder layer with so many heads of this size."""
        graph = self._graph
        for part, x in zip(_PARTS, key_and_value, strict=True):
            output = _heads(graph, x, self._batch_and_tokens, heads)
            name = f"present.{layer}.encoder.{part}"
            graph.output(name, output, _shape(heads, size), graph.float_type)

    def _places(self) -> ir.Value:
        graph = self._graph
        zero, one = (graph.scalar(n, ir.DataType.INT64) for n in (0, 1))
        return graph.op("Range", zero, graph.op("Gather", self._batch_and_tokens, one), one)


class DecoderAttention(StandardAttention):
    """A decoder's attention to its own past, and to the encoder's output."""

    def cross(self, layer: int, query: ir.Value, is_padded: bool = True) -> ir.Value:
        """Unless `is_padded`, every row has the same number of encoder tokens."""
        graph, decoder = self._graph, self._decoder
        shape = _shape(decoder.heads, decoder.head_size)
        key, value = (
            graph.input(f"past_key_values.{layer}.encoder.{part}", shape, graph.float_type)
            for part in _PARTS
        )
        mask = self._input("encoder_attention_mask", ["batch", "source"]) if is_padded else None
        query = _heads(graph, query, self._batch_and_tokens, decoder.heads)
        return _attend(graph, decoder, query, key, value, mask)


def _shape(heads: int, size: int) -> Shape:
    return ["batch", heads, "source", size]


def _heads(graph: Builder, x: ir.Value, batch_and_tokens: ir.Value, heads: int) -> ir.Value:
    """From packed tokens to `[batch, heads, tokens, head size]`."""
    shape = graph.op("Concat", batch_and_tokens, graph.integers(heads, -1), axis=0)
    return graph.op("Transpose", graph.op("Reshape", x, shape), perm=[0, 2, 1, 3])


def _attend(
    graph: Builder,
    half: Decoder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    mask: ir.Value | None,
    bias: ir.Value | None = None,
) -> ir.Value:
    """Attention to every key that `mask` has a 1 for. It returns packed tokens."""
    op = graph.op
    query = op("Mul", query, graph.scalar(half.attention_scale or half.head_size**-0.5))
    scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
    if bias is not None:
        scores = op("Add", scores, bias)
    if mask is not None:
        visible = op("Unsqueeze", op("Cast", mask, to=int(ir.DataType.BOOL)), graph.integers(1, 2))
        scores = op("Where", visible, scores, graph.scalar(MASKED))
    attended = op("MatMul", op("Softmax", scores, axis=-1), value)
    attended = op("Transpose", attended, perm=[0, 2, 1, 3])
    return op("Reshape", attended, graph.integers(-1, half.heads * half.head_size))
