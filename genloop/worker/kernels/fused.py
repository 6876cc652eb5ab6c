"""Runs a step of few tokens with the fused kernels, as one CUDA graph.

Such a step takes as long as reading the weights does, plus every pause between two kernels. So a
layer has only five kernels, and each starts to load its weights before the one before it has ended.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from genloop.device.base import Array, Event, Ints
from genloop.device.capability import HOPPER
from genloop.device.kernel_call import KernelCall
from genloop.protocol.limits import Capacity
from genloop.worker.kernels.decoder import Decoder, Tensors
from genloop.worker.kernels.launches import PLACE_FIELDS, Launch, StepLaunches
from genloop.worker.runtime.spans import Spans

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice
    from genloop.device.kernel_graph import KernelGraph

MAX_SPAN = 16
"""Attention holds a span's new keys in one tile."""
BATCH_SIZES = (8, 16, 32, 64)
"""The kernels are compiled for each of these, and take any batch up to it."""
_MAX_QUEUED_STEPS = 32
_SHARED_PERCENT = 30


def worthwhile_tokens(decoder: Decoder) -> int:
    """The largest batch that the kernels run faster than cuBLAS does."""
    # cuBLAS needs plain weights, and products that are large enough to outweigh its pauses.
    return 32 if decoder.has_plain_weights and decoder.hidden >= 2048 else 64


def token_places(spans: Spans) -> Ints:
    """A `Place` for each token, with only as many blocks as the spans have."""
    count = int(spans.tokens.sum())
    places = np.empty((count, PLACE_FIELDS + spans.blocks.shape[1]), np.int32)
    places[:, 3] = spans.token_adapters(count)
    if count == len(spans.starts) == spans.logits.sum():  # Most steps only decode.
        places[:, 0] = places[:, 1] = spans.starts
        places[:, 2] = np.arange(count)
        places[:, PLACE_FIELDS:] = spans.blocks
        return places
    places[:, 0] = spans.positions
    places[:, 1] = spans.starts.repeat(spans.tokens)
    places[:, 2] = -1
    places[spans.logit_rows, 2] = np.arange(spans.logits.sum())
    places[:, PLACE_FIELDS:] = spans.blocks.repeat(spans.tokens, axis=0)
    return places


class FusedDecoder:
    def __init__(
        self,
        decoder: Decoder,
        tensors: Tensors,
        logits: Array,
        capacity: Capacity,
        max_tokens: int,
        device: "CudaDevice",
    ) -> None:
        """Every step writes to `logits`."""
        self._device = device
        self._logits = logits
        self.max_tokens = max_tokens
        self._max_blocks = -(-capacity.max_context // capacity.block_size)
        # A step's places stay in pinned memory until the GPU has read them.
        self._in_use: deque[tuple[Event, Ints]] = deque()
        self._launches: dict[int, StepLaunches] = {}
        for size in BATCH_SIZES:
            arguments = (decoder, tensors, logits, capacity, size, device, device.multiprocessors)
            launches = StepLaunches(*arguments)
            for tokens in range(len(self._launches) + 1, min(size, max_tokens) + 1):
                self._launches[tokens] = launches
        self._kernels = self._compile()
        self._graphs: dict[tuple[int, object], KernelGraph] = {}

    def covers(self, spans: Spans) -> bool:
        return bool(spans.tokens.sum() <= self.max_tokens and spans.tokens.max() <= MAX_SPAN)

    def run(self, ids: Array, spans: Spans, then: KernelCall | None = None) -> Array:
        """Queue the step, and return its logits. `then` reads them, and joins the same graph."""
        places = token_places(spans._replace(blocks=spans.blocks[:, : self._max_blocks]))
        tokens, width = places.shape
        pinned = self._device.pinned(places.nbytes).view(np.int32)
        pinned[:] = places.ravel()
        launches = self._launches[tokens]
        ids = self._device.adopt(ids)
        first = self._call(launches.first(tokens, ids, pinned, width))
        key = (tokens, then.kernel if then else None)
        if key not in self._graphs:
            self._graphs[key] = self._capture(first, launches.rest(tokens), then)
        self._graphs[key].launch(first, then)
        self._in_use.append((self._device.record_event(), pinned))
        if len(self._in_use) > _MAX_QUEUED_STEPS:
            self._in_use.popleft()[0].wait()
        return self._logits[: spans.logits.sum()]

    def _capture(
        self, first: KernelCall, rest: list[Launch], then: KernelCall | None
    ) -> "KernelGraph":
        from genloop.device.kernel_graph import KernelGraph  # It needs a driver.

        # The second kernel waits for all of the first, so that every later one can read the places.
        can_overlap = self._device.compute_capability >= HOPPER
        calls = [self._call(launch, can_overlap and i > 0) for i, launch in enumerate(rest)]
        return KernelGraph(self._device, first, calls, then)

    def _call(self, launch: Launch, starts_early: bool = False) -> KernelCall:
        _, source, grid, threads, shared_bytes, arguments = launch
        kernel = self._kernels[source]
        return KernelCall(kernel, grid, threads, shared_bytes, arguments, starts_early)

    def _compile(self) -> dict[str, Any]:
        distinct = {
            launch.source: launch
            for launches in set(self._launches.values())
            for launch in (launches.first(1, None, None, 0), *launches.rest(1))
        }

        def compiled(launch: Launch) -> Any:
            self._device.select()
            kernel = self._device.compile(launch.source, launch.name)
            kernel.max_dynamic_shared_size_bytes = launch.shared_bytes
            # Kernels that split an SM's memory differently cannot be on it at the same time.
            kernel.preferred_shared_memory_carveout = _SHARED_PERCENT
            return kernel

        with ThreadPoolExecutor() as threads:
            return dict(zip(distinct, threads.map(compiled, distinct.values()), strict=True))
