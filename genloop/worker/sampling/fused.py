"""Sampling on the GPU in one launch.

The kernel reads its settings from pinned host memory and writes the chosen ids there, which spares
a copy on either side of it.
"""

import itertools
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genloop.device.base import Array, Event, Indices, Ints
from genloop.device.kernel_call import KernelCall, Launcher
from genloop.protocol.request import LOWEST_LOGPROB, MAX_BIASES, MAX_LOGPROBS
from genloop.protocol.sampling import SamplingParams, TokenLogprobs
from genloop.worker.sampling.base import Masks, SamplerOutput, SampleRows, Scores
from genloop.worker.sampling.reference import min_p_margin

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

KERNELS = ("sample", "logprobs")
_THREADS = 1024
_TILE = 256
_ALWAYS = 2**31 - 1
_NONE = -1


def _fields(dtype: type[np.generic], names: str) -> list[tuple[str, Any]]:
    return [(name, dtype) for name in names.split()]


# These two are the kernels' structs `RowSettings` and `Report`, field by field.
_ROW_SETTINGS = np.dtype(
    _fields(np.int32, "slot position is_drafted mask_row marks_row first_list")
    + _fields(np.uint64, "seed")
    + _fields(np.int32, "prompt_length min_length top_k end_count bias_count bad_count")
    + _fields(np.float32, "temperature top_p min_p_margin repetition frequency presence")
)
_ROW_BYTES = np.dtype((np.void, _ROW_SETTINGS.itemsize))
_REPORT = np.dtype(
    [
        *_fields(np.int32, "row count rank"),
        ("logprob", np.float32),
        ("top_ids", np.int32, MAX_LOGPROBS),
        ("top_logprobs", np.float32, MAX_LOGPROBS),
    ]
)


def kernel_source(name: str, half_logits: bool) -> str:
    macros = {
        "HALF_LOGITS": int(half_logits),
        "THREADS": _THREADS,
        "TILE": _TILE,
        "MAX_BIASES": MAX_BIASES,
        "MAX_LOGPROBS": MAX_LOGPROBS,
        "LOWEST_LOGPROB": f"{LOWEST_LOGPROB}f",
    }
    folder = resources.files(__package__)
    files = [folder.joinpath(f"{part}.cu").read_text("utf-8") for part in ("block", name)]
    return "".join([*(f"#define {macro} {value}\n" for macro, value in macros.items()), *files])


class FusedSampler:
    """Keeps each slot's settings in the kernel's own form, so that a step costs the host a few
    array operations however many rows it has."""

    def __init__(self, device: "CudaDevice", slots: int) -> None:
        self._device = device
        self._kernels = {
            (name, np.dtype(dtype)): device.compile(kernel_source(name, dtype is np.float16), name)
            for name in KERNELS
            for dtype in (np.float16, np.float32)
        }
        self._settings = np.zeros(slots, _ROW_SETTINGS)
        self._logprob_counts = np.full(slots, _NONE, np.int32)
        # Biases, penalties and bans need a scratch row of marks, with an entry for each token.
        self._marks = device.empty((1,), np.int32)
        self._needs_marks_before = np.zeros(slots, np.int32)
        self._lists = [np.empty(0, np.int32)] * slots

    def add(self, slot: int, params: SamplingParams) -> None:
        biases, bad_sequences = params.logit_bias, params.bad_sequences
        self._settings[slot] = (
            *(slot, 0, False, _NONE, _NONE, 0),
            params.seed,
            params.prompt_length,
            params.min_length,
            params.top_k,
            *map(len, (params.end_ids, biases, bad_sequences)),
            params.temperature,
            params.top_p,
            min_p_margin(params),
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
        self._logprob_counts[slot] = _NONE if params.logprobs is None else params.logprobs
        always = params.has_penalties or biases or bad_sequences
        self._needs_marks_before[slot] = _ALWAYS if always else params.min_length
        self._lists[slot] = _mark_lists(params)

    def __call__(
        self,
        logits: Array,
        rows: SampleRows,
        table: Array,
        masks: Masks | None = None,
        with_logprobs: bool = True,
        launch: Launcher | None = None,
    ) -> SamplerOutput:
        count, vocabulary = logits.shape
        marked_rows = np.flatnonzero(rows.positions < self._needs_marks_before[rows.slots])
        settings = self._pack(rows, masks, marked_rows)
        on_host = self._device.pinned(8 * count).view(np.int32).reshape(2, count)
        on_host[1] = False
        on_device = self._device.empty((count,), np.int32)
        arguments = (
            logits,
            table,
            np.int32(vocabulary),
            np.int32(table.shape[1]),
            self._marks_for(len(marked_rows), vocabulary),
            self._device.adopt(masks.bits) if masks else np.intp(0),
            np.int32(masks.bits.shape[1] if masks else 0),
            _address(settings),
            _address(on_host),
            on_device,
        )
        tile_bytes = 4 * -(-vocabulary // _TILE)
        sample = self._kernels["sample", logits.dtype]
        if launch:
            launch(KernelCall(sample, (count, 1, 1), _THREADS, tile_bytes, arguments))
        else:
            sample((count,), (_THREADS,), arguments, shared_mem=tile_bytes)
        reports = self._report_logprobs(logits, rows.slots, on_device) if with_logprobs else None
        done = self._device.record_event()
        return _Output(on_device, on_host, reports, done, in_use=(settings, logits))

    def score(self, logits: Array, rows: Ints, tokens: Array, tops: Ints) -> Scores:
        reports = self._launch_logprobs(logits, rows, tokens, tops)
        return _Scores(reports, self._device.record_event(), in_use=(logits, tokens))

    def _pack(
        self, rows: SampleRows, masks: Masks | None, marked_rows: Indices
    ) -> NDArray[np.uint8]:
        """In pinned memory, the settings of each row, and then the lists of the marked rows."""
        lists = [self._lists[slot] for slot in rows.slots[marked_rows].tolist()]
        settings_bytes = len(rows.slots) * _ROW_SETTINGS.itemsize
        packed = self._device.pinned(settings_bytes + sum(each.nbytes for each in lists))
        # As plain bytes, which NumPy copies faster than fields, and without giving up the GIL.
        packed[:settings_bytes].view(_ROW_BYTES)[:] = self._settings.view(_ROW_BYTES)[rows.slots]
        settings = packed[:settings_bytes].view(_ROW_SETTINGS)
        settings["position"] = rows.positions
        settings["is_drafted"] = rows.is_drafted
        if masks:
            settings["mask_row"][masks.rows] = np.arange(len(masks.rows))
        if lists:
            settings["marks_row"][marked_rows] = np.arange(len(lists))
            settings["first_list"][marked_rows] = np.cumsum([0, *map(len, lists[:-1])])
            np.concatenate(lists, out=packed[settings_bytes:].view(np.int32))
        return packed

    def _report_logprobs(
        self, logits: Array, slots: Ints, chosen: Array
    ) -> NDArray[np.void] | None:
        counts = self._logprob_counts[slots]
        wanted = np.flatnonzero(counts != _NONE)
        if not wanted.size:
            return None
        return self._launch_logprobs(logits, wanted, chosen, counts[wanted])

    def _launch_logprobs(
        self, logits: Array, rows: Ints | Indices, chosen: Array, counts: Ints
    ) -> NDArray[np.void]:
        reports = self._device.pinned(rows.size * _REPORT.itemsize).view(_REPORT)
        reports["row"] = rows
        reports["count"] = counts
        arguments = (logits, np.int32(logits.shape[1]), chosen, _address(reports))
        self._kernels["logprobs", logits.dtype]((rows.size,), (_THREADS,), arguments)
        return reports

    def _marks_for(self, rows: int, vocabulary: int) -> Array:
        if self._marks.size < rows * vocabulary:
            # It grows by doubling, because CuPy's pool keeps every smaller buffer that it replaces.
            self._marks = self._device.empty((vocabulary << (rows - 1).bit_length(),), np.int32)
        return self._marks


@dataclass(slots=True)
class _Output:
    on_device: Array
    on_host: Ints
    """Two rows: the tokens, and whether each confirms a draft."""
    reports: NDArray[np.void] | None
    done: Event
    in_use: object
    """Memory that the kernels read, and that must not be reused before they end."""

    def tokens(self) -> Ints:
        self.done.wait()
        return np.asarray(self.on_host[0])

    def confirmed(self) -> NDArray[np.bool_]:
        self.done.wait()
        return np.asarray(self.on_host[1], np.bool_)

    def logprobs(self) -> dict[int, TokenLogprobs]:
        if self.reports is None:
            return {}
        self.done.wait()
        by_row = {}
        for row, count, rank, logprob, ids, values in self.reports.tolist():
            top = zip(ids[:count].tolist(), values[:count].tolist(), strict=True)
            by_row[row] = TokenLogprobs(logprob, rank, list(top))
        return by_row


@dataclass(slots=True)
class _Scores:
    reports: NDArray[np.void]
    done: Event
    in_use: object

    def records(self) -> NDArray[np.void]:
        self.done.wait()
        return self.reports


def _mark_lists(params: SamplingParams) -> Ints:
    """The `lists` argument of the kernel's `mark_tokens`, for one sequence."""
    biases, bad_sequences = params.logit_bias, params.bad_sequences
    parts = [
        np.array([*params.end_ids, *biases], np.int32),
        np.array([*biases.values()], np.float32).view(np.int32),
        np.cumsum([0, *map(len, bad_sequences)], dtype=np.int32),
        np.array([*itertools.chain(*bad_sequences)], np.int32),
    ]
    return np.concatenate(parts)


def _address(pinned: NDArray[Any]) -> np.intp:
    return np.intp(pinned.ctypes.data)
