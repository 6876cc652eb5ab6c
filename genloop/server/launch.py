"""From a model's name to a server that is ready."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from genloop.device.driver import gpu_count
from genloop.device.environment import check_runtime
from genloop.errors import SetupError
from genloop.limits import DEFAULT_GPU_STREAMS
from genloop.manifest import DeviceKind, Precision
from genloop.server import repository
from genloop.server.cache import Progress, cache_folder, cached_export
from genloop.server.configs import Settings
from genloop.server.endpoints import Endpoints
from genloop.server.installation import Installation
from genloop.server.process import Server, run_server

_KEPT_LOGS = 20
_BASE_POOL_BYTES = 64 << 20


def choose_device(progress: Progress) -> DeviceKind:
    if not gpu_count():
        return "cpu"
    try:
        check_runtime("cuda")
    except SetupError as error:
        progress(f"Using the CPU although there is a GPU. {error}")
        return "cpu"
    return "cuda"


@contextlib.contextmanager
def launch(
    model: str,
    *,
    settings: Settings = Settings(),
    endpoints: Endpoints = Endpoints(),
    device: DeviceKind | None = None,
    precision: Precision | None = None,
    tritonserver: Path | None = None,
    log: Path | None = None,
    progress: Progress = lambda _: None,
) -> Iterator[tuple[Server, list[str]]]:
    """Serve a checkpoint, or an exported repository as it stands. Gives the generation models'
    names too. Whatever can be checked is checked before anything is downloaded."""
    installation = Installation.find(tritonserver)
    endpoints.claim()
    with contextlib.ExitStack() as stack:
        folder = Path(model).expanduser()
        own_repository = not repository.is_repository(model)
        if own_repository:
            device = device or choose_device(progress)
            repository.check_precision(device, precision)
            check_runtime(device)
            export = cached_export(model, device, precision, progress)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="genloop-")))
            repository.link_repository(export, folder, settings)
        elif device or precision or settings != Settings():
            raise SetupError(
                f"{model} is a model repository, whose name, device and limits are in its "
                "config.pbtxt files. Change them there, or give the checkpoint."
            )

        exports = repository.find_exports(folder)
        on_gpu = [(export, step) for export, step in exports if step.device == "cuda"]
        # Auto-completion starts every stub twice, and our own configs are complete.
        flags = ["--disable-auto-complete-config"] if own_repository else []
        if on_gpu:
            check_runtime("cuda")
            # Past the pool, each step's logits would cost a cudaMalloc and an IPC handle. The
            # last step's are not always freed before the next step's are allocated.
            logits = sum(
                2 * step.vocabulary * (export.limits.max_streams or DEFAULT_GPU_STREAMS)
                for export, step in on_gpu
            )
            flags.append(f"--cuda-memory-pool-byte-size=0:{_BASE_POOL_BYTES + 2 * logits}")

        log = log or _new_log()
        progress(f"Starting Triton; its log is {log}")
        running = run_server(installation, folder, endpoints, log, flags, use_gpu=device != "cpu")
        yield stack.enter_context(running), [export.name for export, _ in exports]


def _new_log() -> Path:
    folder = cache_folder() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("triton-*.log"))[: 1 - _KEPT_LOGS]:
        old.unlink(missing_ok=True)
    return folder / f"triton-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
