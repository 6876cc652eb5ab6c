"""Times BLS alone: device ids in, device logits out, one argmax and the download of its id."""

import time

import numpy as np
import triton_python_backend_utils as pb_utils

from genloop.triton import Model, as_numpy, to_tensor


class TritonPythonModel:
    def initialize(self, args):
        self.on_gpu = args["model_instance_kind"] == "GPU"

    def execute(self, requests):
        step, ids = Model("empty_step", host_outputs=not self.on_gpu), np.zeros(1, np.int64)
        step.blocking(ids=ids, vocabulary=as_numpy(requests[0].inputs()[0]))
        moments = []
        for _ in range(500):
            ids = step.blocking(ids=ids)["logits"].argmax(axis=1)
            ids.tolist()
            moments.append(time.perf_counter())
        return [pb_utils.InferenceResponse([to_tensor("seconds", np.diff(moments))])]
