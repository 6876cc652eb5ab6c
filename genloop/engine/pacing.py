"""Chooses how many decode steps one call of the worker runs.

While the GPU runs one plan, the last one's result travels back and the next plan is made and sent.
That is the host's turnaround. A plan must outlast it, or the GPU idles. It should last little
longer, because a new request waits for the plans that are already under way.
"""

import math

from genloop.engine.schedule import Schedule

_LAUNCH_SECONDS = 1.2e-3
"""About what the worker needs to unpack a plan and to launch its first step."""
# Turnarounds vary, so a plan is made to last this many of them, but only while it stays this short.
# A longer one would visibly widen the gaps in every stream.
_MARGIN = 2.5
_MAX_SECONDS_FOR_MARGIN = 8e-3
_MAX_CALL_SECONDS = 12e-3
"""Steps are never added past this, however slow the host is."""
_PROMPT_TOKENS_PER_STEP = 256
"""This many prompt tokens take about as long as one more decode step."""
_SMOOTHING = 0.2


class Pacer:
    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._step_seconds = math.inf
        self._turnaround = 0.0

    def extra_steps(self, schedule: Schedule) -> int:
        """How many decode steps should follow the schedule's own."""
        needed = self._steps_to_outlast(self._turnaround, _MAX_CALL_SECONDS)
        with_margin = self._steps_to_outlast(_MARGIN * self._turnaround, _MAX_SECONDS_FOR_MARGIN)
        steps = min(max(needed, with_margin), self._max_steps)
        return max(steps - 1 - schedule.prompt_tokens // _PROMPT_TOKENS_PER_STEP, 0)

    def note_result(self, schedule: Schedule, seconds: float) -> None:
        """Learn from the device's time for a schedule, if that was only decoding."""
        if seconds and not (schedule.prompt_tokens or schedule.has_drafts or schedule.draft_steps):
            self._step_seconds = seconds / (1 + max(schedule.extra_steps, default=0))

    def note_turnaround(self, seconds: float) -> None:
        """`seconds` is the time between two replies, less what the second spent in the worker."""
        self._turnaround += _SMOOTHING * (min(seconds, _MAX_CALL_SECONDS) - self._turnaround)

    def _steps_to_outlast(self, turnaround: float, most_seconds: float) -> int:
        wanted = math.ceil((turnaround + _LAUNCH_SECONDS) / self._step_seconds)
        return min(wanted, math.floor(most_seconds / self._step_seconds))
