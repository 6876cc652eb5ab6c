"""The two seams between the engine and a model."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from genloop.device.base import Array
from genloop.device.tokens import TokenTable
from genloop.limits import Capacity
from genloop.scheduling.plan import Plan

Infer = Callable[[Mapping[str, Array]], Awaitable[Mapping[str, Array]]]
"""Named arrays in, named arrays out: a BLS call, or a session in this process."""


class StepModel(Protocol):
    capacity: Capacity

    async def __call__(self, plan: Plan, table: TokenTable) -> Array:
        """The logits that the plan's spans want, in their order, on the host or on a GPU."""
