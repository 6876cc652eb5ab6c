"""The repository that serves a standard ONNX graph as it is, for one run. It links to the graph."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from genloop.protocol.convention import Overrides, capacity_for, detect
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import (
    ENCODER_FILE,
    GRAPH_FILE,
    TOKENIZER_FILE,
    Callee,
    DeviceKind,
    GenerationManifest,
    read_manifest,
    write_manifest,
)
from genloop.protocol.model_config import CONFIG_FILE
from genloop.protocol.settings import Settings
from genloop.repository import configs, source
from genloop.repository.frontends import frontends_for_this_machine
from genloop.repository.layout import VERSION, write_replica, write_source
from genloop.text.tokenizer import Tokenizer

_TOKENIZER_FOLDER = Path(TOKENIZER_FILE).parent


def host_onnx_file(
    graph: Path,
    folder: Path,
    settings: Settings,
    device: DeviceKind,
    tokenizer: str | None,
    overrides: Mapping[str, str],
) -> None:
    """A user's file. Without `tokenizer`, the one beside the file is used."""
    with source.needs_export_extra():
        from genloop.export.tokenizer import model_hints, save_tokenizer, with_encoder
        from genloop.protocol.onnx_header import read_header

    callee = read_header(graph)
    if not (tokenizer or graph.with_name("tokenizer.json").exists()):
        raise SetupError(f"There is no tokenizer.json beside {graph}. Give --tokenizer.")
    files = source.fetch(tokenizer or str(graph.absolute().parent), weights=False)
    callee = structs.replace(callee, **model_hints(graph.parent, files))
    generation = folder / settings.name / VERSION
    write_source(generation, configs.GENERATION_SOURCE)
    encoder = None
    if encoder_file := _find_encoder(graph, callee, overrides):
        encoder = read_header(graph.parent / encoder_file)
        overrides = {**overrides, "encoder_file": encoder_file}
    manifest = with_encoder(save_tokenizer(files, generation), callee, encoder, files)
    _write_models(graph, manifest, folder, settings, device, overrides)


def host_standard_export(
    export: Path, folder: Path, settings: Settings, device: DeviceKind
) -> None:
    """An export of the standard graph, for a model with an encoder or an older ONNX Runtime."""
    cached = Settings()
    texts = export / cached.name / VERSION
    generation = folder / settings.name / VERSION
    write_source(generation, configs.GENERATION_SOURCE)
    shutil.copytree(texts / _TOKENIZER_FOLDER, generation / _TOKENIZER_FOLDER)
    graph = export / cached.step_name / VERSION / GRAPH_FILE
    manifest = read_manifest(texts, GenerationManifest)
    overrides = {"padding": "left"} | ({"encoder_file": ENCODER_FILE} if manifest.seq2seq else {})
    _write_models(graph, manifest, folder, settings, device, overrides)


def keep_graphs(folder: Path, settings: Settings) -> None:
    """Move the graphs that `host_standard_export` has linked to into the repository itself."""
    link = folder / (settings.name if settings.in_process else settings.step_name)
    link = link / VERSION / configs.STEP_FOLDER
    graphs = link.resolve()
    link.unlink()
    graphs.rename(link)


def _find_encoder(graph: Path, callee: Callee, overrides: Mapping[str, str]) -> str | None:
    """The encoder's file, relative to the decoder's folder. optimum names the two alike."""
    name = overrides.get("encoder_file")
    if name and (Path(name).is_absolute() or ".." in Path(name).parts):
        raise SetupError(f"encoder_file must be a file in {graph.parent}, not {name!r}.")
    if name or not any("encoder" in tensor for tensor in callee.inputs):
        return name
    alike = re.sub(r"decoder(_with_past)?_model(_merged)?", "encoder_model", graph.name)
    names = (name for name in (alike, "encoder_model.onnx") if name != graph.name)
    return next((name for name in names if graph.with_name(name).exists()), None)


def _write_models(
    graph: Path,
    manifest: GenerationManifest,
    folder: Path,
    settings: Settings,
    device: DeviceKind,
    overrides: Mapping[str, str],
) -> None:
    """Whichever model has the worker gets the graph's signature, the limits and the overrides."""
    generation, step = folder / settings.name / VERSION, folder / settings.step_name / VERSION
    callee = manifest.callee
    assert callee
    if callee.encoder:
        settings.check_encoder_decoder()
    write_manifest(generation, manifest)
    size = Tokenizer.load(generation).size
    convention = detect(graph.name, callee, Overrides.from_parameters(overrides), size)
    streams = capacity_for(convention, callee, settings.limits).max_streams
    if manifest.seq2seq:
        manifest.seq2seq.check_streams(streams)
    parameters = settings.limits.to_parameters() | dict(overrides)
    names = settings.step_names
    replicas = list(zip(names, settings.gpus, strict=True))
    # The graph's whole folder is linked, because its weights may be in files beside it.
    weights = graph.absolute().parent
    if settings.in_process:
        (generation / configs.STEP_FOLDER).symlink_to(weights)
        names = [graph.name]
    elif settings.sample_in == "generation_model":
        step.parent.mkdir()
        step.symlink_to(weights)
        for name, gpu in replicas:
            config = configs.native_config(name, callee, device, gpu, "onnxruntime", graph.name)
            write_replica(folder, settings.step_name, name, config)
    else:
        write_source(step, configs.STEP_SOURCE)
        (step / configs.STEP_FOLDER).symlink_to(weights)
        shutil.copytree(generation / _TOKENIZER_FOLDER, step / _TOKENIZER_FOLDER)
        write_manifest(step, manifest)
        write_manifest(generation, structs.replace(manifest, callee=None))
        parameters["file"] = f"{configs.STEP_FOLDER}/{graph.name}"
        for name, gpu in replicas:
            config = configs.onnx_step_config(name, parameters, device, gpu)
            write_replica(folder, settings.step_name, name, config)
        settings, parameters = replace(settings, sample_in="step_model"), {}
    if device == "cuda" and not settings.frontends:
        sized = replace(settings, limits=replace(settings.limits, max_streams=streams))
        is_speech = bool(manifest.seq2seq and manifest.seq2seq.speech)
        settings = replace(settings, frontends=frontends_for_this_machine(sized, is_speech))
    config = configs.generation_config(settings, names, device, parameters, settings.gpus)
    (generation.parent / CONFIG_FILE).write_text(config, "utf-8")
