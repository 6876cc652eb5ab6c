"""Attention for the two graphs of an encoder-decoder model, by ONNX Runtime's fused operator.

The encoder's graph returns the keys and values that each decoder layer attends to, so they are
computed once for a request. The tensors have the names that optimum gives them.
"""

from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir

from genloop.export.attention import Attention, Qkv
from genloop.export.builder import CONTRIB, Builder, Shape
from genloop.export.decoder import AttentionSpec, Decoder
from genloop.export.operators import Operators
from genloop.export.standard_attention import MASKED, StandardAttention

_PARTS = ("key", "value")


class EncoderAttention(Attention):
    """Every token sees every other. Rows of text are padded on the right."""

    def __init__(self, graph: Builder, decoder: Decoder, operators: Operators) -> None:
        super().__init__(graph, decoder, operators)
        self._bias: ir.Value | None = None

    def input_ids(self) -> ir.Value:
        graph = self._graph
        ids = graph.input("input_ids", ["batch", "tokens"])
        mask = graph.input("attention_mask", ["batch", "tokens"])
        self._batch_and_tokens = graph.op("Shape", ids)
        self._bias = _padding_bias(graph, mask, self._batch_and_tokens)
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

    def add_bias(self, bias: ir.Value) -> None:
        """Add `[heads, tokens, tokens]` to the scores of every layer."""
        self._bias = self._graph.op("Add", self._bias, bias)

    def attend(self, qkv: list[ir.Value]) -> ir.Value:
        graph = self._graph
        rows = [_rows(graph, x, self._batch_and_tokens) for x in qkv]
        return _attend(graph, self._decoder, rows, self._bias)[0]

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

    def __init__(self, graph: Builder, decoder: Decoder, operators: Operators) -> None:
        super().__init__(graph, decoder, operators)
        self._bias = _mask_as_bias(graph, graph.op("Squeeze", self._visible[0], graph.integers(1)))

    def add_bias(self, bias: ir.Value) -> None:
        """Add `[heads, tokens, past + tokens]` to the scores of every layer's self-attention."""
        self._bias = self._graph.op("Add", self._bias, bias)

    def __call__(
        self,
        spec: AttentionSpec,
        qkv: Qkv,
        qk_norms: Sequence[ir.Value] = (),
        sinks: ir.Value | None = None,
    ) -> ir.Value:
        assert not any([qk_norms, sinks, spec.rotary, spec.window])
        graph, decoder = self._graph, self._decoder
        rows = [_rows(graph, x, self._batch_and_tokens) for x in self.split(spec, qkv)]
        names = [f"{spec.layer}.decoder.{part}" for part in _PARTS]
        shape = _shape(decoder.heads, decoder.head_size, "past")
        pasts = [graph.input(f"past_key_values.{name}", shape, graph.float_type) for name in names]
        attended, *presents = _attend(graph, decoder, rows, self._bias, pasts)
        shape = _shape(decoder.heads, decoder.head_size, "past + tokens")
        for name, present in zip(names, presents, strict=True):
            graph.output(f"present.{name}", present, shape, graph.float_type)
        return attended

    def cross(self, layer: int, query: ir.Value, is_padded: bool = True) -> ir.Value:
        """Unless `is_padded`, every row has the same number of encoder tokens."""
        graph, decoder = self._graph, self._decoder
        shape = _shape(decoder.heads, decoder.head_size)
        key, value = (
            graph.input(f"past_key_values.{layer}.encoder.{part}", shape, graph.float_type)
            for part in _PARTS
        )
        operands = [_rows(graph, query, self._batch_and_tokens), key, value]
        return _attend(graph, decoder, operands, self._encoder_padding if is_padded else None)[0]

    @cached_property
    def _encoder_padding(self) -> ir.Value:
        mask = self._graph.input("encoder_attention_mask", ["batch", "source"])
        return _padding_bias(self._graph, mask, self._batch_and_tokens)


def _shape(heads: int, size: int, tokens: str = "source") -> Shape:
    return ["batch", heads, tokens, size]


def _heads(graph: Builder, x: ir.Value, batch_and_tokens: ir.Value, heads: int) -> ir.Value:
    """From packed tokens to `[batch, heads, tokens, head size]`."""
    shape = graph.op("Concat", batch_and_tokens, graph.integers(heads, -1), axis=0)
    return graph.op("Transpose", graph.op("Reshape", x, shape), perm=[0, 2, 1, 3])


def _rows(graph: Builder, x: ir.Value, batch_and_tokens: ir.Value) -> ir.Value:
    """From packed tokens to `[batch, tokens, width]`."""
    return graph.op("Reshape", x, graph.op("Concat", batch_and_tokens, graph.integers(-1), axis=0))


def _mask_as_bias(graph: Builder, visible: ir.Value) -> ir.Value:
    return graph.op("Where", visible, graph.scalar(0), graph.scalar(MASKED))


def _padding_bias(graph: Builder, mask: ir.Value, batch_and_tokens: ir.Value) -> ir.Value:
    """A `[batch, 1, tokens, keys]` that hides the keys for which `mask` has a 0."""
    op, integers = graph.op, graph.integers
    visible = op("Unsqueeze", op("Cast", mask, to=int(ir.DataType.BOOL)), integers(1, 2))
    tokens = op("Gather", batch_and_tokens, integers(1))
    return op("Expand", _mask_as_bias(graph, visible), op("Concat", tokens, integers(1), axis=0))


def _attend(
    graph: Builder,
    half: Decoder,
    qkv: list[ir.Value],
    bias: ir.Value | None,
    pasts: Sequence[ir.Value] = (),
) -> list[ir.Value]:
    """The query is `_rows`, and the key and the value are either that or `_heads`.

    `bias` is added to the scores. The result is packed tokens, and a present for each past.
    """
    attended, *presents = graph.ops(
        1 + len(pasts),
        "MultiHeadAttention",
        *(*qkv, None, None, bias, *pasts),
        domain=CONTRIB,
        num_heads=half.heads,
        scale=half.attention_scale or half.head_size**-0.5,
    )
    packed = graph.op("Reshape", attended, graph.integers(-1, half.heads * half.head_size))
    return [packed, *presents]
