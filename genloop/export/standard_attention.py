"""Attention in standard operators, with the past as an input and the present as an output."""

from collections.abc import Sequence
from typing import NoReturn

import onnx_ir as ir

from genloop.export.attention import Attention, Qkv
from genloop.export.builder import Builder, Shape
from genloop.export.decoder import AttentionSpec, Decoder
from genloop.export.operators import Operators
from genloop.export.rotary import Rotary
from genloop.protocol.errors import SetupError

# Triton pays for every tensor of a call, and TensorRT takes none of over 2**31 elements.
_LAYERS_PER_TENSOR = 8
# The lowest float16. Unlike -inf it leaves a fully masked row finite.
MASKED = -65504.0


def refuse_standard_graph(feature: str) -> NoReturn:
    raise SetupError(
        f"This model has {feature}, which the standard graph lacks. It needs genloop's own "
        "graph: --backend python, and ONNX Runtime 1.32."
    )


class StandardAttention(Attention):
    """A cache tensor holds several layers' keys and values, side by side on its heads axis.
    Rows are padded on the left."""

    def __init__(self, graph: Builder, decoder: Decoder, operators: Operators) -> None:
        super().__init__(graph, decoder, operators)
        op, integers = graph.op, graph.integers
        self._ids = graph.input("input_ids", ["batch", "tokens"])
        mask = graph.input("attention_mask", ["batch", "past + tokens"])
        self._batch_and_tokens = op("Shape", self._ids)
        self._pasts: list[ir.Value] = []
        self._presents: list[ir.Value] = []
        self._turns: dict[Rotary, list[ir.Value]] = {}

        zero, one = (graph.scalar(n, ir.DataType.INT64) for n in (0, 1))
        width, tokens = (op("Gather", op("Shape", value), one) for value in (mask, self._ids))
        queries = op("Range", op("Sub", width, tokens), width, one)
        distance = op("Sub", op("Unsqueeze", queries, integers(1)), op("Range", zero, width, one))
        self.distance = distance
        """How many places each key lies before each query, as `[tokens, past + tokens]`."""
        is_real = op("Unsqueeze", op("Cast", mask, to=int(ir.DataType.BOOL)), integers(1, 2, 3))
        causal = op("And", is_real, op("GreaterOrEqual", distance, zero))
        # By window, each [batch, 1, 1, tokens, past + tokens].
        self._visible = {
            window: op("And", causal, op("Less", distance, graph.scalar(window, ir.DataType.INT64)))
            for window in sorted(set(filter(None, decoder.windows)))
        } | {0: causal}

    def input_ids(self) -> ir.Value:
        return self._graph.op("Reshape", self._ids, self._graph.integers(-1))

    def positions(self) -> ir.Value:
        return self._graph.op("Reshape", self._positions, self._graph.integers(-1))

    @property
    def _positions(self) -> ir.Value:
        return self._input("position_ids", ["batch", "tokens"])

    def wanted(self, x: ir.Value) -> ir.Value:
        """Each row's last position. A backend computes and sends whatever the graph returns."""
        rows = self._unpacked(x, self._decoder.hidden)
        last = self._graph.op("Slice", rows, *(self._graph.integers(n) for n in (-1, 2**31 - 1, 1)))
        return self._graph.op("Reshape", last, self._graph.integers(-1, self._decoder.hidden))

    def __call__(
        self,
        spec: AttentionSpec,
        qkv: Qkv,
        qk_norms: Sequence[ir.Value] = (),
        sinks: ir.Value | None = None,
    ) -> ir.Value:
        graph, op, integers, decoder = (
            self._graph,
            self._graph.op,
            self._graph.integers,
            self._decoder,
        )
        if sinks is not None:
            refuse_standard_graph("attention sinks")
        if (spec.kv_heads, spec.head_size) != (decoder.kv_heads, decoder.head_size):
            refuse_standard_graph("caches that differ by layer")
        size, group = spec.head_size, spec.heads // spec.kv_heads
        heads = [self._unpacked(part, -1, size) for part in self.split(spec, qkv)]
        for index, gain in enumerate(qk_norms):
            heads[index] = self._operators.norm(heads[index], [gain])
        query, key, value = (op("Transpose", part, perm=[0, 2, 1, 3]) for part in heads)
        key, value = self._extend_cache(spec.layer, self._rotated(key, spec), value)

        # The queries that share a key head are stacked, so keys and values are never repeated.
        query = op("Mul", self._rotated(query, spec), graph.scalar(spec.scale or size**-0.5))
        query = op("Reshape", query, integers(0, spec.kv_heads, -1, size))
        scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
        if spec.softcap:
            scores = self._operators.softcap(scores, spec.softcap)
        batch, tokens = graph.ops(2, "Split", self._batch_and_tokens, integers(1, 1))
        apart = op("Concat", batch, integers(spec.kv_heads, group), tokens, integers(-1), axis=0)
        visible = self._visible[spec.window or 0]
        masked = op("Where", visible, op("Reshape", scores, apart), graph.scalar(MASKED))
        weights = op("Reshape", op("Softmax", masked, axis=-1), op("Shape", scores))
        attended = op("Reshape", op("MatMul", weights, value), integers(0, spec.heads, -1, size))
        attended = op("Transpose", attended, perm=[0, 2, 1, 3])
        return op("Reshape", attended, integers(-1, spec.qkv_sizes[0]))

    def _unpacked(self, x: ir.Value, *trailing: int) -> ir.Value:
        graph = self._graph
        shape = graph.op("Concat", self._batch_and_tokens, graph.integers(*trailing), axis=0)
        return graph.op("Reshape", x, shape)

    def _rotated(self, x: ir.Value, spec: AttentionSpec) -> ir.Value:
        if spec.rotary is None:
            return x
        graph, op = self._graph, self._graph.op
        if spec.rotary not in self._turns:
            # Each is [batch, 1, tokens, pairs].
            self._turns[spec.rotary] = [
                op("Unsqueeze", op("Gather", table, self._positions), graph.integers(1))
                for table in self._tables(spec.rotary)
            ]
        cos, sin = self._turns[spec.rotary]
        pairs = len(spec.rotary.frequencies)
        sizes = [size for size in (pairs, pairs, spec.head_size - 2 * pairs) if size]
        first, second, *rest = graph.ops(len(sizes), "Split", x, graph.integers(*sizes), axis=3)
        return op(
            "Concat",
            op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
            op("Add", op("Mul", second, cos), op("Mul", first, sin)),
            *rest,
            axis=3,
        )

    def _extend_cache(self, layer: int, key: ir.Value, value: ir.Value) -> list[ir.Value]:
        graph, decoder = self._graph, self._decoder
        tensor, place = divmod(layer, _LAYERS_PER_TENSOR)
        parts = 2 * min(_LAYERS_PER_TENSOR, len(decoder.windows) - layer + place)

        def shape(length: str) -> Shape:
            return ["batch", parts * decoder.kv_heads, length, decoder.head_size]

        if place == 0:
            past = graph.input(f"past.{tensor}", shape("past"), graph.float_type)
            sizes = graph.integers(*[decoder.kv_heads] * parts)
            self._pasts, self._presents = list(graph.ops(parts, "Split", past, sizes, axis=1)), []
        self._presents += [
            graph.op("Concat", self._pasts.pop(0), new, axis=2) for new in (key, value)
        ]
        if not self._pasts:
            present = graph.op("Concat", *self._presents, axis=1)
            graph.output(f"present.{tensor}", present, shape("past + tokens"), graph.float_type)
        return self._presents[-2:]
