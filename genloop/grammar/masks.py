"""The tokens that each of many grammars allows next."""

import os
import time
from collections.abc import Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from genloop.grammar.guide import Guide

Place = tuple[Guide, int]

_USUAL_SECONDS = 1e-4
# With an ambiguous grammar a mask can take a second, within llguidance's own limits, and every
# stream in the batch would wait.
_SLOW_SECONDS = 0.01
_MOST_SLOW_SECONDS = 0.25


class MaskMaker:
    def __init__(self) -> None:
        self._executor = llguidance.LLExecutor(min(4, len(os.sched_getaffinity(0))))
        self._was_slow = False

    def __call__(self, places: Sequence[Place]) -> NDArray[np.uint32]:
        """A row for each guide and position, with a bit set for each token that may stand there.
        A guide's positions are next to each other, and rise."""
        start, masks = time.perf_counter(), np.zeros((len(places), places[0][0].words), np.uint32)
        if self._was_slow:
            self._was_slow = self._fill_in_turn(masks, places)
        else:
            self._fill_together(masks, places)
            usual = len(places) * _USUAL_SECONDS
            self._was_slow = time.perf_counter() - start > usual + _SLOW_SECONDS
        for row, (guide, _) in enumerate(places):
            if guide.error or guide.matcher.is_error():
                masks[row], guide.error = 0, guide.error or guide.matcher.get_error()
        return masks

    def _fill_together(self, masks: NDArray[np.uint32], places: Sequence[Place]) -> None:
        """In few calls, since each gives up the GIL and a busy sender is slow to give it back."""
        rounds: dict[int, list[int]] = {}
        depth, previous = 0, None
        for row, (guide, _) in enumerate(places):
            depth, previous = depth + 1 if guide is previous else 0, guide
            rounds.setdefault(depth, []).append(row)
        for rows in rounds.values():
            if jobs := [(places[row][0].matcher, row) for row in rows if Guide.go_to(*places[row])]:
                self._executor.unsafe_compute_mask_ptr(
                    jobs, masks.ctypes.data, masks[0].nbytes, len(masks)
                )

    def _fill_in_turn(self, masks: NDArray[np.uint32], places: Sequence[Place]) -> bool:
        """Whether one was slow, by this thread's own time, which a busy machine does not add to."""
        any_slow = False
        for mask, (guide, position) in zip(masks, places, strict=True):
            start = time.thread_time()
            if not guide.error and guide.go_to(position):
                mask[:] = np.frombuffer(guide.matcher.compute_bitmask(), np.uint32)
            if (seconds := time.thread_time() - start) > _SLOW_SECONDS:
                guide.slow_seconds += seconds
                any_slow = True
            if guide.slow_seconds > _MOST_SLOW_SECONDS:
                guide.error = "the grammar takes too long for each token; make it less ambiguous"
        return any_slow
