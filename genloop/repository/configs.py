"""The `config.pbtxt` and `model.py` files that genloop writes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from genloop.dialects.registry import dialect_named
from genloop.protocol import step_tensors
from genloop.protocol.declaration import write_parameters
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import GRAPH_FILE, Backend, Callee, DeviceKind, StepManifest
from genloop.protocol.settings import Settings
from genloop.protocol.tensor import Signature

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
"""Where a generation model that runs in process keeps its graph, inside its version folder."""
DRAFT_FOLDER = "draft"
DEVICE_INPUTS = "FORCE_CPU_ONLY_INPUT_TENSORS"
"""Unless this parameter is "no", Triton copies a Python model's device inputs to the host."""


def generation_config(
    settings: Settings,
    steps: Sequence[str],
    device: DeviceKind,
    parameters: Mapping[str, str],
    gpus: Sequence[int],
) -> str:
    """The config of a generation model, with its settings and any further `parameters`.

    `steps` has each replica's step model. In process, it has the name of the graph in STEP_FOLDER.
    """
    # `add_processors` writes this one, since it names the copies that it makes.
    parameters = {**write_parameters(replace(settings, logits_processors=())), **parameters}
    if settings.in_process:
        parameters["step_file"] = f"{STEP_FOLDER}/{steps[0]}"
    else:
        parameters["step_model"] = ",".join(steps)
    if not settings.speculate:
        del parameters["draft_tokens"]
    elif settings.draft_model and settings.in_process:
        parameters["speculate"] = f"{DRAFT_FOLDER}/{GRAPH_FILE}"
    elif settings.draft_model:
        parameters["speculate"] = ",".join(settings.draft_names)
    dialect = dialect_named(settings.dialect)
    config = _python_config(settings.name, dialect.INPUTS, dialect.OUTPUTS, parameters)
    config.max_batch_size = dialect.MAX_BATCH
    config.model_transaction_policy.decoupled = True
    for gpu in gpus:
        if (settings.frontends or 1) > 1:
            # The engine gets an instance to itself, to which Triton gives no requests.
            _placed(config, device, gpu, passive=True)
        _placed(config, device, gpu, count=settings.frontends or 1)
    return as_text(config)


def step_config(
    name: str,
    limits: Limits,
    model: StepManifest,
    gpu: int,
    has_worker: bool = False,
    draft_name: str | None = None,
) -> str:
    """A step model without a worker only returns logits. A worker calls `draft_name` for drafts."""
    parameters = limits.to_parameters()
    if draft_name:
        parameters["speculate"] = draft_name
    if model.device == "cuda":
        parameters[DEVICE_INPUTS] = "no"
    inputs, outputs = step_tensors.INPUTS, step_tensors.outputs(model.device, model.vocabulary)
    if model.state_tensors:
        inputs = inputs | step_tensors.RECURRENT_INPUTS
    if model.adapters:
        inputs = inputs | step_tensors.ADAPTER_INPUTS
    if has_worker:
        inputs, outputs = inputs | step_tensors.WORKER_INPUTS, outputs | step_tensors.WORKER_OUTPUTS
    return as_text(_placed(_python_config(name, inputs, outputs, parameters), model.device, gpu))


def onnx_step_config(name: str, parameters: Mapping[str, str], device: DeviceKind, gpu: int) -> str:
    """A step model whose worker runs an ONNX file that is not genloop's own graph."""
    inputs = {"describe": step_tensors.INPUTS["describe"], **step_tensors.WORKER_INPUTS}
    config = _python_config(name, inputs, step_tensors.WORKER_OUTPUTS, parameters)
    return as_text(_placed(config, device, gpu))


def native_config(
    name: str, callee: Callee, device: DeviceKind, gpu: int, backend: Backend, file: str = ""
) -> str:
    """The config of a step model on Triton's onnxruntime or tensorrt backend."""
    platform = "tensorrt_plan" if backend == "tensorrt" else "onnxruntime_onnx"
    config = model_config_pb2.ModelConfig(name=name, platform=platform, default_model_filename=file)
    add_tensors(config.input, callee.inputs)
    add_tensors(config.output, callee.outputs)
    _placed(config, device, gpu)
    if backend == "tensorrt":
        config.instance_group[0].profile.extend(["0", "1"])  # Otherwise only the first is used.
    elif device == "cuda" and any(dtype == "FP32" for dtype, _ in callee.outputs.values()):
        # By default ONNX Runtime multiplies fp32 in TF32, which keeps ten bits of the mantissa.
        accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
        accelerators.add(name="cuda", parameters={"use_tf32": "0"})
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
    # All inputs are optional, because the model names a missing one more clearly than Triton does.
    add_tensors(config.input, inputs, optional=True)
    add_tensors(config.output, outputs)
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return config


def _placed(
    config: Any, device: DeviceKind, gpu: int, count: int = 1, passive: bool = False
) -> Any:
    """Adds a group of instances to the config."""
    if device == "cuda":
        config.instance_group.add(kind="KIND_GPU", count=count, gpus=[gpu], passive=passive)
    else:
        config.instance_group.add(kind="KIND_CPU", count=count, passive=passive)
    return config
