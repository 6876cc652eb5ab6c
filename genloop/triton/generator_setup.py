"""Works out, from the files of a repository, what a `Generator` runs on.

Whatever model it is given, the answer has the form of an exported generation model: a tokenizer, a
step model's name and parameters. So the parts that come after know only that one case.
"""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from genloop.protocol.convention import Overrides
from genloop.protocol.declaration import parameter_names, spell
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import (
    MANIFEST_FILE,
    Callee,
    GenerationManifest,
    read_manifest,
    write_manifest,
)
from genloop.protocol.processors import PARAMETER, REFERENCE, processors_in
from genloop.protocol.settings import GENERATOR_FOLDER, Settings
from genloop.text.tokenizer import Tokenizer
from genloop.triton.instance import Instance
from genloop.worker.processors.loading import LogitsProcessor

log = logging.getLogger(__name__)

_OWN_STEP_MODEL = "use a step model from `genloop export --step-only`."

Processors = tuple[str | LogitsProcessor, ...]


@dataclass(frozen=True)
class Setup:
    instance: Instance
    settings: Settings
    tokenizer: Tokenizer
    callee: Callee | None
    engine_name: str
    """The name by which a frontend finds its engine, if that is in another process."""
    processors: Processors = ()
    """For a worker in this process. A relative path starts at the instance's folder."""
    no_engine_reason: str = ""
    """What to tell a caller if that engine is not there."""


def own_setup(instance: Instance) -> Setup:
    """For a generation model that genloop wrote, whose own folder and config say everything."""
    callee = read_manifest(instance.folder, GenerationManifest).callee
    settings = _read_settings(instance, callee)
    tokenizer = Tokenizer.load(instance.folder)
    engine_name = _engine_name(instance.name, instance.version, instance.replica)
    return Setup(instance, settings, tokenizer, callee, engine_name, settings.logits_processors)


def setup_for(
    instance: Instance,
    model: str,
    tokenizer: str | Path | None,
    processors: Processors,
    parameters: Mapping[str, object],
) -> Setup:
    """For a user's model, which names another model of its repository."""
    # These import gRPC, which the bundle of an exported generation model lacks.
    from genloop.protocol.model_config import parameters_of, read_config
    from genloop.protocol.resolution import loaded_versions

    folder = instance.repository / model
    config = read_config(folder)
    versions = loaded_versions(folder, config)
    if not versions:
        raise SetupError(
            f"{instance.name} generates with {model!r}, and {folder / '1'} is missing. "
            "`genloop export` writes a model there."
        )
    version = folder / str(versions[-1])
    configured = parameters_of(config)
    if configured.keys() & {"step_model", "step_file"}:
        if tokenizer or processors or parameters:
            raise SetupError(
                f"{instance.name} shares the engine of {model}, so the tokenizer, the settings and "
                f"the logits processors are {model}'s. To choose them, {_OWN_STEP_MODEL}"
            )
        return _shared_engine(instance, version, config, configured)

    return _own_engine(instance, version, config, tokenizer, processors, parameters)


def _own_engine(
    instance: Instance,
    version: Path,
    config: Any,
    tokenizer: str | Path | None,
    processors: Processors,
    parameters: Mapping[str, object],
) -> Setup:
    """The instance runs an engine, which calls the step model in the folder `version`."""
    model, saved = version.parent.name, version / GENERATOR_FOLDER
    if not (tokenizer or saved.is_dir()):
        raise SetupError(
            f"{instance.name} needs a tokenizer for {model}. Give Generator tokenizer=FOLDER, "
            f"or {_OWN_STEP_MODEL}"
        )
    given = {name: spell(value) for name, value in parameters.items()}
    if processors:
        if given.get("sample_in") == "step_model":
            raise SetupError("logits_processors run beside the Generator, so leave out sample_in.")
        given["sample_in"] = "generation_model"
    chosen = _exported_parameters(version, config) | given
    # The export's processors run wherever the worker is, or a watermark could be lost unnoticed.
    origin = version if "plan" in _input_names(config) else saved
    exported = [f"{origin}/{each}" for each in processors_in(chosen)]
    own = [_located(instance.folder, each) for each in processors]

    texts = instance.folder / tokenizer if tokenizer else saved
    loaded, recorded = _read_tokenizer(texts)
    callee = None
    if not ((version / MANIFEST_FILE).exists() and "describe" in _input_names(config)):
        callee = recorded or _read_callee(
            version.parent, texts, loaded, chosen.get("encoder_model")
        )
    if callee and callee.encoder and "encoder_model" in given:
        chosen["encoder_model"] = ",".join([given["encoder_model"]] * instance.replicas)
    # A model that keeps no cache can serve every instance.
    if callee or instance.replicas == 1 or "step_model" not in chosen:
        chosen["step_model"] = ",".join([model] * (instance.replicas if callee else 1))
    instance = replace(instance, folder=version, parameters=chosen)
    settings = _read_settings(instance, callee)
    engine_name = _engine_name(f"{instance.name}+{model}", instance.version, instance.replica)
    return Setup(instance, settings, loaded, callee, engine_name, (*exported, *own))


def _shared_engine(
    instance: Instance, version: Path, config: Any, configured: dict[str, str]
) -> Setup:
    """The instance becomes one more frontend of a generation model's engine."""
    model = version.parent.name
    engines = [group for group in config.instance_group if group.passive]
    reason = f"the engine of {model} cannot be reached; is that model loaded?"
    if not engines:
        reason = (
            f"{model} cannot share its engine, which has no process of its own. Export it with "
            f"--frontends 2 or more, or {_OWN_STEP_MODEL}"
        )
        # This is no reason to keep the repository's other models from starting.
        log.warning("%s cannot generate: %s", instance.name, reason)
    replica = instance.replica % max(len(engines), 1)
    # An engine hands its device arrays to all its frontends, so they must be on its GPU.
    gpu = next(iter(engines[replica].gpus), None) if engines else None
    return Setup(
        replace(instance, gpu=gpu, has_engine=False),
        Settings.from_parameters(configured),
        Tokenizer.load(version),
        callee=None,
        engine_name=_engine_name(model, version.name, replica),
        no_engine_reason=reason,
    )


def _engine_name(model: str, version: str, replica: int) -> str:
    return f"{model}/{version}/{replica}"


def _read_settings(instance: Instance, callee: Callee | None) -> Settings:
    """The settings in the model's config. A parameter that would have no effect is an error."""
    in_process = "step_file" in instance.parameters
    names = ["step_file" if in_process else "step_model", *parameter_names(Settings)]
    # genloop's own step model holds the cache, and then the limits are in its config.
    if callee or in_process:
        names += Limits.names()
    if callee:
        names += Overrides.names()
    if callee and callee.encoder and not in_process:
        names.append("encoder_model")
    instance.check_parameters(names)
    return Settings.from_parameters(instance.parameters)


def _input_names(config: Any) -> set[str]:
    return {tensor.name for tensor in config.input}


def _exported_parameters(version: Path, config: Any) -> dict[str, str]:
    """Those that a generation model would have, if it had been exported with this step model."""
    from genloop.protocol.model_config import parameters_of, read_config

    parameters = parameters_of(read_config(version / GENERATOR_FOLDER))
    if "plan" in _input_names(config):
        own = parameters_of(config)
        parameters |= {"sample_in": "step_model", PARAMETER: own.get(PARAMETER, "")}
        if "speculate" in own:
            parameters.setdefault("speculate", own["speculate"])
    return parameters


def _located(folder: Path, processor: str | LogitsProcessor) -> str | LogitsProcessor:
    if isinstance(processor, str):
        return str(folder / REFERENCE.parse("a logits processor", processor))
    return processor


def _read_tokenizer(folder: Path) -> tuple[Tokenizer, Callee | None]:
    """From a checkpoint's folder, or from an export's, which may describe its step model too."""
    if not folder.is_dir():
        raise SetupError(f"tokenizer must be a folder, and {folder} is none.")
    if (folder / MANIFEST_FILE).exists():
        return Tokenizer.load(folder), read_manifest(folder, GenerationManifest).callee
    with _needs_export_extra(folder):
        from genloop.export.tokenizer import save_tokenizer

    with tempfile.TemporaryDirectory(prefix="genloop-tokenizer-") as scratch:
        write_manifest(Path(scratch), save_tokenizer(folder, Path(scratch)))
        return Tokenizer.load(Path(scratch)), None


@contextlib.contextmanager
def _needs_export_extra(folder: Path) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise SetupError(f"Reading {folder} needs genloop's export extra ({error}).") from error


def _read_callee(folder: Path, texts: Path, tokenizer: Tokenizer, encoder: str | None) -> Callee:
    """The signature of a model that someone else deployed, as `genloop attach` would find it."""
    with _needs_export_extra(folder):
        from genloop.export.deployed import describe_deployed

    manifest = GenerationManifest(start_id=None, end_ids=(), seq2seq=tokenizer.seq2seq)
    callee = describe_deployed(manifest, folder, encoder, texts).callee
    assert callee
    return callee
