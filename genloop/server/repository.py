"""Model repositories: exported for keeps, or linked from the cache for one run."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from genloop.errors import SetupError
from genloop.limits import Capacity, Limits
from genloop.manifest import (
    GRAPH_FILE,
    MANIFEST_FILE,
    Callee,
    GenerationManifest,
    StepManifest,
    Target,
    read_manifest,
)
from genloop.server import configs
from genloop.server.bundle import bundle_packages
from genloop.server.configs import Settings
from genloop.server.source import needs_export_extra
from genloop.steps.convention import Convention, Overrides, capacity_for, detect
from genloop.wire.config import CONFIG_FILE, parameters_of, read_config

VERSION = "1"


def write_models(checkpoint: Path, folder: Path, settings: Settings, target: Target) -> None:
    """Write both models straight into `folder`."""
    with needs_export_extra():
        from genloop.export.writer import write_export

    generation, step = _version_folders(folder, settings)
    write_source(generation, configs.GENERATION_SOURCE)
    step.mkdir(parents=True)
    if not (target.standard or settings.in_process):
        write_source(step, configs.STEP_SOURCE)
    write_export(checkpoint, generation, step, target)
    _write_configs(folder, settings)


def write_source(version: Path, source: str) -> None:
    version.mkdir(parents=True, exist_ok=True)
    (version / "model.py").write_text(source)


def check_destination(folder: Path, names: list[str], overwrite: bool) -> None:
    for model in (folder / name for name in names):
        if model.exists() and not (model / VERSION / MANIFEST_FILE).exists():
            raise SetupError(f"{model} exists and is not a genloop export. Choose another --name.")
        if model.exists() and not overwrite:
            raise SetupError(f"{model} exists. Pass --overwrite to replace it, or another --name.")


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to write models, which replace their namesakes in `folder` only once all are whole.
    Other models and other version folders stay as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".genloop-export-", dir=folder) as name:
        yield Path(name)
        for new in Path(name).iterdir():
            model = folder / new.name
            model.mkdir(exist_ok=True)
            if (model / VERSION).exists():
                (model / VERSION).rename(new / "replaced")
            (new / VERSION).rename(model / VERSION)
            (new / CONFIG_FILE).replace(model / CONFIG_FILE)


def export_repository(
    checkpoint: Path, folder: Path, settings: Settings, target: Target, bundle: bool = False
) -> None:
    if settings.in_process and target.backend == "tensorrt":
        raise SetupError("--in-process runs ONNX Runtime, so it cannot go with --backend tensorrt.")
    if settings.in_process and (stale := folder / settings.step_name).exists():
        raise SetupError(f"{stale} would load the weights a second time. Remove it first.")
    with staging(folder) as staged:
        write_models(checkpoint, staged, settings, target)
        generation, step = _version_folders(staged, settings)
        if bundle and settings.in_process:
            bundle_packages(generation, target.device, "text", "graph")
        elif bundle and target.standard:
            bundle_packages(generation, target.device, "text", "configs")
        elif bundle:
            bundle_packages(generation, target.device, "text")
            bundle_packages(step, target.device, "graph")


def finish_tensorrt(folder: Path, settings: Settings) -> str | None:
    """Build an export's plan. Where TensorRT is not installed, return the command that would."""
    from genloop.export import tensorrt

    generation, step = _version_folders(folder, settings)
    ranges = tensorrt.profiles(*_standard_limits(generation, settings))
    try:
        import tensorrt as library
    except ImportError:
        return tensorrt.trtexec_command(step / GRAPH_FILE, ranges)
    tensorrt.build_plan(library, step / GRAPH_FILE, ranges)
    return None


def link_repository(export: Path, folder: Path, settings: Settings) -> None:
    """Make `folder` a repository of the weights in `export`, under other settings."""
    targets = _version_folders(export, Settings())
    for version, target in zip(_version_folders(folder, settings), targets, strict=True):
        if settings.in_process and version.name == VERSION:
            version.mkdir(parents=True)
            for path in target.absolute().iterdir():
                (version / path.name).symlink_to(path)
        else:
            version.parent.mkdir(parents=True, exist_ok=True)
            version.symlink_to(target.absolute())
    _write_configs(folder, settings)


def is_repository(model: str) -> bool:
    folder = Path(model).expanduser()
    return not (folder / "config.json").exists() and any(folder.glob(f"*/{CONFIG_FILE}"))


def generation_models(folder: Path) -> dict[str, list[str]]:
    """The name of each generation model in a repository, with those of its step models."""
    models = (path.parents[1] for path in sorted(folder.glob(f"*/{VERSION}/{MANIFEST_FILE}")))
    parameters = {model.name: parameters_of(read_config(model)) for model in models}
    return {
        name: given.get("step_model", "").replace(",", " ").split()
        for name, given in parameters.items()
        if given.keys() & {"step_model", "step_file"}
    }


def _version_folders(folder: Path, settings: Settings) -> tuple[Path, Path]:
    generation = folder / settings.name / VERSION
    if settings.in_process:
        return generation, generation / configs.STEP_FOLDER
    return generation, folder / settings.step_name / VERSION


def _standard_limits(generation: Path, settings: Settings) -> tuple[Convention, Capacity]:
    callee = read_manifest(generation, GenerationManifest).callee
    assert callee
    convention = detect(settings.step_name, callee, Overrides())
    return convention, capacity_for(convention, callee, settings.limits)


def _write_configs(folder: Path, settings: Settings) -> None:
    generation, step = _version_folders(folder, settings)
    model = read_manifest(step, StepManifest)
    settings.limits.check_context(model.context)
    parameters = settings.limits.to_parameters() if settings.in_process else {}
    if callee := read_manifest(generation, GenerationManifest).callee:
        # As numbers, since a TensorRT plan is built for these and no larger.
        _, capacity = _standard_limits(generation, settings)
        parameters = Limits(capacity.max_context, capacity.max_streams).to_parameters()
        parameters["padding"] = "left"
    if settings.in_process:
        names = [GRAPH_FILE]
    else:
        names = settings.step_names
        _write_step_configs(folder, settings, model, callee)
    config = configs.generation_config(settings, names, model.device, parameters, settings.gpus)
    (generation.parent / CONFIG_FILE).write_text(config)


def _write_step_configs(
    folder: Path, settings: Settings, model: StepManifest, callee: Callee | None
) -> None:
    for name, gpu in zip(settings.step_names, settings.gpus, strict=True):
        if not (version := folder / name / VERSION).exists():  # Replicas share the first's files.
            version.parent.mkdir()
            version.symlink_to(Path("..", settings.step_name, VERSION))
        (version.parent / CONFIG_FILE).write_text(
            configs.native_config(name, callee, model.device, gpu, model.backend)
            if callee
            else configs.step_config(name, settings, model, gpu)
        )
