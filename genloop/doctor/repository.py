"""Whether a repository's generation models would load, and run without needless copies."""

import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from genloop.doctor.finding import Finding, checked
from genloop.doctor.placement import remedies
from genloop.export.tensorrt import PLAN_FILE
from genloop.protocol.convention import Overrides, capacity_for, detect
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import (
    GRAPH_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    GenerationManifest,
    StepManifest,
    read_manifest,
    require_file,
)
from genloop.protocol.model_config import kinds_of, parameters_of, read_config
from genloop.protocol.resolution import as_loaded, backend_of, called_graph, loaded_versions
from genloop.protocol.settings import GENERATOR_FOLDER
from genloop.repository.exports import generation_models, step_only_models
from genloop.repository.layout import VERSION
from genloop.text.tokenizer import Tokenizer

_NO_TF32 = (
    "optimization { execution_accelerators { gpu_execution_accelerator "
    '{ name: "cuda" parameters { key: "use_tf32" value: "0" } } } }'
)


def check_repository(folder: Path) -> Iterator[Finding]:
    models, step_only = generation_models(folder), step_only_models(folder)
    if not (models or step_only):
        yield Finding("error", f"{folder} has no generation model. Add one with export or attach.")
    for name, step_names in models.items():
        for step_name in step_names:
            yield from _check_pair(folder / name, folder / step_name)
        if not step_names:
            yield checked(functools.partial(_describe_in_process, folder / name))
    for name in step_only:
        yield checked(functools.partial(_describe_step_only, folder / name))
    callers = Counter(step_name for step_names in models.values() for step_name in step_names)
    for step_name, count in callers.items():
        if count > 1 and (folder / step_name / VERSION / MANIFEST_FILE).exists():
            yield Finding("warning", f"{step_name} has {count} callers. Its cache can serve one.")


def _describe_in_process(model: Path) -> str:
    Tokenizer.load(model / VERSION)
    graph = require_file(model / VERSION, parameters_of(read_config(model))["step_file"])
    if read_manifest(model / VERSION, GenerationManifest).callee:
        return f"{model.name} runs {graph.name} in process."
    return f"{model.name} runs its network in process: {_describe_own(graph.parent, model)}."


def _describe_step_only(step: Path) -> str:
    Tokenizer.load(step / VERSION / GENERATOR_FOLDER)
    return f"{step.name} is for a Generator: {_describe_own(step / VERSION, step)}."


def _check_pair(model: Path, step: Path) -> Iterator[Finding]:
    config = read_config(model)
    step_config = read_config(step)
    yield checked(
        lambda: f"{model.name} calls {step.name}: {_describe(model, config, step, step_config)}."
    )
    for remedy in remedies(model.name, config, step.name, step_config):
        yield Finding("warning", remedy)
    if encoder_name := parameters_of(config).get("encoder_model"):
        encoder_config = read_config(model.parent / encoder_name)
        for remedy in remedies(model.name, config, encoder_name, encoder_config):
            yield Finding("warning", remedy)
    if _uses_tf32(model, step, step_config):
        yield Finding(
            "warning",
            f"Triton's onnxruntime backend runs {step.name}'s fp32 in TF32, which can change "
            f"tokens. For full precision, add this to its config: {_NO_TF32}",
        )


def _uses_tf32(model: Path, step: Path, config: Any) -> bool:
    if backend_of(step, config) != "onnxruntime" or kinds_of(config) == {"KIND_CPU"}:
        return False
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    if any("use_tf32" in accelerator.parameters for accelerator in accelerators):
        return False
    callee = read_manifest(model / VERSION, GenerationManifest).callee
    return callee is not None and any(dtype == "FP32" for dtype, _ in callee.outputs.values())


def _describe(model: Path, config: Any, step: Path, step_config: Any) -> str:
    tokenizer = Tokenizer.load(model / VERSION)
    if not step.is_dir():
        raise SetupError(f"{model.name} calls {step.name}, which is not in this repository.")
    callee = read_manifest(model / VERSION, GenerationManifest).callee
    if callee:
        callee = as_loaded(callee, step)
        parameters = parameters_of(config)
        _check_model_file(step, step_config)
        if callee.encoder:
            encoder = model.parent / parameters.get("encoder_model", "")
            if not (parameters.get("encoder_model") and encoder.is_dir()):
                raise SetupError(f"{model.name}'s encoder_model is not in this repository.")
            _check_model_file(encoder, read_config(encoder))
            callee = replace(callee, encoder=as_loaded(callee.encoder, encoder))
        convention = detect(
            step.name, callee, Overrides.from_parameters(parameters), tokenizer.size
        )
        capacity = capacity_for(convention, callee, Limits.from_parameters(parameters))
        return f"{convention}, {capacity.max_streams} streams of {capacity.max_context} tokens"
    return _describe_own(step / VERSION, step)


def _check_model_file(step: Path, config: Any) -> None:
    called_graph(step, config)  # It raises if an ONNX file is missing.
    if backend_of(step, config) == "tensorrt":
        plan = config.default_model_filename or PLAN_FILE
        if not all((step / str(v) / plan).exists() for v in loaded_versions(step, config)):
            raise SetupError(
                f"{step.name} has no {plan}. Build it with the command that export gave."
            )


def _describe_own(folder: Path, host: Path) -> str:
    """Check and describe a graph that genloop hosts. `host` is the model whose config limits it."""
    parameters = parameters_of(read_config(host))
    if "file" in parameters:
        graph = require_file(folder, parameters["file"])
        if "encoder_file" in parameters:
            require_file(graph.parent, parameters["encoder_file"])
        return f"it runs {parameters['file']}, and the cache stays inside it"
    manifest = read_manifest(folder, StepManifest)
    for file in (GRAPH_FILE, WEIGHTS_FILE):
        require_file(folder, file)
    Limits.from_parameters(parameters).check_context(manifest.context)
    return f"the cache stays inside it, in {manifest.precision} on {manifest.device}"
