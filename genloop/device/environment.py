"""Whether this Python and this machine can run a device, and the remedy where they cannot."""

import importlib.util

from genloop.device.driver import gpu_count
from genloop.errors import SetupError
from genloop.manifest import DeviceKind

# The first to have PagedAttention under CUDA graphs, and GroupQueryAttention on ragged batches.
_OLDEST_RUNTIME = (1, 32)


def check_gpu() -> None:
    if not gpu_count():
        raise SetupError(
            "No NVIDIA GPU is visible. Use --device cpu, or check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES."
        )


def check_cupy() -> None:
    if not importlib.util.find_spec("cupy"):
        raise SetupError("CuPy is not installed. Install genloop's cuda13 extra.")


def check_runtime(device: DeviceKind) -> None:
    """Raise unless a step model for `device` can run here. This never imports CuPy."""
    if device == "cuda":
        check_gpu()
        check_cupy()
    remedy = f"Install genloop's {'cuda13' if device == 'cuda' else 'cpu'} extra"
    try:
        import onnxruntime

        version = onnxruntime.__version__
    except (ImportError, AttributeError) as error:
        raise SetupError(f"ONNX Runtime cannot be imported ({error}). {remedy}.") from error
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_RUNTIME:
        raise SetupError(
            f"ONNX Runtime {version} is older than 1.32, the first with the attention that "
            f"genloop's exports use. {remedy}."
        )
    if device == "cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise SetupError(
            "This ONNX Runtime has no CUDA provider. Uninstall onnxruntime and onnxruntime-gpu, "
            "which overwrite each other, then install genloop's cuda13 extra."
        )
