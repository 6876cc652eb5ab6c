"""Runs a step of many tokens: cuBLAS multiplies, and genloop's kernels do what lies between.

ONNX Runtime's kernels for that work move one number at a time, and take a sixth of such a step.
"""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from genloop.device.base import Array
from genloop.protocol.limits import Capacity
from genloop.worker.kernels.decoder import Decoder, Layer, Linear
from genloop.worker.kernels.prefill.sources import THREADS, VECTOR, head_lanes, layer_sources
from genloop.worker.runtime.layout import Layout, by_span
from genloop.worker.runtime.spans import Spans

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

_LEAST_PRODUCTS = 6 * 10**10
"""A layer of this many multiplications keeps the GPU busy while Python launches the next."""


def fewest_tokens(decoder: Decoder) -> int:
    """The smallest step that these kernels run faster than ONNX Runtime does."""
    weights = sum(linear.inputs * linear.outputs for linear in decoder.layers[0].linears)
    return _LEAST_PRODUCTS // weights


class _Kernels(NamedTuple):
    take_rows: Any
    add_and_norm: Any
    rotate_and_cache: Any
    gate: Any
    finish_logits: Any


class PrefillDecoder:
    """For decoders with plain weights: neither quantized, nor with LoRA adapters."""

    def __init__(
        self,
        decoder: Decoder,
        tensors: Mapping[str, Array],
        logits: Array,
        capacity: Capacity,
        device: "CudaDevice",
    ) -> None:
        """`tensors` has the weights and the caches by name. Every step writes to `logits`."""
        from genloop.worker.kernels.prefill.attention import PagedAttention  # It imports onnx.

        self._decoder = decoder
        self._tensors: Mapping[str, Array | None] = {"": None, **tensors}
        self._logits = logits
        self._device = device
        self._block_size = capacity.block_size
        self.min_tokens = fewest_tokens(decoder)
        self._max_tokens = capacity.prefill_tokens + capacity.rows

        def buffer(*widths: int) -> Array:
            return device.empty((self._max_tokens * max(widths),), np.uint16)

        linears = [linear for layer in decoder.layers for linear in layer.linears]
        self._stream = buffer(decoder.hidden)
        self._wanted_stream = device.empty((len(logits) * decoder.hidden,), np.uint16)
        # Every product reads the first of these, and writes the second.
        self._input = buffer(*(linear.inputs for linear in linears))
        self._output = buffer(*(linear.outputs for linear in linears))
        self._queries = buffer(*(layer.attention_out.inputs for layer in decoder.layers))

        compiled = functools.cache(device.compile)
        self._kernels = [
            _Kernels(**{n: compiled(text, n) for n, text in layer_sources(decoder, layer).items()})
            for layer in decoder.layers
        ]
        self._attentions: dict[object, PagedAttention] = {
            kind: PagedAttention(*kind, capacity.block_size, decoder.is_bf16, device)
            for kind in {(layer.attention, layer.window) for layer in decoder.layers}
        }
        # CuPy finds the cuBLAS library once a session has loaded it.
        from genloop.device.cublas import multiply

        self._multiply = functools.partial(multiply, is_bf16=decoder.is_bf16)

    def covers(self, spans: Spans) -> bool:
        is_in_range = self.min_tokens <= spans.tokens.sum() <= self._max_tokens
        return bool(is_in_range and spans.logits.sum() <= len(self._logits))

    def run(self, ids: Array, spans: Spans) -> Array:
        """Queue the step, and return its logits."""
        layout = self._layout(spans)
        on_device = self._upload(layout)
        for attention in self._attentions.values():
            attention.begin_step(layout, on_device, self._queries, self._input)
        self._forward(self._device.adopt(ids), on_device)
        return self._logits[: spans.logits.sum()]

    def _layout(self, spans: Spans) -> Layout:
        layout = by_span(spans, spare_block=0)  # No block past a span's end is read.
        span_of_token = np.arange(len(spans.tokens)).repeat(spans.tokens)
        block, place = np.divmod(layout["positions"], self._block_size)
        layout["slots"] = spans.blocks[span_of_token, block] * self._block_size + place
        layout["no_slots"] = np.full_like(place, -1)
        return layout

    def _upload(self, layout: Layout) -> dict[str, Array]:
        """Copy all the arrays to the device at once."""
        joined = self._device.adopt(np.concatenate(list(layout.values()), None, dtype=np.int32))
        ends = np.cumsum([array.size for array in layout.values()]).tolist()
        return {
            name: joined[end - array.size : end].reshape(array.shape)
            for (name, array), end in zip(layout.items(), ends, strict=True)
        }

    def _forward(self, ids: Array, layout: dict[str, Array]) -> None:
        decoder, layers, tensors = self._decoder, self._decoder.layers, self._tensors
        tokens, stream = len(ids), self._stream
        embedding, scale = tensors[decoder.embedding], tensors[decoder.embedding_scale]
        self._take_rows(embedding, (decoder.head.outputs, decoder.hidden), ids, stream, scale)
        self._add_and_norm(tokens, stream, layers[0].attention_gain)

        next_gains = [layer.attention_gain for layer in layers[1:]] + [decoder.final_gain]
        for layer, kernels, next_gain in zip(layers, self._kernels, next_gains, strict=True):
            self._attend(tokens, layer, kernels, layout)
            attended = self._input
            if layer is layers[-1]:
                # The cache is complete, so the rest is needed only for the tokens that want logits.
                wanted = layout["logit_rows"]
                self._take_rows(stream, (tokens, decoder.hidden), wanted, self._wanted_stream)
                shape = (tokens, layer.attention_out.inputs)
                self._take_rows(attended, shape, wanted, self._queries)
                tokens, stream, attended = len(wanted), self._wanted_stream, self._queries
            post_gain = layer.post_attention_gain
            self._update(tokens, layer.attention_out, attended, post_gain, stream, layer.mlp_gain)
            self._gate(tokens, layer.gate_and_value, kernels)
            self._update(tokens, layer.mlp_out, self._input, layer.post_mlp_gain, stream, next_gain)

        head = decoder.head
        self._product(tokens, head, self._input, self._logits)
        arguments = (self._logits, tensors[head.bias], np.int32(head.outputs))
        _launch(self._kernels[0].finish_logits, tokens, head.outputs, arguments)

    def _attend(
        self, tokens: int, layer: Layer, kernels: _Kernels, layout: dict[str, Array]
    ) -> None:
        sizes = layer.attention
        caches = self._named(layer.key_cache, layer.value_cache)
        self._product(tokens, layer.qkv, self._input, self._output)
        arguments = (
            self._output,
            *self._named(layer.qkv.bias, layer.query_gain, layer.key_gain, layer.cos, layer.sin),
            *(layout["positions"], layout["slots"], self._queries, *caches),
        )
        threads = (sizes.heads + 2 * sizes.kv_heads) * head_lanes(sizes.head_size)
        _launch(kernels.rotate_and_cache, tokens, threads, arguments)
        self._attentions[sizes, layer.window](*caches)

    def _gate(self, tokens: int, linear: Linear, kernels: _Kernels) -> None:
        width = linear.outputs // 2
        self._product(tokens, linear, self._input, self._output)
        arguments = (self._output, self._tensors[linear.bias], np.int32(width), self._input)
        _launch(kernels.gate, tokens, width // VECTOR, arguments)

    def _update(
        self, tokens: int, linear: Linear, x: Array, post_gain: str, stream: Array, next_gain: str
    ) -> None:
        """Add a product to the residual stream, and normalize that as the next product's input."""
        if linear.bias or post_gain:
            self._product(tokens, linear, x, self._output)
            self._add_and_norm(tokens, stream, next_gain, self._output, linear.bias, post_gain)
        else:
            # cuBLAS adds while it multiplies, which saves a pass over memory.
            self._product(tokens, linear, x, stream, accumulate=True)
            self._add_and_norm(tokens, stream, next_gain)

    def _add_and_norm(
        self,
        tokens: int,
        stream: Array,
        gain: str,
        update: Array | None = None,
        bias: str = "",
        post_gain: str = "",
    ) -> None:
        of_update = (update, *self._named(bias, post_gain))
        arguments = (*of_update, stream, self._tensors[gain], self._input)
        _launch(self._kernels[0].add_and_norm, tokens, THREADS, arguments)

    def _take_rows(
        self, table: Array, shape: tuple[int, int], rows: Array, taken: Array, scale: Array = None
    ) -> None:
        arguments = (table, *map(np.int32, shape), rows, scale, taken)
        _launch(self._kernels[0].take_rows, len(rows), THREADS, arguments)

    def _product(
        self, tokens: int, linear: Linear, x: Array, result: Array, accumulate: bool = False
    ) -> None:
        shape = (tokens, linear.inputs, linear.outputs)
        self._multiply(x, self._tensors[linear.weights], result, shape, accumulate)

    def _named(self, *names: str) -> list[Array | None]:
        return [self._tensors[name] for name in names]


def _launch(kernel: Any, rows: int, threads_per_row: int, arguments: tuple[object, ...]) -> None:
    null = np.intp(0)  # CuPy does not pass None as a null pointer.
    passed = tuple(null if argument is None else argument for argument in arguments)
    kernel((rows, -(-threads_per_row // THREADS)), (THREADS,), passed)
