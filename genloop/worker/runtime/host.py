"""An exported graph and its cache in this process, as a function from tensors to logits."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from genloop.device.arrays import to_host
from genloop.device.base import Array, Device
from genloop.device.kernel_call import Deferred
from genloop.protocol import adapters
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import StepManifest
from genloop.worker.runtime.cpu import CpuRuntime
from genloop.worker.runtime.session import Runtime
from genloop.worker.runtime.spans import Spans, check_copies
from genloop.worker.runtime.state import SlotChecker

if TYPE_CHECKING:
    from genloop.worker.runtime.cuda import CudaRuntime


class ExportedModel:
    """Checks a step's tensors, and runs them on the CPU or CUDA runtime."""

    def __init__(self, folder: Path, model: StepManifest, limits: Limits, device: Device) -> None:
        self._runtime: Runtime
        if model.device == "cuda":
            from genloop.device.cuda import CudaDevice  # These import CuPy.
            from genloop.worker.runtime.cuda import CudaRuntime

            assert isinstance(device, CudaDevice)
            self._runtime = CudaRuntime(folder, model, limits, device)
        else:
            self._runtime = CpuRuntime(folder, model, limits, device)
        self.capacity = replace(self._runtime.capacity, adapters=model.adapters)
        self._slots = SlotChecker(self.capacity.max_streams) if model.state_tensors else None

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run one step.

        On a GPU the logits are still being computed when this returns, and the next call overwrites
        their buffer.
        """
        spans = self._prepare(inputs)
        return {"logits": self._runtime.step(inputs["input_ids"], spans)}

    def defer(self, inputs: Mapping[str, Array]) -> Deferred:
        """On a GPU, hold the step back if the sampler can join its CUDA graph."""
        spans = self._prepare(inputs)
        return cast("CudaRuntime", self._runtime).defer(inputs["input_ids"], spans)

    def _prepare(self, inputs: Mapping[str, Array]) -> Spans:
        if not {"input_ids", "spans"} <= inputs.keys():
            raise InvalidRequestError("a step needs input_ids and spans")
        spans = Spans.decode(to_host(inputs["spans"]), len(inputs["input_ids"]), self.capacity)
        if adapters.INPUT in inputs:
            spans = spans.with_adapters(to_host(inputs[adapters.INPUT]), self.capacity)
        if self._slots:
            spans = self._slots.follow(spans, inputs.get("slots"))
        if "copies" in inputs:
            copies = to_host(inputs["copies"])
            check_copies(copies, self.capacity)
            self._runtime.copy(copies)
        return spans
