"""The convention of genloop's own exports: packed tokens in, and the cache inside the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from genloop.device.arrays import module_of
from genloop.device.base import Array
from genloop.device.kernel_call import Deferred
from genloop.protocol import adapters
from genloop.protocol.limits import Capacity
from genloop.protocol.step import Fork
from genloop.worker.runners.base import Infer
from genloop.worker.step import Step
from genloop.worker.token_table import TokenTable

if TYPE_CHECKING:
    from genloop.worker.runners.encoder import Encoder
    from genloop.worker.runtime.host import ExportedModel


class PagedRunner:
    is_paged = True
    encoder: "Encoder | None" = None
    gives_every_position = True

    def __init__(
        self,
        infer: Infer,
        capacity: Capacity,
        is_async: bool = False,
        defer: Callable[[Mapping[str, Array]], Deferred] | None = None,
    ) -> None:
        self._infer = infer
        self._defer = defer
        self.capacity = capacity
        self.is_async = is_async

    @classmethod
    def in_process(cls, model: "ExportedModel", on_gpu: bool) -> Self:
        return cls(model, model.capacity, on_gpu, model.defer if on_gpu else None)

    def forward(self, step: Step, table: TokenTable) -> Array:
        return self._infer(self._inputs(step, table))["logits"]

    def defer(self, step: Step, table: TokenTable) -> Deferred:
        """Like `forward`, for a caller that will launch the sampler next and nothing between."""
        if self._defer:
            return self._defer(self._inputs(step, table))
        return Deferred(self.forward(step, table))

    def fork(self, forks: Sequence[Fork]) -> None:
        """The engine shares and copies the blocks."""

    def release(self, slot: int) -> None:
        """The engine owns the blocks, and a span that starts at 0 resets its slot's state."""

    def with_vocabulary(self, size: int) -> "PagedRunner":
        """For a draft model whose vocabulary is padded to another size than its target's.

        Only padding is lost, since the two have the same tokenizer.
        """
        own = self.capacity.vocabulary

        def infer(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
            ids = inputs["input_ids"].clip(0, own - 1)
            logits = self._infer({**inputs, "input_ids": ids})["logits"]
            resized = module_of(logits).full((len(logits), size), -np.inf, logits.dtype)
            resized[:, :own] = logits[:, :size]
            return {"logits": resized}

        return self if size == own else PagedRunner(infer, self.capacity, self.is_async)

    def _inputs(self, step: Step, table: TokenTable) -> dict[str, Array]:
        inputs = {"spans": step.table, "input_ids": table.gather(*step.input_places)}
        if step.copies is not None:
            inputs["copies"] = step.copies
        if step.adapters is not None:
            inputs[adapters.INPUT] = step.adapters
        if self.capacity.is_recurrent:
            inputs["slots"] = step.slots
        return inputs
