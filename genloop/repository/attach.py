"""Generation models for step models that genloop did not export."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from genloop.device.driver import gpu_count
from genloop.protocol.convention import Convention, Overrides, capacity_for, detect
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Callee, DeviceKind, write_manifest
from genloop.protocol.model_config import CONFIG_FILE, gpus_of, kinds_of, read_config
from genloop.protocol.resolution import as_loaded, called_graph
from genloop.protocol.settings import Settings
from genloop.repository import configs, source
from genloop.repository.bundle import bundle_packages
from genloop.repository.exports import VERSION, staging, write_source
from genloop.repository.user_files import add_user_files
from genloop.text.tokenizer import Tokenizer


def attach(
    folder: Path,
    step_name: str,
    tokenizer: str,
    settings: Settings,
    overrides: Mapping[str, str],
    device: DeviceKind | None = None,
    bundle: bool = False,
) -> Convention:
    """Add a generation model to the repository `folder`, if it passes its load-time checks."""
    with source.needs_export_extra():
        from genloop.export.tokenizer import model_hints, save_tokenizer
        from genloop.protocol.onnx_header import read_header

    step = folder / step_name
    if not step.is_dir():
        found = ", ".join(sorted(path.name for path in folder.glob("*/") if path.is_dir()))
        raise SetupError(f"{folder} has no model {step_name!r}. It has: {found or 'none'}.")
    config = read_config(step)
    graph = called_graph(step, config)
    callee = as_loaded(read_header(graph) if graph else Callee(inputs={}, outputs={}), step)
    if not (callee.inputs and callee.outputs):
        raise SetupError(f"{step / CONFIG_FILE} must list the model's inputs and outputs.")
    files = source.fetch(tokenizer, weights=False)
    hints = model_hints(graph.parent, files) if graph else model_hints(files)
    callee = replace(callee, **hints)
    if not device:
        kinds = kinds_of(config)
        device = (
            "cuda" if "KIND_GPU" in kinds or ("KIND_CPU" not in kinds and gpu_count()) else "cpu"
        )

    with staging(folder) as staged:
        version = staged / settings.name / VERSION
        write_source(version, configs.GENERATION_SOURCE)
        write_manifest(version, replace(save_tokenizer(files, version), callee=callee))
        size = Tokenizer.load(version).size
        convention = detect(step_name, callee, Overrides.from_parameters(overrides), size)
        capacity_for(convention, callee, settings.limits)
        parameters = settings.limits.to_parameters() | dict(overrides)
        text = configs.generation_config(
            settings, [step_name], device, parameters, gpus_of(config)[:1]
        )
        (version.parent / CONFIG_FILE).write_text(text, "utf-8")
        add_user_files(staged, settings)
        if bundle:
            bundle_packages(version, device, "text", "configs")
    return convention
