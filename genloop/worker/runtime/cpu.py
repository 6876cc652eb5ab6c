"""Runs an exported graph on the CPU."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from genloop.device.arrays import to_host
from genloop.device.base import Array, Device, Ints
from genloop.protocol import adapters
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import StepManifest
from genloop.worker.runtime import sizing
from genloop.worker.runtime.cache import CacheMemory
from genloop.worker.runtime.session import exported_graph, open_session
from genloop.worker.runtime.spans import Spans
from genloop.worker.runtime.state import StatePool

# The files that hold a container's memory limit, in cgroups v2 and v1.
_CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


class CpuRuntime:
    """Owns the session and its cache.

    A block is one whole row of the cache, and batch row i uses cache row i.
    """

    def __init__(self, folder: Path, model: StepManifest, limits: Limits, device: Device) -> None:
        self._model = model
        self._session = open_session(exported_graph(folder))
        self._input_names = {value.name for value in self._session.get_inputs()}
        self.capacity = sizing.size_cache(model, limits, sizing.CPU, _available_memory())
        # The attention operator needs room for a padded span at the end of every row. Pages that
        # are never touched cost no memory.
        row_length = self.capacity.max_context + self.capacity.prefill_tokens
        rows = self.capacity.blocks
        self._cache = CacheMemory(
            model.caches,
            lambda count, heads, size: np.zeros((count, rows, heads, row_length, size), np.float32),
        )
        self._state = None
        if model.state_tensors:
            self._state = StatePool(model, self.capacity.max_streams, device)
        self._binding = functools.lru_cache(maxsize=64)(self._bind_cache)

    def copy(self, copies: Ints) -> None:
        for source, target, tokens in copies:
            for stack in self._cache.stacks:
                stack[:, target, :, :tokens] = stack[:, source, :, :tokens]

    def step(self, input_ids: Array, spans: Spans) -> Array:
        span_count = len(spans.starts)
        if len(set(spans.blocks[:, 0])) < span_count:
            raise InvalidRequestError("two spans name the same cache row")
        if self._state:
            input_ids, spans = self._state.arrange(input_ids, spans, span_count)
        cache_rows = spans.blocks[:, 0]
        first = int(cache_rows.min())
        last = int(cache_rows.max())
        binding = self._binding(first, last + 1)
        inputs = _layout(spans, cache_rows - first) | {"input_ids": to_host(input_ids)}
        for name in inputs.keys() & self._input_names:
            binding.bind_cpu_input(name, inputs[name])
        if self._state:
            for state, array in self._state.arrays.items():
                _bind_in_place(binding, state.name, state.output, array[:span_count])
        logits = np.empty((len(inputs["logit_rows"]), self._model.vocabulary), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        return logits

    def _bind_cache(self, first: int, end: int) -> Any:
        """Bind these cache rows as both inputs and outputs, so that they are updated in place."""
        binding = self._session.io_binding()
        for cache, array in self._cache.arrays.items():
            _bind_in_place(binding, cache.name, cache.output, array[first:end])
        return binding


def _bind_in_place(binding: Any, name: str, output: str, array: Array) -> None:
    binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    binding.bind_output(output, "cpu", 0, np.float32, array.shape, array.ctypes.data)


def _layout(spans: Spans, rows: Ints) -> dict[str, Ints]:
    """Make the inputs that place each span in its row. A row without a span stays idle."""
    row_count = rows.max() + 1
    max_tokens = spans.tokens.max()
    positions = spans.positions
    to_packed = np.repeat(rows * max_tokens - spans.starts, spans.tokens) + positions
    to_padded = np.zeros(row_count * max_tokens, np.int32)
    to_padded[to_packed] = np.arange(len(to_packed))
    row_tokens, last_positions = np.zeros((2, row_count), np.int32)
    row_tokens[rows] = spans.tokens
    last_positions[rows] = spans.starts + spans.tokens - 1
    return {
        "positions": positions,
        "logit_rows": spans.logit_rows,
        adapters.INPUT: spans.token_adapters(len(positions)),
        "state_offsets": spans.offsets,
        "to_packed": to_packed,
        "to_padded": to_padded.reshape(row_count, max_tokens),
        "row_tokens": row_tokens,
        "last_positions": last_positions,
        "length_bound": np.array([last_positions.max() + 1], np.int32),
    }


def _available_memory() -> int:
    available: int = psutil.virtual_memory().available
    # In a container, psutil describes the host. The container's own limit is in its cgroup.
    for path in filter(Path.exists, _CGROUP_LIMITS):
        limit = path.read_text().strip()
        if limit.isdecimal():
            available = min(available, int(limit))
    return available
