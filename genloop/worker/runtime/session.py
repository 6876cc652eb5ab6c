"""The interface of the CPU and CUDA runtimes, and how an ONNX Runtime session is opened."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import onnxruntime

from genloop.device.base import Array, Ints
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import Capacity
from genloop.protocol.manifest import GRAPH_FILE, WEIGHTS_FILE, require_file
from genloop.worker.runtime.spans import Spans

NO_GRAPH = -1
TRUSTED_SPANS = {"session.paged_attention.skip_input_sanitizer": "1"}
"""This saves kernels in every layer, which would check again what `Spans.decode` has."""


class Runtime(Protocol):
    """Runs an exported graph on one kind of device, and owns its KV cache."""

    capacity: Capacity

    def copy(self, copies: Ints) -> None:
        """For each (source, target, tokens) in order, copy the start of one block to another."""

    def step(self, input_ids: Array, spans: Spans) -> Array:
        """Run a forward pass, which extends the cache, and return the logits.

        On a GPU this only queues the work. The next step overwrites the logits.
        """


def exported_graph(folder: Path) -> Path:
    require_file(folder, WEIGHTS_FILE)
    return require_file(folder, GRAPH_FILE)


def run_options(graph_id: int) -> Any:
    """For a run that only queues its work on the GPU, under one of the session's CUDA graphs."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def open_session(
    graph: Path,
    gpu: int | None = None,
    entries: Mapping[str, str] | None = None,
    content: bytes | None = None,
    **cuda_options: str,
) -> Any:
    """`content` is a changed form of the graph, to be opened in its place."""
    provider: tuple[str, dict[str, str]] = ("CPUExecutionProvider", {})
    if gpu is not None:
        # This also loads cuDNN, which has the fastest attention for decoding, and which some
        # standard operators need.
        onnxruntime.preload_dlls()
        # TF32 would round an fp32 graph's products to ten bits.
        options = {"device_id": str(gpu), "use_tf32": "0"}
        provider = ("CUDAExecutionProvider", options | cuda_options)
    session_options = onnxruntime.SessionOptions()
    # Stop the session's threads from spinning between steps, when the sampler, the sender and the
    # server need the cores.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in (entries or {}).items():
        session_options.add_session_config_entry(key, value)
    # ONNX Runtime would keep a memory pattern for each set of input shapes, and ours seldom repeat.
    session_options.enable_mem_pattern = False
    try:
        session = onnxruntime.InferenceSession(
            content or str(graph), session_options, [provider], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise SetupError(
            f"ONNX Runtime {onnxruntime.__version__} refused {graph}: {error}"
        ) from error
    if provider[0] not in session.get_providers():
        raise SetupError("ONNX Runtime could not start its CUDA provider; Triton's log says why.")
    return session
