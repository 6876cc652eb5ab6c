#!/usr/bin/env python3
"""Measure the memory of a Python stub that reads a GPU model's output, in three ways.

Needs a GPU, and torch built for CUDA.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton

from genloop.launcher.installation import Installation
from genloop.launcher.launch import launch
from genloop.launcher.served import Served

CONFIG = """backend: "python" instance_group {{ kind: {kind} }}
input {{ name: "go" data_type: TYPE_BOOL dims: 1 optional: true }}
output {{ name: "y" data_type: TYPE_FP32 dims: -1 }}"""
MODEL = """import triton_python_backend_utils as pb_utils
from genloop.triton import Model, to_tensor
class TritonPythonModel:
    def execute(self, requests):
        {body}
        return [pb_utils.InferenceResponse([to_tensor("y", y)])]
"""
SOURCE = "import cupy; y = cupy.ones(2**20, 'float32')"
READERS = {
    "toolkit_host_outputs": "y = Model('source', host_outputs=True).blocking(go=True)['y'].max()",
    "toolkit_device_outputs": "y = Model('source').blocking(go=True)['y'].max().get()",
    "torch": (
        "import torch; call = pb_utils.InferenceRequest("
        "model_name='source', inputs=[to_tensor('go', True)], requested_output_names=['y']); "
        "y = torch.from_dlpack(call.exec().output_tensors()[0].to_dlpack()).max().cpu().numpy()"
    ),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, body in {"source": SOURCE, **READERS}.items():
            kind = "KIND_CPU" if "host" in name else "KIND_GPU"
            Path(folder, name, "1").mkdir(parents=True)
            Path(folder, name, "config.pbtxt").write_text(CONFIG.format(kind=kind))
            Path(folder, name, "1/model.py").write_text(MODEL.format(body=body))
        with (
            launch(Served(folder), Installation.find()) as (server, _),
            triton.InferenceServerClient(server.url) as client,
        ):
            go = triton.InferInput("go", [1], "BOOL").set_data_from_numpy(np.array([True]))
            stubs = psutil.Process(server.process.pid).children(recursive=True)
            print(*nvidia_smi("gpu=name"), "\n| Stub | GPU, MiB | Host (resident), MiB |")
            for name in READERS:
                for _ in range(10):
                    assert client.infer(name, [go]).as_numpy("y").tolist() == [1]
                stub = next(s for s in stubs if f"/{name}/" in s.cmdline()[1])
                on_gpu = dict(row.split(", ") for row in nvidia_smi("compute-apps=pid,used_memory"))
                assert on_gpu, "nvidia-smi does not show processes here"
                resident = stub.memory_info().rss >> 20
                print(f"| {name} | {on_gpu.get(str(stub.pid), 0)} | {resident} |")


def nvidia_smi(query: str) -> list[str]:
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).splitlines()


if __name__ == "__main__":
    main()
