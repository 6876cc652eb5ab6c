"""The commands that add to a model repository."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genloop.cli import flags
from genloop.cli.console import console, progress
from genloop.cli.flags import BackendChoice, DeviceChoice, DtypeChoice, QuantizeChoice
from genloop.cli.groups import Without
from genloop.launcher.served import checkpoint_to_export, choose_device, choose_precision
from genloop.protocol.convention import Overrides
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Target
from genloop.protocol.settings import Settings
from genloop.repository import exports, source
from genloop.repository.attach import attach as attach_model
from genloop.repository.fit import Destination
from genloop.repository.merging import check_base
from genloop.repository.scratch import reserved
from genloop.repository.user_files import check_user_files

# An attached model calls a graph that genloop did not export, and these settings need its own.
AttachSettings = Annotated[
    Settings,
    Without(
        "in_process",
        "lora",
        "sample_in",
        "speculate",
        "draft_tokens",
        "prefix_cache",
        "step_latency",
        "fused_kernels",
    ),
]


def export(
    model: Annotated[str, Argument(help=flags.EXPORTED_HELP)],
    directory: Annotated[Path, Argument(metavar="DIR", help="The model repository to add to.")],
    settings: Settings,
    backend: Annotated[
        BackendChoice,
        Option(help="The step model's. python is fastest; the others take a standard graph."),
    ] = BackendChoice.python,
    device: flags.Device = DeviceChoice.auto,
    dtype: flags.Dtype = DtypeChoice.auto,
    quantize: flags.Quantize = QuantizeChoice.none,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    gpus: flags.Gpus = None,
    step_only: Annotated[
        bool, Option("--step-only", help="Write only NAME_step, for a Generator in your own model.")
    ] = False,
    bundle: flags.Bundle = False,
    overwrite: flags.Overwrite = False,
) -> None:
    """Write MODEL into a Triton model repository. Exporting for cuda needs no GPU."""
    settings = replace(settings, gpus=flags.replica_gpus(gpus))
    model, tokenizer = flags.apply_revision(model, tokenizer, revision)
    for_tensorrt = backend is BackendChoice.tensorrt
    kind = device.kind or ("cuda" if for_tensorrt else choose_device(progress))
    settings.check_device(kind)
    check_user_files(settings)
    if step_only:
        _check_step_only(directory, settings, backend, bundle)
    names = [] if step_only else [settings.name]
    if not settings.in_process:
        names += settings.step_names + settings.draft_names
    exports.check_destination(directory, names, overwrite)
    has_encoder = source.has_encoder(model)
    precision = dtype.precision or choose_precision(kind, None, settings.gpus, has_encoder)
    target = Target(kind, precision, backend.value, quantize.quantization, has_encoder)
    destination = Destination(target, directory, settings=settings)
    opened = checkpoint_to_export(model, tokenizer, destination, dtype.precision, progress)
    with opened as (checkpoint, target):
        check_base(checkpoint, destination)
        directory.mkdir(parents=True, exist_ok=True)
        with reserved(directory, names):
            # Check again, because another export may have finished during the download.
            exports.check_destination(directory, names, overwrite)
            progress(f"Exporting for {kind}")
            if step_only:
                exports.export_step_model(checkpoint, directory, settings, target, progress)
            else:
                exports.export_repository(checkpoint, directory, settings, target, bundle, progress)
    console.print(f"Wrote {' and '.join(names)} to {directory}")
    if for_tensorrt and (command := exports.finish_tensorrt(directory, settings)):
        console.print("TensorRT is not installed. Build the plan on the GPU that will serve it:")
        print(command)


def _check_step_only(
    directory: Path, settings: Settings, backend: BackendChoice, bundle: bool
) -> None:
    for name, callees in exports.generation_models(directory).items():
        if settings.step_name in callees:
            raise SetupError(
                f"{directory / name} calls {settings.step_name}, which serves one caller. For "
                "--step-only, remove it first or choose another --name."
            )
    if backend is not BackendChoice.python:
        raise SetupError(
            "--step-only needs --backend python. Another step model keeps no cache, so a "
            "Generator can call it beside its generation model."
        )
    given = {
        "--in-process": settings.in_process,
        "--frontends": settings.frontends,
        "--bundle": bundle,
    }
    for flag, is_given in given.items():
        if is_given:
            raise SetupError(f"{flag} is for a generation model, and --step-only writes none.")


def attach(
    directory: Annotated[Path, Argument(metavar="REPOSITORY", help="A model repository.")],
    step_model: Annotated[str, Argument(help="The model in it that turns token ids into logits.")],
    tokenizer: Annotated[str, Option(help=flags.TOKENIZER_HELP)],
    settings: AttachSettings,
    encoder: Annotated[
        str | None, Option(metavar="MODEL", help="The encoder whose output STEP_MODEL attends to.")
    ] = None,
    revision: flags.Revision = None,
    override: flags.Override = None,
    device: Annotated[DeviceChoice, Option(help="auto follows STEP_MODEL.")] = DeviceChoice.auto,
    bundle: flags.Bundle = False,
    overwrite: flags.Overwrite = False,
) -> None:
    """Add a generation model beside STEP_MODEL, and change nothing else."""
    name = settings.name
    tokenizer = source.at_revision(tokenizer, revision)
    overrides = Overrides.parse(override or [])
    check_user_files(settings)
    if not directory.is_dir():
        raise SetupError(f"{directory} is not a folder. Give the repository that has {step_model}.")
    with reserved(directory, [name]):
        exports.check_destination(
            directory, [name], overwrite and name not in (step_model, encoder)
        )
        convention = attach_model(
            directory, step_model, tokenizer, settings, overrides, device.kind, bundle, encoder
        )
    console.print(f"Wrote {name} to {directory}. It calls {step_model}: {convention}.")
