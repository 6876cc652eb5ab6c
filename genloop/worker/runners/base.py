"""The two seams between the worker and a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from genloop.device.base import Array
from genloop.protocol.limits import Capacity
from genloop.protocol.step import Fork
from genloop.worker.step import Step
from genloop.worker.token_table import TokenTable

if TYPE_CHECKING:
    from genloop.worker.runners.encoder import Encoder

Infer = Callable[[Mapping[str, Array]], Mapping[str, Array]]
"""Named arrays in, named arrays out: a BLS call, or a session in this process."""


class ModelRunner(Protocol):
    capacity: Capacity
    encoder: "Encoder | None"
    is_paged: bool
    """Whether the model keeps a cache of blocks, which the step's block tables index."""
    is_async: bool
    """Whether `forward` only queues the work on the GPU, and returns before it is done."""
    gives_every_position: bool
    """Whether a span may ask for the logits of more than its last position."""

    def forward(self, step: Step, table: TokenTable) -> Array:
        """The logits that the step's spans ask for, in their order, on the host or on a GPU."""

    def fork(self, forks: Sequence[Fork]) -> None:
        """Copy what is kept for each parent's slot to its child's."""

    def release(self, slot: int) -> None:
        """Drop what is kept for the sequence in this slot."""
