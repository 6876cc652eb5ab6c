"""Writes model repositories, either as lasting exports or as links into the cache for one run."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from genloop.protocol.convention import Convention, Overrides, capacity_for, detect
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import NGRAM, RECURRENT_LIMIT, Capacity, Limits
from genloop.protocol.manifest import (
    GRAPH_FILE,
    MANIFEST_FILE,
    GenerationManifest,
    StepManifest,
    Target,
    read_manifest,
)
from genloop.protocol.model_config import CONFIG_FILE, parameters_of, read_config
from genloop.protocol.settings import GENERATOR_FOLDER, Settings
from genloop.repository import configs
from genloop.repository.adapters import add_adapters, read_adapters, warn_of_other_bases
from genloop.repository.bundle import bundle_packages
from genloop.repository.frontends import frontends_for_this_machine
from genloop.repository.layout import VERSION, write_replica, write_source
from genloop.repository.merging import merged
from genloop.repository.onnx_file import host_standard_export, keep_graphs
from genloop.repository.scratch import flush, scratch_folder
from genloop.repository.source import fetch, needs_export_extra
from genloop.repository.user_files import add_user_files
from genloop.text.tokenizer import check_same_tokens

Progress = Callable[[str], None]


def write_models(
    checkpoint: Path,
    folder: Path,
    settings: Settings,
    target: Target,
    progress: Progress = lambda _: None,
) -> None:
    """Write the models straight into `folder`. `checkpoint` may be a LoRA adapter's folder."""
    adapters = read_adapters(settings)
    warn_of_other_bases(adapters, checkpoint)
    with merged(checkpoint, folder, target) as whole:
        _write_graphs(whole, folder, settings, target, progress)
        add_adapters(_version_folders(folder, settings)[1], adapters, whole)
    if not target.has_encoder:  # Those graphs get their configs from whoever hosts them.
        _write_configs(folder, settings)


def _write_lasting_models(
    checkpoint: Path, folder: Path, settings: Settings, target: Target, progress: Progress
) -> None:
    if target.has_encoder:
        settings.check_encoder_decoder()
        with scratch_folder(folder.parent) as scratch:
            write_models(checkpoint, scratch, Settings(), target, progress)
            host_standard_export(scratch, folder, settings, target.device)
            keep_graphs(folder, settings)
    else:
        write_models(checkpoint, folder, settings, target, progress)
    add_user_files(folder, settings)


def _write_graphs(
    checkpoint: Path, folder: Path, settings: Settings, target: Target, progress: Progress
) -> None:
    with needs_export_extra():
        from genloop.export.tokenizer import save_tokenizer
        from genloop.export.writer import write_draft_model, write_export

    generation, step = _version_folders(folder, settings)
    write_source(generation, configs.GENERATION_SOURCE)
    step.mkdir(parents=True)
    if not (target.standard or settings.in_process):
        write_source(step, configs.STEP_SOURCE)
    # The draft model comes first, since it is small and its tokenizer may be refused.
    if settings.draft_model:
        draft = _draft_folder(folder, settings)
        draft.mkdir(parents=True)
        if not settings.in_process:
            write_source(draft, configs.STEP_SOURCE)
        save_tokenizer(checkpoint, generation)
        with merged(fetch(settings.draft_model), folder, target) as whole:
            write_draft_model(whole, draft, target, progress)
        _check_draft(generation, draft, settings)
    write_export(checkpoint, generation, step, target, progress)


def check_destination(folder: Path, names: list[str], overwrite: bool) -> None:
    for model in (folder / name for name in names):
        if model.exists() and not (model / VERSION / MANIFEST_FILE).exists():
            raise SetupError(f"{model} exists and is not a genloop export. Choose another --name.")
        if model.exists() and not overwrite:
            raise SetupError(f"{model} exists. Pass --overwrite to replace it, or another --name.")


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A folder to write models in. They are moved into `folder` only once all are whole.

    They replace models of the same name. Other models and other version folders stay as they are.
    """
    with scratch_folder(folder) as staged:
        yield staged
        flush(staged)
        for model in sorted(staged.iterdir()):
            _move_model(model, folder / model.name)


def _move_model(new: Path, destination: Path) -> None:
    if not destination.exists():
        new.rename(destination)
        return
    if (destination / VERSION).exists():
        (destination / VERSION).rename(new / "replaced")
    (new / VERSION).rename(destination / VERSION)
    (new / CONFIG_FILE).replace(destination / CONFIG_FILE)


def export_repository(
    checkpoint: Path,
    folder: Path,
    settings: Settings,
    target: Target,
    bundle: bool = False,
    progress: Progress = lambda _: None,
) -> None:
    if settings.in_process and target.backend == "tensorrt":
        raise SetupError("--in-process runs ONNX Runtime, so it cannot go with --backend tensorrt.")
    if target.backend != "python":
        settings.check_standard_graph()
    _check_nothing_is_left_over(folder, settings)
    with staging(folder) as staged:
        _write_lasting_models(checkpoint, staged, settings, target, progress)
        generation, step = _version_folders(staged, settings)
        if bundle and settings.in_process:
            bundle_packages(generation, target.device, "text", "graph")
        elif bundle and target.backend != "python":
            bundle_packages(generation, target.device, "text", "configs")
        elif bundle:
            bundle_packages(generation, target.device, "text")
            bundle_packages(step, target.device, "text", "graph")
            if settings.draft_model:
                bundle_packages(_draft_folder(staged, settings), target.device, "text", "graph")


def export_step_model(
    checkpoint: Path,
    folder: Path,
    settings: Settings,
    target: Target,
    progress: Progress = lambda _: None,
) -> None:
    """Export without a generation model, so that a user's `Generator` can have the cache.

    What the generation model would hold, its tokenizer and its settings, goes into the step model.
    """
    _check_nothing_is_left_over(folder, settings)
    with staging(folder) as staged:
        _write_lasting_models(checkpoint, staged, settings, target, progress)
        generation, step = _version_folders(staged, settings)
        (generation / "model.py").unlink()
        (generation.parent / CONFIG_FILE).rename(generation / CONFIG_FILE)
        generation.rename(step / GENERATOR_FOLDER)
        (staged / settings.name).rmdir()


def _check_nothing_is_left_over(folder: Path, settings: Settings) -> None:
    """Refuse to replace an export if one of its models would stay, and take memory for nothing."""
    old_step, old_draft = folder / settings.step_name, folder / settings.draft_name
    if settings.in_process and old_step.exists():
        raise SetupError(f"{old_step} would load the weights a second time. Remove it first.")
    calls_draft = settings.draft_model and not settings.in_process
    if not calls_draft and (old_draft / VERSION / MANIFEST_FILE).exists():
        raise SetupError(f"{old_draft} would load, and never be called. Remove it first.")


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


def link_repository(
    export: Path, folder: Path, settings: Settings, draft_export: Path | None = None
) -> None:
    """Make `folder` a repository of the weights in these exports, under other settings."""
    generation, step = _version_folders(folder, settings)
    texts, weights = _version_folders(export, Settings())
    _link_into(generation, texts.iterdir())
    step.parent.mkdir(exist_ok=True)
    step.symlink_to(weights.absolute())
    if draft_export:
        _, weights = _version_folders(draft_export, Settings())
        draft = _draft_folder(folder, settings)
        _link_into(draft, weights.iterdir())
        _check_draft(generation, draft, settings)
    _write_configs(folder, settings)


def is_repository(model: str) -> bool:
    folder = Path(model).expanduser()
    return not (folder / "config.json").exists() and any(folder.glob(f"*/{CONFIG_FILE}"))


def generation_models(folder: Path) -> dict[str, list[str]]:
    """The name of each generation model in a repository, with those of the models it calls."""
    models = (path.parents[1] for path in sorted(folder.glob(f"*/{VERSION}/{MANIFEST_FILE}")))
    parameters = {model.name: parameters_of(read_config(model)) for model in models}
    return {
        name: _callees(given)
        for name, given in parameters.items()
        if given.keys() & {"step_model", "step_file"}
    }


def step_only_models(folder: Path) -> list[str]:
    """The names of the step models that were exported alone, for a `Generator`."""
    saved = folder.glob(f"[!.]*/{VERSION}/{GENERATOR_FOLDER}/{MANIFEST_FILE}")
    return sorted(path.parents[2].name for path in saved)


def _callees(parameters: Mapping[str, str]) -> list[str]:
    if "step_model" not in parameters:
        return []
    names = f"{parameters['step_model']},{parameters.get('speculate', '')}"
    return [name for name in names.replace(",", " ").split() if name != NGRAM]


def _link_into(folder: Path, paths: Iterable[Path]) -> None:
    folder.mkdir(parents=True)
    for path in paths:
        (folder / path.name).symlink_to(path.absolute())


def _draft_folder(folder: Path, settings: Settings) -> Path:
    if settings.in_process:
        return folder / settings.name / VERSION / configs.DRAFT_FOLDER
    return folder / settings.draft_name / VERSION


def _version_folders(folder: Path, settings: Settings) -> tuple[Path, Path]:
    """The generation model's version folder, and the folder that holds the graph."""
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
    if model.state_tensors:
        settings.check_recurrent_model()
    parameters = settings.limits.to_parameters() if settings.in_process else {}
    callee = read_manifest(generation, GenerationManifest).callee
    if callee:
        # The limits are numbers and not "auto", since a TensorRT plan is built for no more.
        _, capacity = _standard_limits(generation, settings)
        parameters = Limits(capacity.max_context, capacity.max_streams).to_parameters()
        parameters["padding"] = "left"
    if settings.in_process:
        names = [GRAPH_FILE]
    elif callee:
        names = settings.step_names
        for name, gpu in zip(names, settings.gpus, strict=True):
            config = configs.native_config(name, callee, model.device, gpu, model.backend)
            write_replica(folder, names[0], name, config)
    else:
        names = settings.step_names
        settings = replace(settings, sample_in=settings.sample_in or "step_model")
        _write_own_step_configs(folder, settings, model)
    if model.device == "cuda" and not (callee or settings.frontends):
        settings = replace(settings, frontends=frontends_for_this_machine(settings))
    config = configs.generation_config(settings, names, model.device, parameters, settings.gpus)
    (generation.parent / CONFIG_FILE).write_text(config)


def _check_draft(generation: Path, draft: Path, settings: Settings) -> None:
    if read_manifest(draft, StepManifest).state_tensors:
        raise SetupError(f"{settings.draft_model} cannot draft, because {RECURRENT_LIMIT}.")
    check_same_tokens(generation, draft)


def _write_own_step_configs(folder: Path, settings: Settings, model: StepManifest) -> None:
    """Write the configs of each replica's step model and draft model."""
    limits = settings.limits.beside_draft_model() if settings.draft_model else settings.limits
    has_worker = settings.sample_in == "step_model"
    replicas = itertools.zip_longest(settings.gpus, settings.step_names, settings.draft_names)
    for gpu, name, draft_name in replicas:
        called_draft = draft_name if has_worker else None
        config = configs.step_config(name, limits, model, gpu, has_worker, called_draft)
        write_replica(folder, settings.step_name, name, config)
        if draft_name:
            draft = read_manifest(_draft_folder(folder, settings), StepManifest)
            draft_limits = limits.for_draft_model(draft.context)
            config = configs.step_config(draft_name, draft_limits, draft, gpu)
            write_replica(folder, settings.draft_name, draft_name, config)
