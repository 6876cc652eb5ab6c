"""A step model that does no work. The first call gives it the size of its logits."""

import numpy as np
import triton_python_backend_utils as pb_utils

from genloop.triton import as_numpy, to_tensor


class TritonPythonModel:
    def initialize(self, args):
        self.on_gpu = args["model_instance_kind"] == "GPU"

    def execute(self, requests):
        if (size := pb_utils.get_input_tensor_by_name(requests[0], "vocabulary")) is not None:
            self.logits = np.random.default_rng().normal(size=(1, *as_numpy(size))).astype("f2")
            if self.on_gpu:
                import cupy

                self.logits = cupy.asarray(self.logits)
        return [pb_utils.InferenceResponse([to_tensor("logits", self.logits)])]
