"""The step graph on a GPU, with its paged cache.

genloop's kernels run the steps that they cover: small ones, large batches and long prompts. ONNX
Runtime runs the rest, under one of its CUDA graphs if there are few tokens, and else node by node.
"""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from genloop.device.arrays import concatenate
from genloop.device.base import Array, Ints
from genloop.device.capability import precision_for
from genloop.device.cuda import CudaDevice
from genloop.device.kernel_call import Deferred
from genloop.protocol import adapters
from genloop.protocol.limits import Capacity, Limits
from genloop.protocol.manifest import StepManifest
from genloop.worker.kernels.decoder import Decoder
from genloop.worker.kernels.fused import FusedDecoder, worthwhile_tokens
from genloop.worker.kernels.large.batch import BatchDecoder
from genloop.worker.kernels.large.prefill import PrefillDecoder, fewest_tokens
from genloop.worker.runtime import sizing
from genloop.worker.runtime.cache import CacheMemory
from genloop.worker.runtime.kernel_choice import KernelChecker, find_covered
from genloop.worker.runtime.layout import (
    SHORT_CONTEXT,
    Layout,
    by_span,
    by_token,
    length_bounds,
    round_up,
)
from genloop.worker.runtime.session import (
    NO_GRAPH,
    TRUSTED_SPANS,
    exported_graph,
    open_session,
    run_options,
)
from genloop.worker.runtime.spans import Spans
from genloop.worker.runtime.state import StatePool, decode_batch_sizes

if TYPE_CHECKING:
    from genloop.worker.runtime.shared_weights import SharedWeights

_ONNX_TYPES = {"fp32": 1, "fp16": 10, "bf16": 16}
# For the arena to grow in, and for the generation model, which may not have loaded yet.
_RESERVED_BYTES = 1 << 30
# In a graph, each token reads its stream's cache for itself. Past this much extra reading, a step
# is faster without one.
_MAX_REREAD_BYTES = 2 << 30
# Beside a prompt, ONNX Runtime reads a decoding stream's cache for each query head, which
# takes about this many times as long again. A second pass costs one more read of the weights.
_REREADS_BESIDE_A_PROMPT = 3
# Linear attention takes a prompt a token at a time, unless the step's spans average this many.
_CHUNKED_SPAN_TOKENS = 32
# From this length, that costs a prompt more than a second pass does.
_SLOW_SEQUENTIAL_TOKENS = 512
_SESSION_ENTRIES = TRUSTED_SPANS | {
    # Quantized experts are repacked as they load. The arena would keep the originals' memory.
    "session.use_device_allocator_for_initializers": "1",
}
# The experts' operators would time all their kernels in each layer, for each power of two of
# tokens, which takes minutes for a real model. With this they take the first, which suits decoding.
os.environ.setdefault("ORT_FORCE_DETERMINISTIC_MOE", "1")


@dataclass(frozen=True)
class _Run:
    """A binding, with the device buffers that it points at."""

    binding: Any
    options: Any
    input_ids: Array
    layout: Array
    logits: Array


class CudaRuntime:
    def __init__(
        self, folder: Path, model: StepManifest, limits: Limits, device: CudaDevice
    ) -> None:
        """Step it from this thread only: ONNX Runtime keeps CUDA graphs by thread."""
        self._model = model
        self._bytes_per_token = model.cache_bytes_per_token
        self._device = device
        precision_for(device.compute_capability, model.precision)  # It refuses what the GPU lacks.
        self._profile = sizing.cuda_profile(device.compute_capability, device.total_memory)
        graph = exported_graph(folder)
        covered = find_covered(graph, limits, device.compute_capability)
        self._weights: SharedWeights | None = None
        if covered:
            from genloop.worker.runtime import shared_weights  # It imports onnx.

            self._weights = shared_weights.SharedWeights(covered.model, folder, device)
        self._session = open_session(
            graph,
            device.index,
            _SESSION_ENTRIES,
            covered.model.SerializeToString() if covered else None,
            user_compute_stream=str(device.stream.ptr),
            enable_cuda_graph="1",
            arena_extend_strategy="kSameAsRequested",
        )
        self._input_names = {value.name for value in self._session.get_inputs()}

        # The largest step runs first, so that the cache is sized by what its activations leave.
        self.capacity = self._size_cache(limits)
        self._logits = device.empty((self.capacity.rows, model.vocabulary), np.float16)
        self._allocate_cache(blocks=0, streams=1)
        self._run_largest_step()
        self.capacity = capacity = self._size_cache(limits)
        self._allocate_cache(capacity.blocks, capacity.max_streams)

        self._batch_sizes = _batch_sizes(capacity.rows)
        if self._state:
            self._state.warm_up()
            self._batch_sizes = decode_batch_sizes(capacity.max_streams)
        # Whether attention splits the keys is chosen at capture, and it costs a short context time.
        # So each batch size has a graph for either side.
        self._contexts = sorted({min(SHORT_CONTEXT, capacity.max_context), capacity.max_context})
        self._graphs: dict[tuple[int, int], _Run] = {}
        self._capture_graphs()
        self.fused: FusedDecoder | None = None
        self.batch: BatchDecoder | None = None
        self.prefill: PrefillDecoder | None = None
        if covered:
            self._load_kernels(covered.decoder)
        device.synchronize()

    def copy(self, copies: Ints) -> None:
        for source, target, tokens in copies.tolist():
            for stack in self._cache.stacks:
                stack[:, target, :tokens] = stack[:, source, :tokens]

    def step(self, input_ids: Array, spans: Spans) -> Array:
        if self.fused and self.fused.covers(spans):
            return self.fused.run(input_ids, spans)
        if self.batch and self.batch.covers(spans) and self._suits_a_graph(spans):
            return self.batch.run(input_ids, spans)
        if self.prefill and self.prefill.covers(spans) and not self._suits_a_graph(spans):
            return self.prefill.run(input_ids, spans)
        decoding = self._decoding_to_run_apart(spans)
        if decoding:
            # Copied, because the second pass writes to the same buffer.
            first = self.step(input_ids[:decoding], spans.select(slice(decoding))).copy()
            second = self.step(input_ids[decoding:], spans.select(slice(decoding, None)))
            return concatenate([first, second])
        return self.step_in_onnx_runtime(input_ids, spans)

    def defer(self, input_ids: Array, spans: Spans) -> Deferred:
        if self.fused and self.fused.covers(spans):
            logits = self._logits[: spans.logits.sum()]
            return Deferred(logits, functools.partial(self.fused.run, input_ids, spans))
        return Deferred(self.step(input_ids, spans))

    def step_in_onnx_runtime(self, input_ids: Array, spans: Spans) -> Array:
        context = int((spans.starts + spans.tokens).max())
        batch_size = None
        if self._suits_a_graph(spans):
            batch_size = round_up(len(input_ids), self._batch_sizes)
        if self._state:
            rows = batch_size or len(spans.starts)
            input_ids, spans = self._state.arrange(input_ids, spans, rows)
        if batch_size:
            context = round_up(context, self._contexts)
            layout = self._graph_layout(spans, batch_size, context)
            run = self._graphs[batch_size, context]
        else:
            layout = self._eager_layout(spans, context)
            run = self._prepare(self._eager_binding, layout, context, NO_GRAPH)
        self._device.copy(run.input_ids, self._device.adopt(input_ids))
        self._run(run, layout)
        return run.logits[: spans.logits.sum()]

    def _decoding_to_run_apart(self, spans: Spans) -> int:
        """How many leading one-token spans are better run in a pass of their own, if any are."""
        if self._suits_a_graph(spans):
            return 0
        count = spans.leading_decodes
        is_sequential = self._state is not None and spans.tokens.mean() < _CHUNKED_SPAN_TOKENS
        if is_sequential and spans.tokens.max() >= _SLOW_SEQUENTIAL_TOKENS:
            return count
        cached_bytes = int(spans.starts[:count].sum()) * self._bytes_per_token
        weight_bytes = 2 * self._model.parameters
        return count if _REREADS_BESIDE_A_PROMPT * cached_bytes > weight_bytes else 0

    def _size_cache(self, limits: Limits) -> Capacity:
        free_memory = max(0, self._device.free_memory - _RESERVED_BYTES)
        return sizing.size_cache(self._model, limits, self._profile, free_memory)

    def _allocate_cache(self, blocks: int, streams: int) -> None:
        # The rows that pad a batch to its graph's size write to one spare block.
        self._spare_block = blocks
        tokens = (blocks + 1, self.capacity.block_size)
        self._cache = CacheMemory(
            self._model.caches,
            lambda count, heads, size: self._device.zeros((count, *tokens, heads, size), np.uint16),
        )
        self._state = None
        if self._model.state_tensors:
            self._state = StatePool(self._model, streams, self._device)
        self._eager_binding = self._new_binding()

    def _load_kernels(self, decoder: Decoder) -> None:
        assert self._weights
        caches = {cache.name: array for cache, array in self._cache.arrays.items()}
        tensors = {"": None, **self._weights.arrays, **caches}
        shared = (decoder, tensors, self._logits, self.capacity)
        tokens = min(worthwhile_tokens(decoder), self.capacity.rows)
        checker = KernelChecker(self.step_in_onnx_runtime, self.capacity, decoder.is_bf16)
        self.fused = checker.fused(lambda: FusedDecoder(*shared, tokens, self._device))
        if not decoder.has_plain_weights:
            return
        sizes = [size for size in self._batch_sizes if size > tokens]
        if sizes:
            self.batch = checker.batch(lambda: BatchDecoder(*shared, sizes, self._device))
        if fewest_tokens(decoder) <= self.capacity.prefill_tokens:
            self.prefill = checker.prefill(lambda: PrefillDecoder(*shared, self._device))

    def _run(self, run: _Run, layout: Layout) -> None:
        self._device.write(run.layout, np.concatenate(list(layout.values()), axis=None))
        self._session.run_with_iobinding(run.binding, run.options)

    def _suits_a_graph(self, spans: Spans) -> bool:
        if self._state:
            # A graph has a row of state for each of its tokens, so it can only decode.
            return bool(spans.tokens.max() == 1)
        reread = int((spans.tokens - 1) @ spans.starts) * self._bytes_per_token
        return bool(spans.tokens.sum() <= self.capacity.rows) and reread <= _MAX_REREAD_BYTES

    def _eager_layout(self, spans: Spans, context: int) -> Layout:
        if self._profile.span_per_token:
            layout = self._graph_layout(spans, int(spans.tokens.sum()), context)
        else:
            layout = self._with_adapters(by_span(spans, self._spare_block), spans)
        if self._state:
            layout["state_offsets"] = spans.offsets
        return layout

    def _graph_layout(self, spans: Spans, batch_size: int, context: int) -> Layout:
        width = -(-context // self.capacity.block_size)
        layout = by_token(spans, self._spare_block, batch_size, width)
        if self._state:
            layout["state_offsets"] = layout["span_offsets"]
        return self._with_adapters(layout, spans)

    def _with_adapters(self, layout: Layout, spans: Spans) -> Layout:
        if self._model.adapters:
            layout[adapters.INPUT] = spans.token_adapters(len(layout["positions"]))
        return layout

    def _prepare(self, binding: Any, layout: Layout, context: int, graph_id: int) -> _Run:
        """Bind buffers for steps of this layout's shapes, in which no span ends past `context`."""
        device = self._device
        input_ids = device.zeros(layout["positions"].shape, np.int32)
        binding.bind_input(
            "input_ids", "cuda", device.index, np.int32, input_ids.shape, input_ids.data.ptr
        )
        # One buffer holds the whole layout, so that a step uploads it in one copy.
        buffer = device.empty((sum(array.size for array in layout.values()),), np.int32)
        pointer = buffer.data.ptr
        for name, array in layout.items():
            if name in self._input_names:
                binding.bind_input(name, "cuda", device.index, np.int32, array.shape, pointer)
            pointer += array.nbytes

        if self._state:
            rows = len(layout["state_offsets"]) - 1
            for state, array in self._state.arrays.items():
                place = ("cuda", device.index, _ONNX_TYPES[state.precision])
                binding.bind_input(state.name, *place, (rows, *state.shape), array.data.ptr)
                binding.bind_output(state.output, *place, (rows, *state.shape), array.data.ptr)

        binding.bind_cpu_input("length_bounds", length_bounds(layout, context))

        shape = (len(layout["logit_rows"]), self._model.vocabulary)
        logits = self._logits if shape[0] <= len(self._logits) else device.empty(shape, np.float16)
        binding.bind_output("logits", "cuda", device.index, np.float16, shape, logits.data.ptr)
        return _Run(binding, run_options(graph_id), input_ids, buffer, logits)

    def _new_binding(self) -> Any:
        """One in which each cache output is its input's memory."""
        binding = self._session.io_binding()
        place = ("cuda", self._device.index, _ONNX_TYPES[self._model.precision])
        for cache, array in self._cache.arrays.items():
            binding.bind_input(cache.name, *place, array.shape, array.data.ptr)
            binding.bind_output(cache.output, *place, array.shape, array.data.ptr)
        if self._weights:
            self._weights.bind(binding)
        return binding

    def _spare_spans(self, count: int, tokens: int) -> Spans:
        """Prompts that write only to the spare block."""
        width = -(-tokens // self.capacity.block_size)
        starts, counts, logits = np.array([[0], [tokens], [1]], np.int32).repeat(count, axis=1)
        return Spans(starts, counts, logits, np.full((count, width), self._spare_block, np.int32))

    def _run_largest_step(self) -> None:
        capacity = self.capacity
        total = capacity.prefill_tokens + capacity.rows
        count = -(-total // capacity.max_context)
        tokens = total // count
        layout = self._eager_layout(self._spare_spans(count, tokens), tokens)
        if self._state:
            # The pool has yet to be sized, so all the tokens go through one state.
            layout["state_offsets"] = np.array([0, count * tokens], np.int32)
        self._run(self._prepare(self._eager_binding, layout, tokens, NO_GRAPH), layout)
        self._device.synchronize()

    def _capture_graphs(self) -> None:
        """All of them now, so that no request pays for one."""
        self.copy(np.array([[self._spare_block, 0, 2]], np.int32))  # CuPy compiles its kernels.
        for batch_size in reversed(self._batch_sizes):
            for context in self._contexts:
                layout = self._graph_layout(self._spare_spans(1, 1), batch_size, context)
                run = self._prepare(self._new_binding(), layout, context, len(self._graphs) + 1)
                self._run(run, layout)
                self._graphs[batch_size, context] = run


def _batch_sizes(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 32, 8), *range(32, 128, 16), *range(128, most, 32)]
    return [size for size in sizes if size < most] + [most]
