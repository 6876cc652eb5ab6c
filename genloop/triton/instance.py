"""What Triton tells a model when it loads, and how the model reports back."""

import contextlib
import json
import logging
import signal
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from genloop.protocol.errors import SetupError, tag

_EXIT_SECONDS = 1

_Place = tuple[str, int | None]
"""An instance's name and its GPU, which together tell it from the others."""


@dataclass(frozen=True)
class Instance:
    """One instance of a Python model, as `initialize` is told of it."""

    name: str
    version: str
    folder: Path
    repository: Path
    parameters: dict[str, str]
    inputs: list[str]
    gpu: int | None
    decoupled: bool
    replicas: int
    """How many engines the model has. Without passive instances, each instance has its own."""
    replica: int
    """The index of the one that this instance has, or uses."""
    frontends: int
    """How many of the model's instances get requests."""
    has_frontend: bool
    has_engine: bool

    def check_parameters(self, parameters: Collection[str]) -> None:
        # Parameters in capitals are the Python backend's own.
        unknown = sorted(k for k in self.parameters if k not in parameters and not k.isupper())
        if unknown:
            raise SetupError(
                f"{self.name} has no parameter {unknown[0]!r}; it has {', '.join(parameters)}."
            )


@contextlib.contextmanager
def loading(args: dict[str, str]) -> Iterator[Instance]:
    """Wraps `initialize`, so that a bad set-up is one line in the log and not a traceback."""
    logger = logging.getLogger("genloop")
    logger.handlers, logger.propagate = [_TritonHandler()], False
    logger.setLevel(logging.INFO)
    config = json.loads(args["model_config"])
    on_gpu = args["model_instance_kind"] == "GPU"
    own_name = args["model_instance_name"]
    gpu = int(args["model_instance_device_id"]) if on_gpu else None
    try:
        yield Instance(
            name=args["model_name"],
            version=args["model_version"],
            folder=Path(args["model_repository"], args["model_version"]),
            repository=Path(args["model_repository"]).parent,
            parameters={key: value["string_value"] for key, value in config["parameters"].items()},
            inputs=[tensor["name"] for tensor in config["input"]],
            gpu=gpu,
            decoupled=pb_utils.using_decoupled_model_transaction_policy(config),
            **_roles(args["model_name"], config["instance_group"], (own_name, gpu)),
        )
    except SetupError as error:
        raise pb_utils.TritonModelException(tag(error)) from None


def _roles(model: str, groups: list[dict[str, Any]], own: _Place) -> dict[str, Any]:
    """What the instance at `own` does.

    Triton gives a passive instance no requests, so one of those can run a replica's engine alone.
    The instances of the next group are then that replica's frontends.
    """
    engines = [place for group in groups if group.get("passive") for place in _places(group)]
    active_groups = [_places(group) for group in groups if not group.get("passive")]
    frontends = [place for places in active_groups for place in places]
    if engines and len(engines) != len(active_groups):
        raise SetupError(
            f"{model} has {len(engines)} passive instance(s), and needs one group of other "
            f"instances for each, not {len(active_groups)}. Export it again with --frontends."
        )
    replicas = [[engine, *places] for engine, places in zip(engines, active_groups, strict=False)]
    replicas = replicas or [[place] for place in frontends]
    return {
        "replicas": len(replicas),
        "replica": next((index for index, places in enumerate(replicas) if own in places), 0),
        "frontends": len(frontends),
        "has_frontend": own not in engines,
        "has_engine": own in engines or not engines,
    }


def _places(group: dict[str, Any]) -> list[_Place]:
    gpus = group["gpus"] if group["kind"] == "KIND_GPU" else [None]
    return [(f"{group['name']}_{index}", gpu) for index in range(group["count"]) for gpu in gpus]


def exit_soon() -> None:
    """End this process shortly. Call it at the end of `finalize`.

    Before Triton 26.07, a stub that has used a GPU often never exits. The server would wait for
    it, with its model still unloading and its memory held.
    """
    signal.alarm(_EXIT_SECONDS)


class _TritonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        writers = {
            logging.INFO: pb_utils.Logger.log_info,
            logging.WARNING: pb_utils.Logger.log_warn,
        }
        message = self.format(record).encode("ascii", "backslashreplace").decode()
        writers.get(record.levelno, pb_utils.Logger.log_error)(f"genloop: {message}")
