"""Reads any model's `config.pbtxt`."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format
from msgspec.structs import replace
from tritonclient.grpc import model_config_pb2

from genloop.errors import SetupError
from genloop.manifest import Callee, RecordedTensors
from genloop.wire.tensor import Signature, Tensor

CONFIG_FILE = "config.pbtxt"


def read_config(model: Path) -> Any:
    """The ModelConfig in a model's folder. It is empty if Triton is left to work all of it out."""
    path, config = model / CONFIG_FILE, model_config_pb2.ModelConfig()
    try:
        if path.exists():
            # It may have fields that are newer than this tritonclient.
            text_format.Parse(path.read_text("utf-8-sig"), config, allow_unknown_field=True)
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise SetupError(f"{path} cannot be read ({error}).") from error
    return config


def parameters_of(config: Any) -> dict[str, str]:
    return {key: value.string_value for key, value in config.parameters.items()}


def signature_of(config: Any, tensors: Any) -> Signature:
    """`config.input` or `config.output`, with the batch dimension that batching implies."""
    batch = (-1,) if config.max_batch_size else ()
    return {
        tensor.name: Tensor(
            model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_"),
            (*batch, *tensor.dims),
        )
        for tensor in tensors
    }


def kinds_of(config: Any) -> set[str]:
    """Which of KIND_GPU, KIND_CPU, KIND_AUTO and KIND_MODEL its instances have."""
    name = model_config_pb2.ModelInstanceGroup.Kind.Name
    return {name(group.kind) for group in config.instance_group} or {"KIND_AUTO"}


def gpus_of(config: Any) -> list[int]:
    return [index for group in config.instance_group for index in group.gpus] or [0]


def as_configured(callee: Callee, config: Any) -> Callee:
    """The recorded signature, corrected by the config as it is now, which is what Triton enforces.

    A config may leave out the tensors, or leave a size open that the graph fixes.
    """

    def merged(recorded: RecordedTensors, tensors: Any) -> RecordedTensors:
        result: RecordedTensors = {}
        for name, (dtype, dims) in signature_of(config, tensors).items():
            _, known = recorded.get(name, (dtype, ()))
            if len(known) == len(dims):
                dims = tuple(map(max, dims, known))
            result[name] = dtype, dims
        return result or recorded

    return replace(
        callee,
        inputs=merged(callee.inputs, config.input),
        outputs=merged(callee.outputs, config.output),
        max_batch=config.max_batch_size or callee.max_batch,
    )
