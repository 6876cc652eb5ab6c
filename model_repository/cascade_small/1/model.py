"""Stands in for a classifier: a softmax of its input, batched. `cascade_large` links to this."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils

from genloop.triton import as_numpy, to_tensor


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.sharpness = float(parameters["sharpness"]["string_value"])
        self.xp = np
        if args["model_instance_kind"] == "GPU":
            import cupy

            self.xp = cupy

    def execute(self, requests):
        parts = [as_numpy(request.inputs()[0]) for request in requests]
        scores = self.sharpness * self.xp.asarray(np.concatenate(parts))
        weights = self.xp.exp(scores - scores.max(axis=1, keepdims=True))
        probabilities = weights / weights.sum(axis=1, keepdims=True)
        ends = np.cumsum([len(part) for part in parts]).tolist()
        return [
            pb_utils.InferenceResponse([to_tensor("probabilities", rows)])
            for rows in self.xp.split(probabilities, ends[:-1])
        ]
