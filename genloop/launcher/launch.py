"""Starts a server on a model or a repository."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import psutil

from genloop.device.driver import gpu_count
from genloop.device.environment import (
    kernel_warnings,
)
from genloop.launcher.endpoints import Endpoints
from genloop.launcher.installation import Installation
from genloop.launcher.process import Server, log_name, run_server
from genloop.launcher.served import Served, choose_device, make_repository
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import DEFAULT_GPU_STREAMS, Limits, step_rows
from genloop.protocol.manifest import (
    GenerationManifest,
    StepManifest,
    read_manifest,
)
from genloop.protocol.model_config import gpus_of, kinds_of, parameters_of, read_config
from genloop.protocol.resolution import check_python_files
from genloop.protocol.settings import Settings
from genloop.repository import exports
from genloop.repository.cache import Progress, cache_folder
from genloop.repository.front_models import dialect_models
from genloop.repository.hosting import host_onnx_models
from genloop.repository.janitor import Janitor
from genloop.repository.layout import VERSION

_KEPT_LOGS = 20
_BASE_POOL_BYTES = 64 << 20
# A standard graph passes its whole cache, or logits for every position, through the pool.
_LARGE_POOL_BYTES = 1 << 30


@dataclass(frozen=True)
class Deployment:
    """A repository that is ready to be served. Each restart calls `start` again."""

    step_timeouts: Mapping[str, float]
    """Each generation model's step timeout, in seconds."""
    start: Callable[[Endpoints], AbstractContextManager[Server]]
    front_models: Sequence[str] = ()
    """The user's own models that speak a dialect."""

    @property
    def models(self) -> list[str]:
        """The names of the models that are probed."""
        return list(self.step_timeouts)

    def offering(self, names: Sequence[str]) -> "Deployment":
        """The same, with these models probed too, since a gateway is to offer them."""
        known = [*self.step_timeouts, *self.front_models]
        for name in names:
            if name not in known:
                raise SetupError(
                    f"--openai-model {name} is not a model that speaks a dialect. There "
                    f"{'are: ' + ', '.join(known) if known else 'is none'}."
                )
        # Which generation model a front model calls is not known.
        longest = max(self.step_timeouts.values(), default=Settings.step_timeout)
        added = {name: longest for name in names if name in self.front_models}
        return replace(self, step_timeouts={**self.step_timeouts, **added})


@contextlib.contextmanager
def launch(
    served: Served,
    installation: Installation,
    endpoints: Endpoints = Endpoints(),
    log: Path | None = None,
    progress: Progress = lambda _: None,
) -> Iterator[tuple[Server, list[str]]]:
    """The running server, and the names of its generation models."""
    endpoints.check()  # A busy port is reported before anything is downloaded.
    with prepare(served, installation, log, progress) as ready, ready.start(endpoints) as server:
        yield server, ready.models


@contextlib.contextmanager
def prepare(
    served: Served,
    installation: Installation,
    log: Path | None,
    progress: Progress,
    triton_flags: Sequence[str] = (),
) -> Iterator[Deployment]:
    """`triton_flags` come last, so a size that they give a CUDA pool replaces genloop's."""
    with tempfile.TemporaryDirectory(prefix="genloop-") as scratch, Janitor(Path(scratch)):
        flags, device = [], None
        if exports.is_repository(served.model):
            folder = Path(served.model).expanduser()
            if served != Served(served.model):
                raise SetupError(
                    f"{folder} is a model repository, whose names, devices and limits are in its "
                    "config.pbtxt files. Change them there, or give the checkpoint."
                )
            for model in folder.glob("[!.]*/"):
                check_python_files(model, read_config(model))
        else:
            folder = Path(scratch, "models")
            device = served.device or choose_device(progress, served.settings.gpus)
            make_repository(folder, served, device, progress)
            # Auto-completion starts every stub twice, and these configs are complete.
            flags.append("--disable-auto-complete-config")

        models = exports.generation_models(folder)
        front_models = [name for name in dialect_models(folder) if name not in models]
        use_gpu = device != "cpu" and gpu_count() > 0
        if use_gpu:
            _warn_of_missing_kernels(folder, models, progress)
            pools = _pool_sizes(folder, models)
            flags += [f"--cuda-memory-pool-byte-size={gpu}:{size}" for gpu, size in pools.items()]
        if not installation.has_backend("onnxruntime"):
            hosted = Path(scratch, "hosted")
            host_onnx_models(folder, hosted)
            folder = hosted
        flags += triton_flags
        place = log or _new_log()
        progress(f"Starting Triton; its log is {log_name(place)}")
        yield Deployment(
            {name: _step_timeout(folder / name) for name in models},
            lambda ports: run_server(installation, folder, ports, place, flags, use_gpu),
            front_models,
        )


def _warn_of_missing_kernels(folder: Path, models: Iterable[str], progress: Progress) -> None:
    """This only warns, because the user may have built ONNX Runtime for this GPU."""
    configs = [read_config(folder / name) for name in models]
    gpus = {gpu for config in configs if "KIND_GPU" in kinds_of(config) for gpu in gpus_of(config)}
    # A repository that runs on native backends needs no ONNX Runtime in this Python.
    with contextlib.suppress(ImportError):
        for warning in kernel_warnings(gpus):
            progress(warning)


def _step_timeout(model: Path) -> float:
    return Settings.from_parameters(parameters_of(read_config(model))).step_timeout


def _pool_sizes(folder: Path, models: Mapping[str, list[str]]) -> dict[int, int]:
    """The size of Triton's CUDA pool on each GPU.

    A tensor that does not fit in the pool costs a cudaMalloc and an IPC handle at every step.
    """
    sizes: dict[int, int] = {}
    for name, step_names in models.items():
        for step_name in step_names:
            gpu = gpus_of(read_config(folder / step_name))[0]
            sizes[gpu] = sizes.get(gpu, _BASE_POOL_BYTES) + _pool_bytes(folder, name, step_name)
    return sizes


def _pool_bytes(folder: Path, name: str, step_name: str) -> int:
    if read_manifest(folder / name / VERSION, GenerationManifest).callee:
        return _LARGE_POOL_BYTES
    parameters = parameters_of(read_config(folder / step_name))
    if "file" in parameters:
        return 0  # A hosted ONNX file sends neither its cache nor its logits.
    step = read_manifest(folder / step_name / VERSION, StepManifest)
    limits = Limits.from_parameters(parameters)
    # There is room for two steps' fp16 logits, since one step's may outlive the next one's start.
    return 4 * step.vocabulary * step_rows(limits.max_streams or DEFAULT_GPU_STREAMS)


def _new_log() -> Path:
    folder = cache_folder() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("triton-*.log"))[: 1 - _KEPT_LOGS]:
        launcher = old.stem.rpartition("-")[2]
        if launcher.isdecimal() and not psutil.pid_exists(int(launcher)):
            old.unlink(missing_ok=True)
    return folder / f"triton-{datetime.now():%Y%m%d-%H%M%S-%f}-{os.getpid()}.log"
