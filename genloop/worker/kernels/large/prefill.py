"""Runs a step that has long spans, for which ONNX Runtime's PagedAttention attends.

That operator would read a decoding stream's cache once for each query head. So the streams that
decode beside the prompts share only the products, and genloop's own kernel attends for them.
"""

from typing import TYPE_CHECKING

import numpy as np

from genloop.device.base import Array
from genloop.device.kernel_call import launch
from genloop.protocol.limits import Capacity
from genloop.worker.kernels.decoder import Decoder, Layer, Tensors
from genloop.worker.kernels.large.decode_attention import DecodeAttention, has_long_context
from genloop.worker.kernels.large.forward import Forward
from genloop.worker.kernels.large.sources import THREADS, head_lanes, rotation_source, row_grid
from genloop.worker.runtime.layout import Layout, by_span, wanted_rows
from genloop.worker.runtime.spans import Spans

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

_LEAST_PRODUCTS = 6 * 10**10
"""A layer of this many multiplications keeps the GPU busy while Python launches the next."""


def fewest_tokens(decoder: Decoder) -> int:
    """The smallest step that these kernels run faster than ONNX Runtime does."""
    weights = sum(linear.inputs * linear.outputs for linear in decoder.layers[0].linears)
    return _LEAST_PRODUCTS // weights


class PrefillDecoder:
    """Prompts have every length, so the kernels are launched one by one."""

    def __init__(
        self,
        decoder: Decoder,
        tensors: Tensors,
        logits: Array,
        capacity: Capacity,
        device: "CudaDevice",
    ) -> None:
        """Every step writes to `logits`."""
        from genloop.worker.kernels.large.paged_attention import PagedAttention  # It imports onnx.

        self._tensors = tensors
        self._logits = logits
        self._device = device
        self._block_size = capacity.block_size
        self.min_tokens = fewest_tokens(decoder)
        self._max_tokens = capacity.prefill_tokens + capacity.rows
        widest = max(layer.attention_out.inputs for layer in decoder.layers)
        self._queries = device.empty((self._max_tokens * widest,), np.uint16)
        self._rotations = {
            sizes: device.compile(rotation_source(decoder, sizes), "rotate_and_cache")
            for sizes in {layer.attention for layer in decoder.layers}
        }
        self._attentions = {
            kind: PagedAttention(*kind, capacity.block_size, decoder.is_bf16, device)
            for kind in {(layer.attention, layer.window) for layer in decoder.layers}
        }
        self._decode_attention = DecodeAttention(decoder, tensors, capacity, len(logits), device)
        self._forward = Forward(decoder, tensors, logits, self._max_tokens, device)

    def covers(self, spans: Spans) -> bool:
        is_in_range = self.min_tokens <= spans.tokens.sum() <= self._max_tokens
        return bool(is_in_range and spans.logits.sum() <= len(self._logits))

    def run(self, ids: Array, spans: Spans) -> Array:
        """Queue the step, and return its logits."""
        decoding = min(spans.leading_decodes, len(self._logits))
        if decoding:
            self._decode_attention.begin_step(spans.select(slice(decoding)), decoding)
        is_long = has_long_context(spans)

        layout = self._layout(spans, decoding)
        on_device = self._upload(layout)
        for attention in self._attentions.values():
            attention.begin_step(layout, on_device, self._queries)

        def attend(layer: Layer, qkv: Array, attended: Array) -> None:
            if decoding:
                self._decode_attention(decoding, is_long, layer, qkv, attended)
                qkv = qkv[decoding * layer.qkv.outputs :]
                attended = attended[decoding * layer.attention_out.inputs :]
            self._attend_to_prompts(on_device, layer, qkv, attended)

        self._forward(self._device.adopt(ids), on_device["logit_rows"], attend)
        return self._logits[: spans.logits.sum()]

    def _layout(self, spans: Spans, decoding: int) -> Layout:
        """Attention's inputs for all but the first `decoding` spans, and the step's logit rows."""
        prompts = spans.select(slice(decoding, None))
        layout = by_span(prompts, spare_block=0)  # No block past a span's end is read.
        layout["logit_rows"] = wanted_rows(spans)
        span_of_token = np.arange(len(prompts.tokens)).repeat(prompts.tokens)
        block, place = np.divmod(layout["positions"], self._block_size)
        layout["slots"] = prompts.blocks[span_of_token, block] * self._block_size + place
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

    def _attend_to_prompts(
        self, layout: dict[str, Array], layer: Layer, qkv: Array, attended: Array
    ) -> None:
        sizes, tensors = layer.attention, self._tensors
        caches = tensors[layer.key_cache], tensors[layer.value_cache]
        names = (layer.qkv.bias, layer.query_gain, layer.key_gain, layer.cos, layer.sin)
        arguments = (
            *(qkv, *(tensors[name] for name in names)),
            *(layout["positions"], layout["slots"], self._queries, *caches),
        )
        threads = (sizes.heads + 2 * sizes.kv_heads) * head_lanes(sizes.head_size)
        grid = row_grid(len(layout["positions"]), threads)
        launch(self._rotations[sizes], grid, THREADS, arguments)
        self._attentions[sizes, layer.window](*caches, attended)
