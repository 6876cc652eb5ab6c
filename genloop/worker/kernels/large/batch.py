"""Runs a large batch of short spans as one CUDA graph. genloop's own kernel attends.

Unlike the fused kernels, these do not overlap. Between cuBLAS's products that gains nothing.
"""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from genloop.device.base import Array
from genloop.device.kernel_call import launch
from genloop.protocol.limits import Capacity
from genloop.worker.kernels import attention
from genloop.worker.kernels.decoder import Decoder, Layer
from genloop.worker.kernels.fused import MAX_SPAN, token_places
from genloop.worker.kernels.large.forward import Forward
from genloop.worker.kernels.large.sources import attention_source
from genloop.worker.kernels.launches import PLACE_FIELDS
from genloop.worker.runtime.spans import Spans

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

_SHORT_CONTEXT = 2048
"""Up to here attention splits no context, and the spare thread blocks would only cost time."""
_TOKEN_SPLITS = 1024
"""The most that a batch's tokens times their splits may come to. Each needs a buffer."""
_PADDING = -1


class BatchDecoder:
    def __init__(
        self,
        decoder: Decoder,
        tensors: Mapping[str, Array],
        logits: Array,
        capacity: Capacity,
        sizes: Sequence[int],
        device: "CudaDevice",
    ) -> None:
        """`tensors` has the weights and the caches by name. Every step writes to `logits`.

        A batch is padded to the next of `sizes`. All their graphs are captured now, so that no
        request pays for one.
        """
        self.sizes = sizes
        self._tensors: Mapping[str, Array | None] = {"": None, **tensors}
        self._logits = logits
        self._device = device
        self._max_blocks = -(-capacity.max_context // capacity.block_size)
        self._forward = Forward(decoder, tensors, logits, sizes[-1], device)
        self._ids = device.zeros((sizes[-1],), np.int32)
        self._logit_rows = device.zeros((sizes[-1],), np.int32)
        self._places = device.zeros((sizes[-1], PLACE_FIELDS + self._max_blocks), np.int32)

        kinds = {layer.attention for layer in decoder.layers}
        cache_shape = capacity.block_size, self._max_blocks
        self._kernels = {
            kind: device.compile(attention_source(decoder, kind, *cache_shape), "attention")
            for kind in kinds
        }
        groups = max(map(attention.head_groups, kinds))
        channels = max(min(kind.heads // kind.kv_heads, 8) * kind.head_size for kind in kinds)
        self._split_results = device.zeros((_TOKEN_SPLITS, groups, channels, 4), np.float32)
        self._arrivals = device.zeros((sizes[-1], groups), np.int32)

        self._graphs: dict[tuple[int, bool], Any] = {}
        self._places[:] = _PADDING
        for size in sizes:
            self._queue_step(size, is_long=False)  # cuBLAS loads a kernel when it first runs it.
            for is_long in {False, capacity.max_context > _SHORT_CONTEXT}:
                queue_step = functools.partial(self._queue_step, size, is_long)
                self._graphs[size, is_long] = device.capture(queue_step)

    def covers(self, spans: Spans) -> bool:
        return bool(spans.tokens.sum() <= self.sizes[-1] and spans.tokens.max() <= MAX_SPAN)

    def run(self, ids: Array, spans: Spans) -> Array:
        """Queue the step, and return its logits."""
        device = self._device
        size = self.sizes[bisect.bisect_left(self.sizes, len(ids))]
        own_places = token_places(spans._replace(blocks=spans.blocks[:, : self._max_blocks]))
        tokens, width = own_places.shape
        places = np.full((size, width), _PADDING, np.int32)
        places[:tokens] = own_places
        self._places[:size, :width] = device.adopt(places)
        # The padding keeps the ids and the rows of earlier steps, and its logits are not read.
        device.copy(self._ids, device.adopt(ids))
        device.write(self._logit_rows, spans.logit_rows)
        self._graphs[size, bool(spans.starts.max() >= _SHORT_CONTEXT)].launch(device.stream)
        return self._logits[: spans.logits.sum()]

    def _queue_step(self, size: int, is_long: bool) -> None:
        splits = min(max(_TOKEN_SPLITS // size, 1), attention.MAX_SPLITS) if is_long else 1

        def attend(layer: Layer, qkv: Array, attended: Array) -> None:
            sizes = layer.attention
            arguments = (
                *(qkv, *attention.layer_arguments(layer, self._tensors), self._places),
                *(self._split_results, self._arrivals, attended, np.int32(0)),
            )
            grid = (splits, attention.head_groups(sizes), size)
            threads = attention.choose_tiling(sizes, is_large_step=True).threads
            launch(self._kernels[sizes], grid, threads, arguments)

        self._forward(self._ids[:size], self._logit_rows[:size], attend)
