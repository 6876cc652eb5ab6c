"""A generation model's link to its step model."""

import asyncio
from collections.abc import Mapping

import numpy as np

from genloop.device.arrays import is_on_gpu
from genloop.device.base import Array
from genloop.errors import SetupError
from genloop.limits import Limits
from genloop.manifest import Callee
from genloop.steps.base import StepModel
from genloop.steps.convention import Convention, Overrides, capacity_for, detect
from genloop.steps.full_sequence import FullSequenceStep
from genloop.steps.paged import PagedStep
from genloop.steps.past_kv import PastKvStep
from genloop.triton.bls import Model
from genloop.triton.instance import Instance
from genloop.triton.tensors import to_tensor
from genloop.wire.report import Traffic
from genloop.wire.step import decode_capacity


class StepLink:
    """Checks at load all that can be read from files. `connect` does what needs a call."""

    def __init__(self, instance: Instance, callee: Callee | None, tokenizer_size: int) -> None:
        if "step_model" not in instance.parameters:
            raise SetupError(f"{instance.name} needs the parameter step_model in its config.")
        self.name = instance.parameters["step_model"]
        self.last_call: list[Traffic] = []
        self._convention: Convention | None = None
        self._bf16_inputs: list[str] = []
        if callee:
            from genloop.wire.config import as_configured, read_config  # Imports gRPC.

            callee = as_configured(callee, read_config(instance.folder.parents[1] / self.name))
            overrides = Overrides.from_parameters(instance.parameters)
            self._convention = convention = detect(self.name, callee, overrides, tokenizer_size)
            limits = Limits.from_parameters(instance.parameters)
            self._capacity = capacity_for(convention, callee, limits)
            self._bf16_inputs = [n for n, t in convention.inputs.items() if t.dtype == "BF16"]
        outputs = self._convention.outputs if self._convention else ["logits"]
        self._model = Model(self.name, outputs=outputs, host_outputs=instance.gpu is None)

    def connect(self) -> StepModel:
        if not self._convention:
            answer = Model(self.name, outputs=["capacity"]).blocking(describe=np.array([True]))
            return PagedStep(self._infer, decode_capacity(answer["capacity"]))
        arguments = self._infer, self._convention, self._capacity
        if self._convention.caches:
            return asyncio.run(PastKvStep.connect(*arguments))
        return asyncio.run(FullSequenceStep.connect(*arguments))

    async def _infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        # On the loop's own thread, which has nothing else to run: handing the call to another
        # would add two thread switches to every token.
        narrowed = {name: to_tensor(name, inputs[name], "BF16") for name in self._bf16_inputs}
        outputs = self._model.blocking(inputs, **narrowed)
        self.last_call = [
            Traffic(name, arrays is inputs, is_on_gpu(array), array.nbytes)
            for arrays in (inputs, outputs)
            for name, array in arrays.items()
        ]
        return outputs
