"""Sampling on the GPU: one upload of settings, one kernel, one download of the chosen ids."""

import struct
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from genloop.device.base import Array
from genloop.sampling.base import Chosen, Draw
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

    def __call__(self, logits: Array, draws: Sequence[Draw], table: Array) -> Chosen:
        rows, vocabulary = logits.shape
        packed, marked_rows = _pack(draws, vocabulary)
        if self._marks.size < marked_rows * vocabulary:
            # Doubling, because CuPy's pool keeps every smaller buffer that this replaces.
            rounded = 1 << (marked_rows - 1).bit_length()
            self._marks = self._device.empty((rounded * vocabulary,), np.int32)
        settings = self._device.adopt(np.frombuffer(packed, np.uint8))
        chosen = self._device.empty((rows,), np.int32)
        context = np.int32(table.shape[1])
        self._kernels[logits.dtype](
            (rows,),
            (_THREADS,),
            (logits, np.int32(vocabulary), settings, table, context, self._marks, chosen),
            shared_mem=4 * -(-vocabulary // _TILE),
        )
        return Chosen(self._device.download(chosen).tolist(), chosen)


def _pack(draws: Sequence[Draw], vocabulary: int) -> tuple[bytes, int]:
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
                options.top_k if 0 < options.top_k < vocabulary else 0,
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
