"""What is to be served, and the repository that is made for it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from genloop.device.capability import precision_for
from genloop.device.driver import compute_capabilities, gpu_count
from genloop.device.environment import (
    check_runtime,
    has_in_place_attention,
    kernel_warnings,
    runtime_version,
)
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import (
    Backend,
    DeviceKind,
    Precision,
    Quantization,
    Target,
)
from genloop.protocol.settings import Settings
from genloop.repository import exports
from genloop.repository.cache import Progress, cached_export
from genloop.repository.onnx_file import host_onnx_file, host_standard_export
from genloop.repository.processors import add_processors, check_processors


@dataclass(frozen=True)
class Served:
    """What to serve: a hub name, a checkpoint's folder, an ONNX file or a model repository."""

    model: str
    settings: Settings = Settings()
    device: DeviceKind | None = None
    precision: Precision | None = None
    tokenizer: str | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)
    quantization: Quantization | None = None


def choose_device(progress: Progress, gpus: Collection[int] = (0,)) -> DeviceKind:
    """Choose cuda if the installed packages can run on these GPUs, and otherwise the CPU."""
    if not gpu_count():
        return "cpu"
    try:
        check_runtime("cuda")
        problems = kernel_warnings(gpus)
    except SetupError as error:
        problems = [str(error)]
    if problems:
        progress(f"Using the CPU although there is a GPU. {problems[0]}")
    return "cpu" if problems else "cuda"


def choose_precision(
    device: DeviceKind, asked: Precision | None, gpus: Collection[int]
) -> Precision | None:
    """A precision that all of these GPUs have, as far as this machine can see them."""
    visible = compute_capabilities() if device == "cuda" else {}
    capabilities = [visible[index] for index in gpus if index in visible]
    return precision_for(min(capabilities), asked) if capabilities else asked


def make_repository(folder: Path, served: Served, device: DeviceKind, progress: Progress) -> None:
    check_processors(served.settings.logits_processors)
    _write_models(folder, served, device, progress)
    add_processors(folder, served.settings)


def _write_models(folder: Path, served: Served, device: DeviceKind, progress: Progress) -> None:
    check_runtime(device)
    served.settings.check_device(device, gpu_count())
    settings, path = served.settings, Path(served.model).expanduser()
    if path.is_file() or path.suffix == ".onnx":
        if served.precision or served.quantization:
            raise SetupError(
                "An ONNX file has its own precision. Leave out --dtype and --quantize."
            )
        settings.check_standard_graph(is_hosted=True)
        progress(f"Reading {path}")
        host_onnx_file(path, folder, settings, device, served.tokenizer, served.overrides)
        return
    if served.tokenizer or served.overrides:
        raise SetupError("--tokenizer and --override are for an ONNX file, not a checkpoint.")
    backend: Backend = "python" if has_in_place_attention() else "onnxruntime"
    precision = choose_precision(device, served.precision, settings.gpus)
    target = Target(device, precision, backend, served.quantization)
    if target.standard:
        settings.check_standard_graph(is_hosted=True)
        progress(
            f"ONNX Runtime {runtime_version()} is older than 1.32, so the standard graph is used. "
            "It copies the whole cache at every step and has no CUDA graphs: tokens come more "
            "slowly, and ever more so as the context grows."
        )
        host_standard_export(
            cached_export(served.model, target, progress), folder, settings, device
        )
        return
    draft = cached_export(settings.draft_model, target, progress) if settings.draft_model else None
    export = cached_export(served.model, target, progress)
    exports.link_repository(export, folder, settings, draft)
