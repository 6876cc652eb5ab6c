"""Attention over the paged cache, by a graph that has only ONNX Runtime's PagedAttention."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from genloop.device.base import Array
from genloop.worker.kernels.decoder import Attention
from genloop.worker.runtime.layout import Layout, length_bounds
from genloop.worker.runtime.session import NO_GRAPH, TRUSTED_SPANS, open_session, run_options

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

_LAYOUT = {"span_offsets": 1, "span_starts": 1, "block_table": 2, "no_slots": 1}
"""The operator's integer inputs on the device, and the rank of each."""
_CACHES = ("key_cache", "value_cache")


class PagedAttention:
    """It only attends. The queries are already rotated, and the new keys are in the cache."""

    def __init__(
        self,
        sizes: Attention,
        window: int | None,
        block_size: int,
        is_bf16: bool,
        device: "CudaDevice",
    ) -> None:
        self._sizes = sizes
        self._block_shape = (block_size, sizes.kv_heads, sizes.head_size)
        self._gpu = device.index
        self._half = TensorProto.BFLOAT16 if is_bf16 else TensorProto.FLOAT16
        self._session = open_session(
            Path("PagedAttention"),
            device.index,
            TRUSTED_SPANS,
            one_node_graph(sizes, window, self._half),
            user_compute_stream=str(device.stream.ptr),
            arena_extend_strategy="kSameAsRequested",
        )
        self._binding = self._session.io_binding()
        self._options = run_options(NO_GRAPH)
        self._query_shape = (0, 0)

    def begin_step(self, layout: Layout, on_device: dict[str, Array], queries: Array) -> None:
        """Bind what all the layers share."""
        binding, sizes = self._binding, self._sizes
        for name in _LAYOUT:
            array = on_device[name]
            binding.bind_input(name, "cuda", self._gpu, np.int32, array.shape, array.data.ptr)
        context = int(layout["positions"].max()) + 1
        binding.bind_cpu_input("length_bounds", length_bounds(layout, context))
        place = ("cuda", self._gpu, self._half)
        tokens = len(layout["positions"])
        self._query_shape = (tokens, sizes.heads * sizes.head_size)
        binding.bind_input("queries", *place, self._query_shape, queries.data.ptr)
        # The operator wants new keys and values, but stores none of a token whose slot is -1.
        key_shape = (tokens, sizes.kv_heads * sizes.head_size)
        binding.bind_input("unused", *place, key_shape, queries.data.ptr)

    def __call__(self, key_cache: Array, value_cache: Array, attended: Array) -> None:
        place = ("cuda", self._gpu, self._half)
        shape = (key_cache.nbytes // (2 * math.prod(self._block_shape)), *self._block_shape)
        self._binding.bind_output("attended", *place, self._query_shape, attended.data.ptr)
        for name, cache in zip(_CACHES, (key_cache, value_cache), strict=True):
            self._binding.bind_input(name, *place, shape, cache.data.ptr)
            self._binding.bind_output(f"same_{name}", *place, shape, cache.data.ptr)
        self._session.run_with_iobinding(self._binding, self._options)


def one_node_graph(sizes: Attention, window: int | None, half: int) -> bytes:
    inputs = ["queries", "unused", "unused", *_CACHES, "span_offsets", "span_starts", "block_table"]
    no_rotary_tables = ["", ""]
    no_sinks_norms_or_scales = [""] * 5
    inputs += [*no_rotary_tables, "no_slots", *no_sinks_norms_or_scales, "length_bounds"]
    outputs = {"attended": 2} | {f"same_{name}": 4 for name in _CACHES}
    node = helper.make_node(
        "PagedAttention",
        inputs,
        list(outputs),
        domain="com.microsoft",
        num_heads=sizes.heads,
        kv_num_heads=sizes.kv_heads,
        local_window_size=window or -1,
        scale=float(sizes.scale),
    )

    def declared(kind: int, ranks: dict[str, int]) -> list[ValueInfoProto]:
        return [helper.make_tensor_value_info(n, kind, [None] * rank) for n, rank in ranks.items()]

    halves = declared(half, {"queries": 2, "unused": 2} | dict.fromkeys(_CACHES, 4))
    integers = declared(TensorProto.INT32, _LAYOUT | {"length_bounds": 1})
    graph = helper.make_graph([node], "attention", halves + integers, declared(half, outputs))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())
