"""The loop that people write by hand: one request at a time, the whole text computed again at each
step, and every position's logits brought to the host."""

import numpy as np
import triton_python_backend_utils as pb_utils

from genloop.triton import as_numpy, to_tensor


def call(output, **inputs):
    response = pb_utils.InferenceRequest(
        model_name="genloop_step",
        request_id="genloop/0:by hand",  # It takes genloop's place, and so its cache.
        inputs=[to_tensor(*each) for each in inputs.items()],
        requested_output_names=[output],
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
    ).exec()
    return response.output_tensors()[0].as_numpy()


class TritonPythonModel:
    def execute(self, requests):
        ids, [count] = (
            as_numpy(pb_utils.get_input_tensor_by_name(requests[0], name))
            for name in ("prompt", "max_tokens")
        )
        call("capacity", describe=True)
        for _ in range(count):
            spans = np.array([[0, len(ids), len(ids), *range(len(ids) // 256 + 1)]], np.int32)
            logits = call("logits", input_ids=ids, spans=spans)
            ids = np.append(ids, np.int32(logits[-1].argmax()))
        return [pb_utils.InferenceResponse([to_tensor("ids", ids)])]
