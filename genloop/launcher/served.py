"""What is to be served, and the repository that is made for it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from genloop.convert import routes
from genloop.device.capability import precision_for
from genloop.device.driver import compute_capabilities, gpu_count
from genloop.device.environment import (
    check_runtime,
    has_in_place_attention,
    kernel_warnings,
    runtime_version,
)
from genloop.protocol.convention import Overrides
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import (
    Backend,
    DeviceKind,
    Precision,
    Quantization,
    Target,
)
from genloop.protocol.settings import Settings
from genloop.repository import exports, source
from genloop.repository.adapter_cache import with_adapters
from genloop.repository.cache import Progress, cached_export
from genloop.repository.fit import Destination, replica_memory
from genloop.repository.onnx_file import host_onnx_file, host_standard_export
from genloop.repository.user_files import add_user_files, check_user_files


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
    convert: bool = True
    """Whether genloop's own graph may be built from an ONNX file's weights."""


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
    device: DeviceKind, asked: Precision | None, gpus: Collection[int], has_encoder: bool = False
) -> Precision | None:
    """A precision that all of these GPUs have, as far as this machine can see them."""
    if has_encoder:
        return asked  # Such a model is never exported in bf16, and T5 must not get fp16.
    visible = compute_capabilities() if device == "cuda" else {}
    capabilities = [visible[index] for index in gpus if index in visible]
    return precision_for(min(capabilities), asked) if capabilities else asked


@contextlib.contextmanager
def checkpoint_to_export(
    model: str,
    tokenizer: str | None,
    destination: Destination,
    asked: Precision | None,
    progress: Progress,
) -> Iterator[tuple[Path, Target]]:
    """The checkpoint that `model` is or holds, and its target. `asked` is the user's --dtype."""
    target = destination.target
    if not source.is_onnx_file(model):
        if tokenizer:
            raise SetupError("--tokenizer is for an ONNX file, not a checkpoint.")
        progress(f"Fetching {model}")
        yield source.fetch(model, destination=destination), target
        return
    path, gpu = Path(model).expanduser(), destination.settings.gpus[0]
    progress(f"Reading {path}")
    has_gpu = gpu < gpu_count() and choose_device(progress, [gpu]) == "cuda"
    with routes.recovered_checkpoint(
        path, tokenizer, replace(target, precision=asked), gpu if has_gpu else None, progress
    ) as recovered:
        yield recovered


def make_repository(folder: Path, served: Served, device: DeviceKind, progress: Progress) -> None:
    check_user_files(served.settings)
    _write_models(folder, served, device, progress)
    add_user_files(folder, served.settings)


def _write_models(folder: Path, served: Served, device: DeviceKind, progress: Progress) -> None:
    check_runtime(device)
    served.settings.check_device(device, gpu_count())
    settings = served.settings
    if source.is_onnx_file(served.model):
        _serve_onnx_file(folder, served, device, progress)
        return
    if served.tokenizer or served.overrides:
        raise SetupError("--tokenizer and --override are for an ONNX file, not a checkpoint.")
    has_encoder = source.has_encoder(served.model)
    backend: Backend = "python" if has_encoder or has_in_place_attention() else "onnxruntime"
    precision = choose_precision(device, served.precision, settings.gpus, has_encoder)
    target = Target(device, precision, backend, served.quantization, has_encoder)
    memory = replica_memory(device, settings.gpus)
    if has_encoder:
        settings.check_encoder_decoder()
    elif target.standard:
        settings.check_standard_graph(is_hosted=True)
        progress(
            f"ONNX Runtime {runtime_version()} is older than 1.32, so the standard graph is used. "
            "It copies the whole cache at every step and has no CUDA graphs: tokens come more "
            "slowly, and ever more so as the context grows."
        )
    if target.standard:
        host_standard_export(
            cached_export(served.model, target, progress, memory), folder, settings, device
        )
        return
    export = cached_export(served.model, target, progress, memory, settings)
    draft = cached_export(settings.draft_model, target, progress) if settings.draft_model else None
    export = with_adapters(export, settings, target, source.find_local(served.model), progress)
    exports.link_repository(export, folder, settings, draft)


def _serve_onnx_file(folder: Path, served: Served, device: DeviceKind, progress: Progress) -> None:
    """Serve genloop's own graph with the file's weights if that is the same model, or the file."""
    settings, path = served.settings, Path(served.model).expanduser()
    Overrides.from_parameters(served.overrides)  # A bad one is refused whichever way the file runs.
    progress(f"Reading {path}")
    tokenizer = routes.find_tokenizer(path, served.tokenizer)
    try:
        _check_may_convert(served, tokenizer)
        if served.precision:
            choose_precision(device, served.precision, settings.gpus)
        target = Target(device, served.precision, "python", served.quantization)
        export = routes.converted_export(path, tokenizer, target, settings, progress)
    except SetupError as reason:
        if served.precision or served.quantization or settings.speculate or settings.lora:
            raise SetupError(
                f"{path} is not converted to genloop's own graph, which --lora, --dtype, "
                f"--quantize and --speculate need. {reason}"
            ) from reason
        progress(f"Running {path.name} as it is, without converting it. {reason}")
        overrides = routes.implied_overrides(path) | dict(served.overrides)
        host_onnx_file(path, folder, settings, device, str(tokenizer), overrides)
        return
    progress(
        f"Running {path.name} converted to genloop's own graph, whose logits agreed with the "
        "file's. --no-convert runs the file as it is."
    )
    draft = None
    if settings.draft_model:
        precision = choose_precision(device, served.precision, settings.gpus)
        draft = cached_export(settings.draft_model, replace(target, precision=precision), progress)
    export = with_adapters(export, settings, target, progress=progress)
    exports.link_repository(export, folder, settings, draft)


def _check_may_convert(served: Served, tokenizer: Path) -> None:
    if source.has_encoder(str(tokenizer)):
        raise SetupError("Only a decoder-only model can be converted.")
    if not served.convert:
        raise SetupError("--no-convert was given.")
    # These two say how to call the file, and not which of its tensors make up the model.
    if served.overrides.keys() - {"head_size", "padding"}:
        raise SetupError("--override names its tensors.")
