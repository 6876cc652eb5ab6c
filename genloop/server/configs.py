"""The `config.pbtxt` and `model.py` of the two models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from genloop.errors import SetupError
from genloop.limits import DEFAULT_MAX_QUEUE, Limits
from genloop.manifest import DeviceKind, StepManifest
from genloop.wire import step, vllm
from genloop.wire.tensor import Signature

GENERATION_SOURCE = """\
from genloop.triton.generation_model import GenerationModel

TritonPythonModel = GenerationModel
"""
STEP_SOURCE = """\
from genloop.triton.step_model import StepModel

TritonPythonModel = StepModel
"""

# Triton's Python backend puts the name in a shell command without quoting it.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What goes in the configs, and so can change without exporting again."""

    name: str = vllm.DEFAULT_NAME
    limits: Limits = Limits()
    max_queue: int = DEFAULT_MAX_QUEUE

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise SetupError(
                f"The name {self.name!r} will not do. Use up to 100 ASCII letters, digits, "
                "'_', '.' and '-', starting with a letter or digit."
            )

    @property
    def step_name(self) -> str:
        return f"{self.name}_step"


def generation_config(settings: Settings, model: StepManifest) -> str:
    parameters = {"step_model": settings.step_name, "max_queue": str(settings.max_queue)}
    config = _config(settings.name, vllm.INPUTS, vllm.OUTPUTS, model.device, parameters)
    config.model_transaction_policy.decoupled = True
    return _text(config)


def step_config(settings: Settings, model: StepManifest) -> str:
    parameters = settings.limits.to_parameters()
    if model.device == "cuda":
        parameters["FORCE_CPU_ONLY_INPUT_TENSORS"] = "no"
    outputs = step.outputs(model.device, model.vocabulary)
    return _text(_config(settings.step_name, step.INPUTS, outputs, model.device, parameters))


def read_parameters(path: Path) -> dict[str, str]:
    try:
        # Another model's config may have fields that are newer than this tritonclient.
        config = text_format.Parse(
            path.read_text("utf-8-sig"), model_config_pb2.ModelConfig(), allow_unknown_field=True
        )
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise SetupError(f"{path} cannot be read ({error}).") from error
    return {key: value.string_value for key, value in config.parameters.items()}


def _config(
    name: str,
    inputs: Signature,
    outputs: Signature,
    device: DeviceKind,
    parameters: Mapping[str, str],
) -> Any:
    config = model_config_pb2.ModelConfig(name=name, backend="python")
    for key, (dtype, dims) in inputs.items():
        # The model says which inputs a request lacks, and more clearly than Triton.
        config.input.add(name=key, data_type=f"TYPE_{dtype}", dims=dims, optional=True)
    for key, (dtype, dims) in outputs.items():
        config.output.add(name=key, data_type=f"TYPE_{dtype}", dims=dims)
    if device == "cuda":
        config.instance_group.add(kind="KIND_GPU", count=1, gpus=[0])
    else:
        config.instance_group.add(kind="KIND_CPU", count=1)
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return config


def _text(config: Any) -> str:
    """Text format with one top-level entry a line, which makes the tensors read as a table."""
    text: str = text_format.MessageToString(config, use_short_repeated_primitives=True)
    return re.sub(r"\n +|\n(?=})", " ", text)
