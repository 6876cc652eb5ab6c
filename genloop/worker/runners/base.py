"""The two seams between the worker and a model."""

from collections.abc import Callable, Mapping
from typing import Protocol

from genloop.device.base import Array
from genloop.protocol.limits import Capacity
from genloop.worker.step import Step
from genloop.worker.token_table import TokenTable

Infer = Callable[[Mapping[str, Array]], Mapping[str, Array]]
"""Named arrays in, named arrays out: a BLS call, or a session in this process."""


class ModelRunner(Protocol):
    capacity: Capacity
    is_paged: bool
    """Whether the model keeps a cache of blocks, which the step's block tables index."""
    is_async: bool
    """Whether `forward` only queues the work on the GPU, and returns before it is done."""
    gives_every_position: bool
    """Whether a span may ask for the logits of more than its last position."""

    def forward(self, step: Step, table: TokenTable) -> Array:
        """The logits that the step's spans ask for, in their order, on the host or on a GPU."""

    def release(self, slot: int) -> None:
        """Drop what is kept for the sequence in this slot."""
