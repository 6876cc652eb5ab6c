"""What Triton tells a model when it loads, and how the model reports back."""

import contextlib
import json
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import triton_python_backend_utils as pb_utils

from genloop.errors import SetupError, tag


@dataclass(frozen=True)
class Instance:
    name: str
    version: str
    folder: Path
    parameters: dict[str, str]
    gpu: int | None
    decoupled: bool


@contextlib.contextmanager
def loading(args: dict[str, str], parameters: Collection[str]) -> Iterator[Instance]:
    """Wraps `initialize`, so that a bad set-up is one line in the log and not a traceback."""
    logger = logging.getLogger("genloop")
    logger.handlers, logger.propagate = [_TritonHandler()], False
    logger.setLevel(logging.INFO)
    try:
        yield _instance(args, parameters)
    except SetupError as error:
        raise pb_utils.TritonModelException(tag(error)) from None


def _instance(args: dict[str, str], known: Collection[str]) -> Instance:
    name, config = args["model_name"], json.loads(args["model_config"])
    groups = config["instance_group"]
    if sum(group["count"] * max(1, len(group["gpus"])) for group in groups) != 1:
        raise SetupError(
            f"{name} must have exactly one instance, because its state lives there. In its "
            "instance_group, set count to 1 and name at most one GPU."
        )
    parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
    # Parameters in capitals are the Python backend's own.
    if unknown := sorted(key for key in parameters if key not in known and not key.isupper()):
        raise SetupError(f"{name} has no parameter {unknown[0]!r}; it has {', '.join(known)}.")
    on_gpu = args["model_instance_kind"] == "GPU"
    return Instance(
        name=name,
        version=args["model_version"],
        folder=Path(args["model_repository"], args["model_version"]),
        parameters=parameters,
        gpu=int(args["model_instance_device_id"]) if on_gpu else None,
        decoupled=pb_utils.using_decoupled_model_transaction_policy(config),
    )


class _TritonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        writers = {
            logging.INFO: pb_utils.Logger.log_info,
            logging.WARNING: pb_utils.Logger.log_warn,
        }
        message = self.format(record).encode("ascii", "backslashreplace").decode()
        writers.get(record.levelno, pb_utils.Logger.log_error)(f"genloop: {message}")
