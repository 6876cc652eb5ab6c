"""What a generation model answers to `describe`, for `genloop doctor`."""

from typing import NamedTuple

import msgspec


class Traffic(NamedTuple):
    """One tensor of a call, as the generation model saw it."""

    name: str
    is_input: bool
    on_gpu: bool
    size: int


class Report(msgspec.Struct, frozen=True, kw_only=True):
    step_model: str
    loop_on_gpu: bool
    last_call: list[Traffic]
