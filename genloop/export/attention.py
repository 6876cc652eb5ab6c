"""How a graph takes its tokens and its cache, and the two operators that update a cache in place.

Attention takes and returns packed tokens, `[tokens, width]`, so the rest of a graph never pads.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.export.builder import CONTRIB, Builder, Shape
from genloop.export.decoder import AttentionSpec, Decoder
from genloop.export.operators import Operators
from genloop.export.rotary import Rotary
from genloop.protocol.manifest import CacheTensor, layer_caches

Qkv = ir.Value | list[ir.Value]
"""The queries, keys and values, either side by side in one tensor or as three."""


class Attention:
    def __init__(self, graph: Builder, decoder: Decoder, operators: Operators) -> None:
        self._graph = graph
        self._decoder = decoder
        self._operators = operators
        self._rotaries: list[Rotary] = []
        self._inputs: dict[str, ir.Value] = {}
        self.caches: list[CacheTensor] = []
        """Those that the graph updates in place, for the manifest."""

    def input_ids(self) -> ir.Value:
        return self._input("input_ids", ["tokens"])

    def positions(self) -> ir.Value:
        return self._input("positions", ["tokens"])

    def wanted(self, x: ir.Value) -> ir.Value:
        """The tokens of `x` that need logits."""
        return self._graph.op("Gather", x, self._graph.input("logit_rows", ["logit_count"]))

    def __call__(
        self,
        spec: AttentionSpec,
        qkv: Qkv,
        qk_norms: Sequence[ir.Value] = (),
        sinks: ir.Value | None = None,
    ) -> ir.Value:
        """`qk_norms` are the gains of a norm of each query and key head. `sinks` has a logit for
        each head, which takes part in its softmax and has no value."""
        raise NotImplementedError

    def split(self, spec: AttentionSpec, qkv: Qkv) -> list[ir.Value]:
        """The queries, the keys and the values, each by itself."""
        if isinstance(qkv, list):
            return list(qkv)
        return list(self._graph.ops(3, "Split", qkv, self._graph.integers(*spec.qkv_sizes), axis=1))

    def _input(self, name: str, shape: Shape, dtype: ir.DataType = ir.DataType.INT32) -> ir.Value:
        """An input that several layers may ask for."""
        if name not in self._inputs:
            self._inputs[name] = self._graph.input(name, shape, dtype)
        return self._inputs[name]

    def _tables(self, rotary: Rotary | None) -> list[ir.Value | None]:
        """The cosines and the sines. Layers that turn alike share them."""
        if rotary is None:
            return [None, None]
        if rotary not in self._rotaries:
            self._rotaries.append(rotary)
        name, context = f"rope.{self._rotaries.index(rotary)}", self._decoder.context
        shape = (context, len(rotary.frequencies))
        return [
            self._graph.weight(f"{name}.cos", shape, lambda: rotary.table(np.cos, context)),
            self._graph.weight(f"{name}.sin", shape, lambda: rotary.table(np.sin, context)),
        ]

    def _attend(
        self,
        kind: str,
        spec: AttentionSpec,
        qkv: Qkv,
        cache_shape: Shape,
        inputs: Sequence[ir.Value | None],
        **attributes: Any,
    ) -> ir.Value:
        graph = self._graph
        is_owner = spec.cache_of is None
        names = layer_caches(spec.layer if spec.cache_of is None else spec.cache_of)
        caches = [self._input(name, cache_shape, graph.float_type) for name, _ in names]
        parts = qkv if isinstance(qkv, list) else [qkv, None, None]
        attended, *updated = graph.ops(
            3 if is_owner else 1,
            kind,
            *(*parts, *caches, *inputs),
            domain=CONTRIB,
            num_heads=spec.heads,
            kv_num_heads=spec.kv_heads,
            do_rotary=int(spec.rotary is not None),
            local_window_size=spec.window or -1,
            scale=spec.scale and float(spec.scale),
            softcap=float(spec.softcap) if spec.softcap else None,
            **attributes,
        )
        # A layer that shares a cache writes again what is there. Only the owner has outputs.
        for (name, output), cache in zip(names, updated, strict=is_owner):
            self.caches.append(CacheTensor(name, spec.kv_heads, spec.head_size))
            graph.output(output, cache, cache_shape, graph.float_type)
        return attended


class PagedAttention(Attention):
    """For CUDA. `runtime.cuda` fills its inputs."""

    def __init__(self, graph: Builder, decoder: Decoder, operators: Operators) -> None:
        super().__init__(graph, decoder, operators)
        self._layout = [
            graph.input("span_offsets", ["spans + 1"]),
            graph.input("span_starts", ["spans"]),
            graph.input("block_table", ["spans", "table_width"]),
        ]
        self._bounds = graph.input("length_bounds", [3])

    def __call__(
        self,
        spec: AttentionSpec,
        qkv: Qkv,
        qk_norms: Sequence[ir.Value] = (),
        sinks: ir.Value | None = None,
    ) -> ir.Value:
        cache_shape: Shape = ["blocks", "block_size", spec.kv_heads, spec.head_size]
        norms = qk_norms or (None, None)
        inputs = [
            *self._layout,
            *self._tables(spec.rotary),
            None,
            sinks,
            *norms,
            None,
            None,
            self._bounds,
        ]
        return self._attend(
            "PagedAttention", spec, qkv, cache_shape, inputs, qk_norm_epsilon=self._decoder.epsilon
        )


class RowAttention(Attention):
    """For the CPU, whose operator wants `[rows, tokens, width]`. `runtime.cpu` fills its inputs."""

    def __init__(self, graph: Builder, decoder: Decoder, operators: Operators) -> None:
        super().__init__(graph, decoder, operators)
        self._to_padded = graph.input("to_padded", ["rows", "longest"])
        self._to_packed = graph.input("to_packed", ["tokens"])
        self._lengths = [graph.input("last_positions", ["rows"]), graph.input("length_bound", [1])]
        self._row_tokens = graph.input("row_tokens", ["rows"])

    def __call__(
        self,
        spec: AttentionSpec,
        qkv: Qkv,
        qk_norms: Sequence[ir.Value] = (),
        sinks: ir.Value | None = None,
    ) -> ir.Value:
        graph = self._graph
        # This operator copies a cache that is not also its output, so no two layers share one.
        spec = replace(spec, cache_of=None)
        if qk_norms:
            qkv = self._normed(spec, qkv, qk_norms)
        if isinstance(qkv, list):
            qkv = graph.op("Concat", *qkv, axis=1)
        padded = graph.op("Gather", qkv, self._to_padded)
        cache_shape: Shape = ["rows", spec.kv_heads, "row_length", spec.head_size]
        inputs = [*self._lengths, *self._tables(spec.rotary), None, None, sinks]
        inputs += [None, None, None, None, self._row_tokens]
        attended = self._attend("GroupQueryAttention", spec, padded, cache_shape, inputs)
        flat = graph.op("Reshape", attended, graph.integers(-1, spec.qkv_sizes[0]))
        return graph.op("Gather", flat, self._to_packed)

    def _normed(
        self, spec: AttentionSpec, qkv: Qkv, qk_norms: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Normalize each query and key head, which only the CUDA operator does by itself."""
        graph = self._graph
        parts = self.split(spec, qkv)
        for index, gain in enumerate(qk_norms):
            heads = graph.op("Reshape", parts[index], graph.integers(-1, spec.head_size))
            heads = self._operators.norm(heads, [gain])
            parts[index] = graph.op("Reshape", heads, graph.integers(-1, spec.qkv_sizes[index]))
        return parts
