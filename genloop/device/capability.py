"""What follows from a GPU's compute capability, written as a number such as 86 for 8.6."""

from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Precision

AMPERE = 80
"""The first architecture to have bf16 and FlashAttention."""
HOPPER = 90
"""The first architecture on which a kernel can start before the one before it has ended."""

# These describe the kernels in PyPI's onnxruntime-gpu wheels. scripts/environment.sh chooses a
# wheel by the same facts.
# 1.32, of the cuda13 extra, has machine code for these, and no PTX to compile for any other GPU.
_KERNELS_OF_1_32 = (75, 80, 86, 89, 90, 120)
# 1.26, of the cuda12 extra, has machine code from Pascal to Hopper, and PTX for later GPUs.
_OLDEST_OF_1_26 = 60


def dotted(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"


def missing_kernels(capability: int, runtime_version: str) -> str | None:
    """Why that release of ONNX Runtime cannot run on such a GPU, and the remedy.

    None if it can, or if nothing is known of the release.
    """
    if capability < _OLDEST_OF_1_26:
        return (
            f"genloop's CUDA extras need compute capability {dotted(_OLDEST_OF_1_26)} or later, "
            f"not {dotted(capability)}. Use --device cpu."
        )
    if runtime_version.startswith("1.32.") and capability not in _KERNELS_OF_1_32:
        return (
            f"ONNX Runtime {runtime_version} from PyPI has no kernels for compute capability "
            f"{dotted(capability)}. Install genloop's cuda12 extra in place of cuda13, or build "
            "ONNX Runtime for this GPU and give --device cuda."
        )
    return None


def precision_for(capability: int, asked: Precision | None) -> Precision | None:
    """The precision to run in on such a GPU. None leaves the choice to the checkpoint."""
    if capability >= AMPERE:
        return asked
    if asked == "bf16":
        raise SetupError(
            f"A GPU of compute capability {dotted(capability)} has no bf16. Export or serve with "
            "--dtype fp16."
        )
    return asked or "fp16"
