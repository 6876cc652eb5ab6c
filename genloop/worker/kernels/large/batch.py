"""Runs a large batch of short spans as one CUDA graph. genloop's own kernel attends.

Unlike the fused kernels, these do not overlap. Between cuBLAS's products that gains nothing.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from genloop.device.base import Array
from genloop.protocol.limits import Capacity
from genloop.worker.kernels.decoder import Decoder, Tensors
from genloop.worker.kernels.fused import MAX_SPAN
from genloop.worker.kernels.large.decode_attention import (
    UNSPLIT_CONTEXT,
    DecodeAttention,
    has_long_context,
)
from genloop.worker.kernels.large.forward import Forward
from genloop.worker.runtime.layout import round_up
from genloop.worker.runtime.spans import Spans

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice


class BatchDecoder:
    def __init__(
        self,
        decoder: Decoder,
        tensors: Tensors,
        logits: Array,
        capacity: Capacity,
        sizes: Sequence[int],
        device: "CudaDevice",
    ) -> None:
        """Every step writes to `logits`.

        A batch is padded to the next of `sizes`. All their graphs are captured now, so that no
        request pays for one.
        """
        self.sizes = sizes
        self._logits = logits
        self._device = device
        self._attention = DecodeAttention(decoder, tensors, capacity, sizes[-1], device)
        self._forward = Forward(decoder, tensors, logits, sizes[-1], device)
        self._ids = device.zeros((sizes[-1],), np.int32)
        self._logit_rows = device.zeros((sizes[-1],), np.int32)

        self._graphs: dict[tuple[int, bool], Any] = {}
        for size in sizes:
            self._queue_step(size, is_long=False)  # cuBLAS loads a kernel when it first runs it.
            for is_long in {False, capacity.max_context > UNSPLIT_CONTEXT}:
                queue_step = functools.partial(self._queue_step, size, is_long)
                self._graphs[size, is_long] = device.capture(queue_step)

    def covers(self, spans: Spans) -> bool:
        return bool(spans.tokens.sum() <= self.sizes[-1] and spans.tokens.max() <= MAX_SPAN)

    def run(self, ids: Array, spans: Spans) -> Array:
        """Queue the step, and return its logits."""
        device = self._device
        size = round_up(len(ids), self.sizes)
        self._attention.begin_step(spans, size)
        # The padding keeps the ids and the rows of earlier steps, and its logits are not read.
        device.copy(self._ids, device.adopt(ids))
        device.write(self._logit_rows, spans.logit_rows)
        self._graphs[size, has_long_context(spans)].launch(device.stream)
        return self._logits[: spans.logits.sum()]

    def _queue_step(self, size: int, is_long: bool) -> None:
        attend = functools.partial(self._attention, size, is_long)
        self._forward(self._ids[:size], self._logit_rows[:size], attend)
