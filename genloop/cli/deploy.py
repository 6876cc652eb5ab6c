"""The `deploy` command."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genloop.cli import flags
from genloop.cli.console import console, progress
from genloop.cli.flags import DeviceChoice, DtypeChoice, QuantizeChoice
from genloop.cli.gateway_flags import GatewayFlags
from genloop.cli.groups import Without
from genloop.deploy.files import BASE_IMAGE, Cluster, write_files
from genloop.gateway.settings import name_models
from genloop.protocol.convention import DEFAULT_STREAMS_WITH_ENCODER
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Target
from genloop.protocol.settings import Settings
from genloop.repository import exports, source
from genloop.repository.fit import Destination
from genloop.repository.merging import check_base
from genloop.repository.scratch import flush, reserved, scratch_folder
from genloop.repository.user_files import check_user_files


def deploy(
    model: Annotated[str, Argument(help=flags.CHECKPOINT_HELP)],
    directory: Annotated[Path, Argument(metavar="DIR", help="A new folder to write.")],
    image: Annotated[str, Option(help="The name under which you will push the image.")],
    base_image: Annotated[str, Option(help="NVIDIA's Triton image to build on.")] = BASE_IMAGE,
    min_replicas: Annotated[int, Option(min=1, help="The fewest pods.")] = 2,
    max_replicas: Annotated[int, Option(min=1, max=64, help="The most pods.")] = 8,
    gpus_per_pod: Annotated[int, Option(min=1, help="Each runs a replica of the model.")] = 1,
    device: Annotated[DeviceChoice, Option(help="auto is cuda.")] = DeviceChoice.auto,
    dtype: flags.Dtype = DtypeChoice.auto,
    quantize: flags.Quantize = QuantizeChoice.none,
    revision: flags.Revision = None,
    *,
    settings: Settings,
    openai: Annotated[GatewayFlags, Without("api_key")],
) -> None:
    """Export MODEL into DIR, with a Dockerfile and Kubernetes manifests."""
    cluster = Cluster(
        name=re.sub(r"[_.]", "-", settings.name.lower()),
        image=image,
        base=base_image,
        replicas=min_replicas,
        max_replicas=max_replicas,
    )
    kind = device.kind or "cuda"
    settings = replace(settings, gpus=tuple(range(gpus_per_pod)))
    # This machine says nothing about the cluster's.
    settings = replace(settings, frontends=settings.frontends or 1)
    settings.check_device(kind)
    # A name or an origin that the pods would refuse is refused now.
    name_models([settings.name], openai.options().served_names)
    openai.check_adapters(settings)
    if source.is_onnx_file(model) or exports.is_repository(model):
        raise SetupError(
            f"deploy takes a checkpoint, and {model} is an ONNX file or a model repository. Give "
            "the checkpoint that it was made from."
        )
    check_user_files(settings)
    directory = directory.resolve()
    _check_empty(directory)
    model = source.at_revision(model, revision)
    progress(f"Fetching {model}")
    has_encoder = source.has_encoder(model)
    target = Target(kind, dtype.precision, "python", quantize.quantization, has_encoder)
    if has_encoder and not settings.limits.max_streams:
        # The config states it, so that the model and the autoscaler's target agree.
        limits = replace(settings.limits, max_streams=DEFAULT_STREAMS_WITH_ENCODER)
        settings = replace(settings, limits=limits)
    destination = Destination(target, directory, settings=settings)
    checkpoint = source.fetch(model, destination=destination)
    check_base(checkpoint, destination)
    progress(f"Exporting for {target.device}")
    directory.mkdir(parents=True, exist_ok=True)
    with reserved(directory, ["models"]), scratch_folder(directory) as scratch:
        # Check again, because another deploy may have finished during the download.
        _check_empty(directory)
        exports.export_repository(
            checkpoint, scratch / "models", settings, target, progress=progress
        )
        write_files(scratch, cluster, target.device, settings, openai.as_arguments())
        flush(scratch)
        for path in sorted(scratch.iterdir()):
            path.rename(directory / path.name)
    console.print(
        f"Wrote {directory}. From there:\n"
        f"  docker build -t {image} . && docker push {image}\n"
        "  kubectl apply -f kubernetes.yaml"
    )


def _check_empty(directory: Path) -> None:
    """An export's own hidden files do not count. Abandoned ones are removed later."""
    if not directory.exists():
        return
    hidden = set(directory.glob(".genloop-export-*"))
    if not directory.is_dir() or set(directory.iterdir()) != hidden:
        raise SetupError(f"{directory} is not empty. Choose a new folder.")
