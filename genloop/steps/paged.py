"""The convention of genloop's own exports: packed tokens in, and the cache inside the callee."""

import numpy as np

from genloop.device.base import Array
from genloop.device.tokens import TokenTable
from genloop.limits import Capacity
from genloop.scheduling.plan import Plan
from genloop.steps.base import Infer
from genloop.wire.step import encode_spans


class PagedStep:
    def __init__(self, infer: Infer, capacity: Capacity) -> None:
        self._infer = infer
        self.capacity = capacity

    async def __call__(self, plan: Plan, table: TokenTable) -> Array:
        inputs = {
            "spans": encode_spans(plan.spans),
            "input_ids": table.gather([(s.sequence.slot, s.start, s.tokens) for s in plan.spans]),
        }
        if plan.copies:
            inputs["copies"] = np.array(plan.copies, np.int32)
        return (await self._infer(inputs))["logits"]
