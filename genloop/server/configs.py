"""The `config.pbtxt` and `model.py` files that genloop writes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from genloop.errors import SetupError
from genloop.limits import DEFAULT_MAX_QUEUE, Limits
from genloop.manifest import Backend, Callee, DeviceKind, StepManifest
from genloop.wire import step as step_wire
from genloop.wire.dialects import DEFAULT_DIALECT, DEFAULT_NAME, dialect_named
from genloop.wire.tensor import Signature

GENERATION_SOURCE = """\
from genloop.triton.generation_model import GenerationModel

TritonPythonModel = GenerationModel
"""
STEP_SOURCE = """\
from genloop.triton.step_model import StepModel

TritonPythonModel = StepModel
"""

ONNX_SOURCE = """\
from genloop.triton.onnx_model import OnnxModel

TritonPythonModel = OnnxModel
"""
STEP_FOLDER = "step"
"""Inside the version folder of a generation model that runs its network itself."""
DEVICE_INPUTS = "FORCE_CPU_ONLY_INPUT_TENSORS"
"""Unless this parameter is "no", Triton copies a Python model's device inputs to the host."""

# Triton's Python backend puts the name in a shell command without quoting it.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What can change without exporting the weights again."""

    name: str = DEFAULT_NAME
    dialect: str = DEFAULT_DIALECT
    limits: Limits = Limits()
    max_queue: int = DEFAULT_MAX_QUEUE
    in_process: bool = False
    prefix_cache: bool = True
    profile: bool = False

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise SetupError(
                f"The name {self.name!r} will not do. Use up to 100 ASCII letters, digits, "
                "'_', '.' and '-', starting with a letter or digit."
            )

    @property
    def step_name(self) -> str:
        return f"{self.name}_step"


def generation_config(
    settings: Settings, step: str, device: DeviceKind, parameters: Mapping[str, str], gpu: int = 0
) -> str:
    """`step` is the step model's name, or in process the name of its graph in STEP_FOLDER."""
    parameters = {
        **({"step_file": f"{STEP_FOLDER}/{step}"} if settings.in_process else {"step_model": step}),
        "dialect": settings.dialect,
        "max_queue": str(settings.max_queue),
        "prefix_cache": str(settings.prefix_cache).lower(),
        "profile": str(settings.profile).lower(),
        **parameters,
    }
    dialect = dialect_named(settings.dialect)
    config = _python_config(settings.name, dialect.INPUTS, dialect.OUTPUTS, parameters)
    config.max_batch_size = dialect.MAX_BATCH
    config.model_transaction_policy.decoupled = True
    return as_text(_placed(config, device, gpu))


def step_config(settings: Settings, model: StepManifest) -> str:
    parameters = settings.limits.to_parameters()
    if model.device == "cuda":
        parameters[DEVICE_INPUTS] = "no"
    outputs = step_wire.outputs(model.device, model.vocabulary)
    config = _python_config(settings.step_name, step_wire.INPUTS, outputs, parameters)
    return as_text(_placed(config, model.device))


def native_config(
    name: str, callee: Callee, device: DeviceKind, backend: Backend, file: str = ""
) -> str:
    """For Triton's onnxruntime or tensorrt backend."""
    platform = "tensorrt_plan" if backend == "tensorrt" else "onnxruntime_onnx"
    config = model_config_pb2.ModelConfig(name=name, platform=platform, default_model_filename=file)
    add_tensors(config.input, callee.inputs)
    add_tensors(config.output, callee.outputs)
    _placed(config, device)
    if backend == "tensorrt":
        config.instance_group[0].profile.extend(["0", "1"])  # Otherwise only the first is used.
    return as_text(config)


def add_tensors(
    field: Any,
    tensors: Mapping[str, tuple[str, tuple[int, ...]]],
    batched: bool = False,
    **more: bool,
) -> None:
    for name, (dtype, dims) in tensors.items():
        if f"TYPE_{dtype}" not in model_config_pb2.DataType.keys():  # noqa: SIM118
            raise SetupError(f"{name} is {dtype}, for which Triton has no type.")
        field.add(name=name, data_type=f"TYPE_{dtype}", dims=dims[batched:] or [1], **more)


def as_text(config: Any) -> str:
    """Text format with one top-level entry a line, which makes the tensors read as a table."""
    text: str = text_format.MessageToString(config, use_short_repeated_primitives=True)
    return re.sub(r"\n +|\n(?=})", " ", text)


def _python_config(
    name: str, inputs: Signature, outputs: Signature, parameters: Mapping[str, str]
) -> Any:
    config = model_config_pb2.ModelConfig(name=name, backend="python")
    # The model says which inputs a request lacks, and more clearly than Triton.
    add_tensors(config.input, inputs, optional=True)
    add_tensors(config.output, outputs)
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return config


def _placed(config: Any, device: DeviceKind, gpu: int = 0) -> Any:
    if device == "cuda":
        config.instance_group.add(kind="KIND_GPU", count=1, gpus=[gpu])
    else:
        config.instance_group.add(kind="KIND_CPU", count=1)
    return config
