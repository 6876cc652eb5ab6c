"""Model repositories: exported for keeps, or linked from the cache for one run."""

import tempfile
from pathlib import Path

from genloop.errors import SetupError
from genloop.limits import Limits
from genloop.manifest import MANIFEST_FILE, DeviceKind, Precision, StepManifest, read_manifest
from genloop.server import configs
from genloop.server.configs import Settings
from genloop.server.source import needs_export_extra

_VERSION = "1"
_CONFIG = "config.pbtxt"


def check_precision(device: DeviceKind, precision: Precision | None) -> None:
    allowed = ("fp32",) if device == "cpu" else ("fp16", "bf16")
    if precision and precision not in allowed:
        raise SetupError(f"On {device}, --dtype can be {' or '.join(allowed)}, not {precision}.")


def write_models(
    checkpoint: Path,
    folder: Path,
    settings: Settings,
    device: DeviceKind,
    precision: Precision | None,
) -> None:
    """Write both models straight into `folder`."""
    with needs_export_extra():
        from genloop.export.writer import write_export

    generation, step = _version_folders(folder, settings)
    for version, source in ((generation, configs.GENERATION_SOURCE), (step, configs.STEP_SOURCE)):
        version.mkdir(parents=True)
        (version / "model.py").write_text(source)
    write_export(checkpoint, generation, step, device, precision)
    _write_configs(folder, settings)


def check_destination(folder: Path, settings: Settings, overwrite: bool) -> None:
    for version in _version_folders(folder, settings):
        model = version.parent
        if model.exists() and not (version / MANIFEST_FILE).exists():
            raise SetupError(f"{model} exists and is not a genloop export. Choose another --name.")
        if model.exists() and not overwrite:
            raise SetupError(f"{model} exists. Pass --overwrite to replace it, or another --name.")


def export_repository(
    checkpoint: Path,
    folder: Path,
    settings: Settings,
    device: DeviceKind,
    precision: Precision | None,
) -> None:
    """Add both models to `folder`, replacing their earlier versions only once the new ones are
    whole. Other models and other version folders stay as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".genloop-export-", dir=folder) as staging:
        write_models(checkpoint, Path(staging), settings, device, precision)
        staged = _version_folders(Path(staging), settings)
        for new, version in zip(staged, _version_folders(folder, settings), strict=True):
            version.parent.mkdir(exist_ok=True)
            if version.exists():
                version.rename(new.with_name("replaced"))
            new.rename(version)
            (new.parent / _CONFIG).replace(version.parent / _CONFIG)


def link_repository(export: Path, folder: Path, settings: Settings) -> None:
    """Make `folder` a repository of the weights in `export`, under other settings."""
    targets = _version_folders(export, Settings())
    for version, target in zip(_version_folders(folder, settings), targets, strict=True):
        version.parent.mkdir(parents=True)
        version.symlink_to(target.absolute())
    _write_configs(folder, settings)


def is_repository(model: str) -> bool:
    folder = Path(model).expanduser()
    return not (folder / "config.json").exists() and any(folder.glob(f"*/{_CONFIG}"))


def find_exports(folder: Path) -> list[tuple[Settings, StepManifest]]:
    """The pairs of models in a repository, each with its name and the limits in its config."""
    exports = []
    for path in sorted(folder.glob(f"*/{_CONFIG}")):
        if step_name := configs.read_parameters(path).get("step_model"):
            limits = Limits.from_parameters(configs.read_parameters(folder / step_name / _CONFIG))
            manifest = read_manifest(folder / step_name / _VERSION, StepManifest)
            exports.append((Settings(name=path.parent.name, limits=limits), manifest))
    if not exports:
        raise SetupError(f"{folder} holds no genloop model. `genloop export` adds one.")
    return exports


def _version_folders(folder: Path, settings: Settings) -> tuple[Path, Path]:
    return folder / settings.name / _VERSION, folder / settings.step_name / _VERSION


def _write_configs(folder: Path, settings: Settings) -> None:
    generation, step = _version_folders(folder, settings)
    model = read_manifest(step, StepManifest)
    settings.limits.check_context(model.context)
    (generation.parent / _CONFIG).write_text(configs.generation_config(settings, model))
    (step.parent / _CONFIG).write_text(configs.step_config(settings, model))
