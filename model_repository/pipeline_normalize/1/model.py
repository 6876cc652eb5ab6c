"""The ensemble's first stage, which leaves its result on the GPU if it has one."""

import triton_python_backend_utils as pb_utils

from genloop.triton import as_cupy, as_numpy, to_tensor


class TritonPythonModel:
    def initialize(self, args):
        self.read = as_cupy if args["model_instance_kind"] == "GPU" else as_numpy

    def execute(self, requests):
        signals = (self.read(request.inputs()[0]) for request in requests)
        return [
            pb_utils.InferenceResponse([to_tensor("normalized", signal - signal.mean())])
            for signal in signals
        ]
