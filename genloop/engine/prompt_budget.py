"""Chooses how many prompt tokens a step computes.

Large steps compute prompts most cheaply, but every stream that is decoding waits for them. So a
step is kept within a latency goal, and the goal stretches when prompts outnumber those streams.
"""

import math

from genloop.engine.schedule import Schedule

_GOAL_IN_DECODE_STEPS = 12
"""The goal where none is set. It is relative, so that it suits any model on any card."""
_FEWEST_TOKENS = 256
"""Fewer prompt tokens than this would hardly shorten a step."""
_TOKENS_BEFORE_TIMING = 1024
_SMOOTHING = 0.3


class PromptBudget:
    def __init__(self, most_tokens: int, goal_seconds: float | None) -> None:
        self._most_tokens = most_tokens
        self._goal_seconds = goal_seconds
        self._decode_seconds = 0.0
        self._token_seconds = 0.0

    def tokens(self, prompts: int, decoding: int) -> int:
        """The budget when so many sequences have prompts to compute, and so many are decoding."""
        if not decoding:
            return self._most_tokens
        within_goal = _TOKENS_BEFORE_TIMING
        if self._decode_seconds and self._token_seconds:
            goal = self._goal_seconds or _GOAL_IN_DECODE_STEPS * self._decode_seconds
            within_goal = math.floor(goal / self._token_seconds)
        stretched = max(within_goal, _FEWEST_TOKENS) * max(prompts, decoding) // decoding
        return min(stretched, self._most_tokens)

    def note_result(self, schedule: Schedule, seconds: float) -> None:
        """Learn from the device's time for a schedule."""
        if schedule.has_drafts or schedule.draft_steps or schedule.scored:
            return
        extra_steps = max(schedule.extra_steps, default=0)
        if not schedule.prompt_tokens:
            self._decode_seconds = _smoothed(self._decode_seconds, seconds / (1 + extra_steps))
        elif schedule.prompt_tokens >= _FEWEST_TOKENS:
            own_seconds = seconds - extra_steps * self._decode_seconds
            if own_seconds > 0:
                latest = own_seconds / schedule.prompt_tokens
                self._token_seconds = _smoothed(self._token_seconds, latest)


def _smoothed(average: float, latest: float) -> float:
    return average + _SMOOTHING * (latest - average) if average else latest
