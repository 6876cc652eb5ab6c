"""Serves an ONNX file on a Triton that lacks the onnxruntime backend, with the same tensors."""

from typing import Any

import triton_python_backend_utils as pb_utils

from genloop.device.choice import open_device
from genloop.device.environment import check_runtime
from genloop.triton.instance import exit_soon, loading
from genloop.triton.stream import error_response
from genloop.triton.tensors import as_arrays, to_tensor


class OnnxModel:
    """A Python backend model that runs the ONNX file named by its `file` parameter."""

    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as instance:
            check_runtime("cpu" if instance.gpu is None else "cuda")
            # This imports ONNX Runtime, so it must come after the check.
            from genloop.worker.runtime.plain import open_plain_session

            # genloop's loop pads a past to round sizes, so a decoder's calls repeat their shapes.
            has_past = any(name.startswith("past") for name in instance.inputs)
            graph = instance.folder / instance.parameters["file"]
            self._session = open_plain_session(graph, open_device(instance.gpu), has_past)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request, request is requests[-1]) for request in requests]

    def _answer(self, request: Any, is_last: bool) -> Any:
        try:
            # Held to the end, since dropping a device input waits for the GPU.
            inputs = as_arrays(request.inputs())
            outputs = self._session(inputs, list(request.requested_output_names()))
            if not is_last:
                # The next run may overwrite them before Triton has read them.
                outputs = {name: array.copy() for name, array in outputs.items()}
            return pb_utils.InferenceResponse([to_tensor(*output) for output in outputs.items()])
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            return error_response(error)

    def finalize(self) -> None:
        exit_soon()
