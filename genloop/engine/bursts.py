"""Holds new prompts back for a few steps while more of them are arriving.

Requests that are sent together reach the engine over several steps. If each step took those that
had come, every decoding stream would pause several times. Gathered, they cost it one pause.
"""

from genloop.engine.schedule import Load, Schedule

_FEWEST_IN_A_BURST = 2
_MOST_STEPS_HELD = 4


class BurstGatherer:
    def __init__(self) -> None:
        self._prompts_held = 0
        self._steps_held = 0

    def holds(self, load: Load, running: Schedule | None) -> bool:
        """Whether the next step should only decode. Call it once for each step.

        `running` is the step that the device starts while the next is planned.
        """
        holds = bool(running and load.decoding and self._expects_more(load, running))
        self._prompts_held = load.prompts if holds else 0
        self._steps_held = self._steps_held + 1 if holds else 0
        return holds

    def _expects_more(self, load: Load, running: Schedule) -> bool:
        if running.prompt_tokens:
            # That step is a long one, and the prompts that come during it are not here yet.
            return running.finishes_prompts
        if running.extra_steps or self._steps_held >= _MOST_STEPS_HELD:
            return False  # A plan of several steps has let prompts gather for long enough.
        if self._steps_held:
            return load.prompts > self._prompts_held
        return load.prompts >= _FEWEST_IN_A_BURST
