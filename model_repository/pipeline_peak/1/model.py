"""The ensemble's second stage, which works on its input wherever that is."""

import triton_python_backend_utils as pb_utils

from genloop.triton import as_array, to_tensor


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request.inputs()[0]) for request in requests]

    def answer(self, tensor):
        peak = abs(as_array(tensor)).max()
        outputs = [to_tensor("peak", peak), to_tensor("arrived_on_gpu", not tensor.is_cpu())]
        return pb_utils.InferenceResponse(outputs)
