"""Sampling on the GPU in one launch. The kernel reads its settings from pinned host memory and
writes the chosen ids there, which spares a copy on either side of it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np

from genloop.device.base import Array, Ints
from genloop.sampling.base import Draw, Sample
from genloop.sampling.reference import min_p_margin

if TYPE_CHECKING:
    from genloop.device.cuda import CudaDevice

_THREADS = 1024
_TILE = 256
_DRAW = struct.Struct("Q7i6f4x")


def kernel_source(half_logits: bool) -> str:
    macros = {"HALF_LOGITS": int(half_logits), "THREADS": _THREADS, "TILE": _TILE}
    body = resources.files(__package__).joinpath("sample.cu").read_text("utf-8")
    return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + body


class FusedSampler:
    def __init__(self, device: "CudaDevice") -> None:
        self._device = device
        self._kernels = {
            np.dtype(dtype): device.compile(kernel_source(dtype is np.float16), "sample")
            for dtype in (np.float16, np.float32)
        }
        self._marks = device.empty((1,), np.int32)

    def __call__(self, draws: Sequence[Draw]) -> Sample:
        packed, marked_rows = _pack(draws)
        pinned = self._device.pinned(len(packed) + 4 * len(draws))
        pinned[: len(packed)] = np.frombuffer(packed, np.uint8)
        on_host = pinned[len(packed) :].view(np.int32)
        addresses = np.intp(pinned.ctypes.data), np.intp(on_host.ctypes.data)

        def sample(logits: Array, table: Array) -> _Chosen:
            rows, vocabulary = logits.shape
            on_device = self._device.empty((rows,), np.int32)
            marks = self._marks_for(marked_rows, vocabulary)
            sizes = np.int32(vocabulary), np.int32(table.shape[1])
            self._kernels[logits.dtype](
                (rows,),
                (_THREADS,),
                (logits, table, *sizes, marks, *addresses, on_device),
                shared_mem=4 * -(-vocabulary // _TILE),
            )
            done = self._device.stream.record(self._device.event())
            return _Chosen(on_device, on_host, done, logits)

        return sample

    def _marks_for(self, rows: int, vocabulary: int) -> Array:
        if self._marks.size < rows * vocabulary:
            # Doubling, because CuPy's pool keeps every smaller buffer that this replaces.
            self._marks = self._device.empty((vocabulary << (rows - 1).bit_length(),), np.int32)
        return self._marks


@dataclass(slots=True)
class _Chosen:
    on_device: Array
    on_host: Ints
    done: Any
    logits: Array
    """Held so that giving them back to Triton, which takes time, is not the runner's work."""

    def wait(self) -> None:
        if self.done:
            self.done.synchronize()
            self.done = None

    def tokens(self) -> list[int]:
        self.wait()
        return list(self.on_host.tolist())


def _pack(draws: Sequence[Draw]) -> tuple[bytes, int]:
    """The kernel's `draws` argument, and how many rows of marks it will use."""
    packed = []
    all_banned: list[int] = []
    marked_rows = 0
    for slot, position, prompt_length, options, seed, banned in draws:
        marked = options.penalized or bool(banned)
        packed.append(
            _DRAW.pack(
                seed,
                slot,
                position,
                prompt_length,
                options.top_k if 0 < options.top_k < 2**31 else 0,
                marked_rows if marked else -1,
                len(all_banned),
                len(banned),
                0 if options.greedy else options.temperature,
                options.top_p,
                min_p_margin(options),
                options.repetition_penalty,
                options.frequency_penalty,
                options.presence_penalty,
            )
        )
        marked_rows += marked
        all_banned += banned
    packed.append(struct.pack(f"{len(all_banned)}i", *all_banned))
    return b"".join(packed), marked_rows
