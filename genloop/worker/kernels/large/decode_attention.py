"""Attention for a large step's short spans, by the fused kernels' attention.cu."""

from typing import TYPE_CHECKING

import numpy as np

from genloop.device.base import Array
from genloop.device.kernel_call import launch
from genloop.protocol.limits import Capacity
from genloop.worker.kernels import attention
from genloop.worker.kernels.decoder import Decoder, Layer, Tensors
from genloop.worker.kernels.fused import token_places
from genloop.worker.kernels.large.sources import attention_source
from genloop.worker.kernels.launches import PLACE_FIELDS
from genloop.worker.runtime.spans import Spans

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

UNSPLIT_CONTEXT = 2048
"""Up to here attention splits no context, and the spare thread blocks would only cost time."""
_TOKEN_SPLITS = 1024
"""The most that a batch's tokens times their splits may come to. Each needs a buffer."""
_PADDING = -1


def has_long_context(spans: Spans) -> bool:
    return bool(spans.starts.max() >= UNSPLIT_CONTEXT)


class DecodeAttention:
    """It rotates, extends the cache and attends, for the first tokens of a step."""

    def __init__(
        self,
        decoder: Decoder,
        tensors: Tensors,
        capacity: Capacity,
        max_tokens: int,
        device: "CudaDevice",
    ) -> None:
        self._tensors = tensors
        self._device = device
        self._max_blocks = -(-capacity.max_context // capacity.block_size)
        self._places = device.empty((max_tokens, PLACE_FIELDS + self._max_blocks), np.int32)
        self._places[:] = _PADDING

        kinds = {layer.attention for layer in decoder.layers}
        cache_shape = capacity.block_size, self._max_blocks
        self._kernels = {
            kind: device.compile(attention_source(decoder, kind, *cache_shape), "attention")
            for kind in kinds
        }
        groups = max(map(attention.head_groups, kinds))
        channels = max(min(kind.heads // kind.kv_heads, 8) * kind.head_size for kind in kinds)
        self._split_results = device.zeros((_TOKEN_SPLITS, groups, channels, 4), np.float32)
        self._arrivals = device.zeros((max_tokens, groups), np.int32)

    def begin_step(self, spans: Spans, tokens: int) -> None:
        """Upload the spans' positions and blocks, padded to so many tokens."""
        own_places = token_places(spans._replace(blocks=spans.blocks[:, : self._max_blocks]))
        own_tokens, width = own_places.shape
        places = np.full((tokens, width), _PADDING, np.int32)
        places[:own_tokens] = own_places
        self._places[:tokens, :width] = self._device.adopt(places)

    def __call__(
        self, tokens: int, is_long: bool, layer: Layer, qkv: Array, attended: Array
    ) -> None:
        """Queue one layer's attention. Only if `is_long` may a context be split."""
        sizes = layer.attention
        splits = min(max(_TOKEN_SPLITS // tokens, 1), attention.MAX_SPLITS) if is_long else 1
        arguments = (
            *(qkv, *attention.layer_arguments(layer, self._tensors), self._places),
            *(self._split_results, self._arrivals, attended, np.int32(0)),
        )
        grid = (splits, attention.head_groups(sizes), tokens)
        threads = attention.choose_tiling(sizes, is_large_step=True).threads
        launch(self._kernels[sizes], grid, threads, arguments)
