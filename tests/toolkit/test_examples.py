"""The examples in model_repository/."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support.serving import as_dict, infer, metric, plain_stream, serve_repository, tensors


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("examples") / "models"
    examples = Path(__file__).parents[2] / "model_repository"
    shutil.copytree(
        examples, folder, ignore=shutil.ignore_patterns("genloop*", "guard", "storyteller")
    )
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with serve_repository(folder) as running:
            yield running


def test_the_cascade_asks_the_large_model_only_when_unsure_and_fills_batches(server):
    features = np.random.default_rng(0).normal(scale=2, size=(200, 4)).astype(np.float32)
    with plain_stream(server) as (client, results):
        for i, row in enumerate(features):
            client.async_stream_infer("cascade", tensors(features=row), request_id=str(i))
    answers = {int(r.get_response().id): as_dict(r) for r in (results.get() for _ in features)}

    def softmax(scores):
        return np.exp(scores) / np.exp(scores).sum()

    unsure = [softmax(row).max() < 0.8 for row in features]
    for i, row in enumerate(features):
        assert answers[i]["model"] == [b"cascade_large" if unsure[i] else b"cascade_small"]
        expected = softmax(4 * row if unsure[i] else row)
        np.testing.assert_allclose(answers[i]["probabilities"], expected, atol=1e-5)
    assert 0 < metric(server, "nv_inference_count", "cascade_large") == sum(unsure) < 200
    assert metric(server, "nv_inference_exec_count", "cascade_small") < 100


def test_the_ensemble_hands_its_python_stage_a_gpu_tensor(server, device):
    responses = infer(server, model="pipeline", signal=np.array([1, 2, 9], np.float32))
    assert responses == [{"peak": [5.0], "arrived_on_gpu": [device == "cuda"]}]


def test_the_counter_streams_one_buffer_that_it_keeps_changing(server):
    expected = [{"frame": list(range(i, i + 8))} for i in range(100)]
    assert infer(server, model="counter", frames=100) == expected
    assert infer(server, model="counter", frames=0) == [
        "[invalid_request] frames must be at least 1, not 0"
    ]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_device_output_reaches_a_clients_cuda_shared_memory(server):
    import cupy

    memory = cupy.cuda.Memory(32)  # A handle is for a whole allocation, so not one from the pool.
    frame = cupy.ndarray(8, np.float32, cupy.cuda.MemoryPointer(memory, 0))
    handle = base64.b64encode(cupy.cuda.runtime.ipcGetMemHandle(memory.ptr))
    output = triton.InferRequestedOutput("frame")
    output.set_shared_memory("frame", frame.nbytes)
    with plain_stream(server) as (client, results):
        client.register_cuda_shared_memory("frame", handle, 0, frame.nbytes)
        client.async_stream_infer("counter", tensors(frames=3), outputs=[output])
        client.stop_stream()
        client.unregister_cuda_shared_memory()
    assert frame.tolist() == list(range(2, 10))
    assert not any(any(results.get().get_response().raw_output_contents) for _ in range(3))
