"""The loop that people write by hand: one request at a time, the whole text computed again at each
step, and every position's logits brought to the host."""

import numpy as np
import triton_python_backend_utils as pb_utils

from genloop.triton import Model, as_numpy, to_tensor


class TritonPythonModel:
    def execute(self, requests):
        [request], step = requests, Model("genloop_step", outputs=["logits"], host_outputs=True)
        ids, [count] = (
            as_numpy(pb_utils.get_input_tensor_by_name(request, name))
            for name in ("prompt", "max_tokens")
        )
        for _ in range(count):
            spans = np.array([[0, len(ids), len(ids), *range(len(ids) // 256 + 1)]], np.int32)
            logits = step.blocking(input_ids=ids, spans=spans)["logits"]
            ids = np.append(ids, np.int32(logits[-1].argmax()))
        return [pb_utils.InferenceResponse([to_tensor("ids", ids)])]
