"""Runs the logits processors, between a step's forward pass and its sampler."""

import logging
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from genloop.device.arrays import is_on_gpu, module_of
from genloop.device.base import Array, Device, Ints
from genloop.protocol.errors import GenerationError
from genloop.protocol.sampling import SamplingParams
from genloop.worker.processors.loading import NamedProcessor
from genloop.worker.processors.rows import Rows, SlotRequest
from genloop.worker.sampling.base import SampleRows
from genloop.worker.token_table import TokenTable

log = logging.getLogger(__name__)

_MAX_MESSAGE_CHARACTERS = 1000


class ProcessorError(GenerationError):
    """A logits processor raised an exception, or returned something that is not logits."""


class Processed(NamedTuple):
    logits: Array
    failures: dict[int, str]
    """By row, why a processor failed its request. Such a row is NaN, and so draws no token."""


class ProcessorChain:
    """Only the worker's thread uses it, so a processor's kernels queue behind the model's."""

    def __init__(
        self, processors: Sequence[NamedProcessor], table: TokenTable, device: Device
    ) -> None:
        self._processors = processors
        self._table = table
        self._device = device
        self._requests: dict[int, SlotRequest] = {}
        self._is_probe = np.zeros(len(table.ids), np.bool_)

    def add(self, slot: int, params: SamplingParams) -> None:
        self._requests[slot] = SlotRequest(params)
        self._is_probe[slot] = params.is_probe

    def __call__(self, logits: Array, rows: SampleRows) -> Processed:
        """It may change `logits`. The caller must hold them until the queued kernels have ended."""
        if isinstance(logits, np.ndarray):
            logits = np.require(logits, requirements="W")
        is_probe = self._is_probe[rows.slots]
        if not is_probe.any():
            return self._run(logits, rows.slots, rows.positions)
        # A probe lacks the arguments that a processor may count on, so its row is left out.
        kept = np.flatnonzero(~is_probe)
        if not kept.size:
            return Processed(logits, {})
        on_device = self._device.adopt(kept)
        part, failures = self._run(logits[on_device], rows.slots[kept], rows.positions[kept])
        whole = logits.astype(part.dtype)
        whole[on_device] = part
        return Processed(whole, {int(kept[row]): why for row, why in failures.items()})

    def _run(self, logits: Array, slots: Ints, lengths: Ints) -> Processed:
        rows = Rows(slots, lengths, self._requests, self._table, self._device)
        for name, function in self._processors:
            try:
                result = function(logits, rows)
            except BaseException as error:  # Not even sys.exit() may end the worker.
                trace = traceback.format_exc().encode(errors="backslashreplace").decode()
                log.error("The logits processor %s failed\n%s", name, trace)
                raised = _printable(f"{type(error).__name__}: {error}")
                raise ProcessorError(f"the logits processor {name} raised {raised}") from error
            logits = _as_logits(name, result, logits)
        for row in rows.failures:
            logits[row] = np.nan
        return Processed(logits, {row: _printable(why) for row, why in rows.failures.items()})


def _as_logits(name: str, result: object, given: Array) -> Array:
    """A processor's result in a form that the sampler can read, and the next processor write."""
    xp = module_of(given)
    problem = ""
    if not isinstance(result, xp.ndarray):
        kind = "None" if result is None else f"a {type(result).__module__}.{type(result).__name__}"
        problem = f"{kind}, and must return the logits as a {xp.__name__}.ndarray"
    elif is_on_gpu(given) and result.data.device_id != given.data.device_id:
        problem = f"an array on GPU {result.data.device_id}, not on GPU {given.data.device_id}"
    elif result.shape != given.shape:
        problem = f"the shape {result.shape}, not {given.shape}"
    elif result.dtype.kind != "f":
        problem = f"an array of {result.dtype}, not of floats"
    if problem:
        raise ProcessorError(f"the logits processor {name} returned {problem}")
    logits: Array = result
    dtype = np.float16 if logits.dtype == np.float16 else np.float32
    if xp is np:
        return np.require(logits, dtype, requirements=["C", "W", "E"])
    return xp.ascontiguousarray(logits, dtype)


def _printable(message: object) -> str:
    """A message may quote a request, and a reply cannot carry half of a surrogate pair."""
    return str(message)[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
