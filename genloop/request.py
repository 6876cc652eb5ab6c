"""What a generation is asked to do, and what comes of it."""

import enum
from dataclasses import dataclass
from typing import Any

from genloop.errors import InvalidRequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024

_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (1, 2**63 - 1),
    "min_tokens": (0, 2**63 - 1),
    "temperature": (0, 1e6),
    "top_k": (-1, 2**63 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (-(2**63), 2**64 - 1),
}
# Below this, dividing by the temperature overflows float32 and changes no draw.
_GREEDY_BELOW = 1e-5


class FinishReason(enum.StrEnum):
    """Why a generation ended."""

    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """How to sample and when to stop, under vLLM's names and with its defaults."""

    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}")
        if self.top_p == 0:
            raise InvalidRequestError("top_p must be above 0; 1 keeps every token")
        if self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})"
            )
        for what, size, limit in (
            ("the number of strings in stop", len(self.stop), MAX_STOP_STRINGS),
            ("the length of a stop string", max(map(len, self.stop), default=0), MAX_STOP_LENGTH),
            ("the number of stop_token_ids", len(self.stop_token_ids), MAX_STOP_TOKEN_IDS),
        ):
            if size > limit:
                raise InvalidRequestError(f"{what} is {size}; the limit is {limit}")

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def penalized(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(frozen=True, slots=True)
class Request:
    """One generation, whichever dialect it arrived in."""

    prompt: str | list[int]
    options: Options = Options()
    streaming: bool = False
    echo_prompt: bool = False
    cancel_key: str | None = None


@dataclass(frozen=True, slots=True)
class Output:
    """One response: what a generation has made since its last one."""

    text: str
    token_ids: Any
    """An INT32 array, on the device where the loop runs. Valid only while it is being sent."""
    prompt_length: int
    finish_reason: FinishReason | None
    """Set on the last output, and on no other."""
