"""Calls to another model in the same server."""

from collections.abc import Mapping

import triton_python_backend_utils as pb_utils

from genloop.device.base import Array
from genloop.errors import GenerationError
from genloop.triton.tensors import to_arrays, to_tensors


class Callee:
    def __init__(self, model: str, outputs: list[str], host_outputs: bool = False) -> None:
        self._model = model
        self._request = {"model_name": model, "requested_output_names": outputs}
        if host_outputs:
            memory = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0)
            self._request["preferred_memory"] = memory

    async def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The engine's `Infer`. It waits on the calling thread, with the GIL released: the loop
        has nothing else to run, and `async_exec` would add two thread switches to every token."""
        return self.call(inputs)

    def call(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        response = pb_utils.InferenceRequest(inputs=to_tensors(inputs), **self._request).exec()
        if response.has_error():
            raise GenerationError(f"the model {self._model} failed: {response.error().message()}")
        return to_arrays(response.output_tensors())
