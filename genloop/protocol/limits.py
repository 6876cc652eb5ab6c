"""The limits that an operator asks for, and the capacity that a step model ends up with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Self

from genloop.protocol.declaration import (
    COUNT,
    SIZE,
    SWITCH,
    Setting,
    parameter_names,
    read_parameters,
    whole_number,
    write_parameters,
)
from genloop.protocol.errors import SetupError

DEFAULT_CPU_STREAMS = 16
DEFAULT_GPU_STREAMS = 256
MAX_DRAFT_TOKENS = 15
MAX_DRAFTING_STREAMS = 32
"""In a larger batch the host is the bottleneck, and drafts only add to its work."""
NGRAM = "ngram"
"""The value of `speculate` that drafts from the text itself. Any other names a draft model."""
RECURRENT_LIMIT = "the model has a recurrent state, which cannot be shared or rolled back"

_DRAFT_CACHE_PERCENT = 15
_MAIN_CACHE_PERCENT = 60


@dataclass(frozen=True, slots=True)
class Limits:
    """The settings of the model that holds the graph and its cache. None leaves it the choice."""

    max_context: Annotated[
        int | None,
        Setting(whole_number(2).or_auto(), "The most tokens in a prompt and its output together."),
    ] = None

    max_streams: Annotated[
        int | None,
        Setting(COUNT.or_auto(), "The most requests that run at once."),
    ] = None

    cache_memory: Annotated[
        int | None,
        Setting(SIZE.or_auto(), "Memory for the attention cache, such as 8GiB."),
    ] = None

    cache_percent: Annotated[
        int | None,
        Setting(
            COUNT.or_auto(),
            "Without cache_memory, the most of the free memory to take, where two models share it.",
            has_flag=False,
        ),
    ] = None

    fused_kernels: Annotated[
        bool,
        Setting(SWITCH, "On a GPU, run small batches with genloop's kernels where they apply."),
    ] = True

    @classmethod
    def names(cls) -> list[str]:
        return parameter_names(cls)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> Self:
        return cls(**read_parameters(cls, parameters))

    def to_parameters(self) -> dict[str, str]:
        parameters = write_parameters(self)
        if self.cache_percent is None:
            del parameters["cache_percent"]  # Only a model that shares its memory needs it.
        if self.fused_kernels:
            del parameters["fused_kernels"]  # Most models have no use for it.
        return parameters

    def check_context(self, most: int) -> None:
        if self.max_context and not 2 <= self.max_context <= most:
            raise SetupError(
                f"max_context must be from 2 to the model's {most}, not {self.max_context}."
            )

    def for_draft_model(self, context: int) -> "Limits":
        """The limits of a draft model whose own context is `context`."""
        return Limits(
            max_context=self.max_context and min(self.max_context, context),
            max_streams=min(self.max_streams or MAX_DRAFTING_STREAMS, MAX_DRAFTING_STREAMS),
            cache_percent=_DRAFT_CACHE_PERCENT,
            fused_kernels=self.fused_kernels,
        )

    def beside_draft_model(self) -> "Limits":
        """The limits of a model that leaves room for a draft model.

        Triton loads the two at once, so either may find the other's memory still free.
        """
        return replace(self, cache_percent=_MAIN_CACHE_PERCENT)


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a step model can hold. The cache always has room for one full context."""

    max_context: int
    max_streams: int
    blocks: int
    block_size: int
    prefill_tokens: int
    """The most prompt tokens in one step."""
    vocabulary: int
    parameters: int = 0
    """The model's size, from which a draft's cost is estimated. It is 0 where it is unknown."""
    is_recurrent: bool = False
    """Whether the model keeps a state for each slot, which cannot be rolled back or shared."""
    adapters: tuple[str, ...] = ()
    """The names of its LoRA adapters."""
    encoder_tokens: int = 0
    """The longest input of an encoder that reads text."""
    audio_features: tuple[int, int] | None = None
    """The mel bins and the frames of the input of an encoder that reads audio."""

    @property
    def has_encoder(self) -> bool:
        return bool(self.encoder_tokens or self.audio_features)

    @property
    def rows(self) -> int:
        return step_rows(self.max_streams)


def step_rows(streams: int) -> int:
    """The most rows of logits that a step gives, drafts included."""
    return max(streams, min(128, streams * (MAX_DRAFT_TOKENS + 1)))


def parse_count(name: str, text: str) -> int:
    """A whole number above 0, for a value that is no declared setting."""
    count: int = COUNT.parse(name, text)
    return count
