"""What a generation model answers to `describe`, for `genloop doctor` and `genloop bench`."""

from typing import NamedTuple

import msgspec


class Traffic(NamedTuple):
    """One tensor of a call, as the generation model saw it."""

    name: str
    is_input: bool
    on_gpu: bool
    size: int


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """Where a generation model's parts run, and what it has done since it loaded."""

    step_model: str | None
    """This is None when the graph runs in the generation model's process."""
    loop_on_gpu: bool
    """Whether the generation model's instance is on a GPU."""
    samples_in_step_model: bool = False
    adapters: tuple[str, ...] | None = ()
    """The names of its LoRA adapters. They are unknown until a request or a probe has come."""
    has_encoder: bool = False
    """Whether its output answers the prompt, as a translation does, and does not continue it."""
    last_call: list[Traffic]
    steps: int
    reused_tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    seconds: dict[str, float] | None
    """With the profile on, the time in each phase since the model loaded."""
