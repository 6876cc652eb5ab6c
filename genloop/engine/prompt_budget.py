"""Chooses how many prompt tokens a step computes.

Large steps compute prompts most cheaply, but every stream that is decoding waits for them. So a
step is kept within a latency goal, and the goal stretches with the prompts that are waiting.
"""

import math

from genloop.engine.schedule import Load, Schedule

_GOAL_IN_DECODE_STEPS = 12
"""The goal where none is set. It is relative, so that it suits any model on any card."""
_FEWEST_TOKENS = 256
"""Fewer prompt tokens than this would hardly shorten a step."""
_TOKENS_BEFORE_TIMING = 1024
_PROMPTS_PER_DECODE = 2
"""With more prompts than this for each decoding stream, the goal stretches in proportion."""
_SMOOTHING = 0.3


class PromptBudget:
    def __init__(self, most_tokens: int, goal_seconds: float | None) -> None:
        self._most_tokens = most_tokens
        self._goal_seconds = goal_seconds
        self._decode_seconds = 0.0
        self._token_seconds = 0.0

    def tokens(self, load: Load) -> int:
        prompts, prompt_tokens, decoding = load
        if not decoding:
            return self._most_tokens
        within_goal = self._tokens_within_goal()
        # A burst that can be finished in one longer step pauses each stream only once.
        for_a_burst = min(within_goal * (prompts + decoding) // decoding, self._most_tokens)
        if prompt_tokens <= for_a_burst:
            return for_a_burst
        stretch = max(prompts / (_PROMPTS_PER_DECODE * decoding), 1)
        return min(math.floor(within_goal * stretch), self._most_tokens)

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

    def _tokens_within_goal(self) -> int:
        if not (self._decode_seconds and self._token_seconds):
            return _TOKENS_BEFORE_TIMING
        goal = self._goal_seconds or _GOAL_IN_DECODE_STEPS * self._decode_seconds
        return max(math.floor(goal / self._token_seconds), _FEWEST_TOKENS)


def _smoothed(average: float, latest: float) -> float:
    return average + _SMOOTHING * (latest - average) if average else latest
