"""The model that a command talks to: a running one, or one that is started for the purpose."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from genloop.cli import flags
from genloop.cli.console import progress
from genloop.cli.groups import Only
from genloop.dialects.registry import DEFAULT_NAME
from genloop.launcher.endpoints import Endpoints
from genloop.launcher.installation import Installation
from genloop.launcher.launch import launch
from genloop.launcher.served import Served
from genloop.protocol.adapters import adapter_sources
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import DEFAULT_CPU_STREAMS, Limits
from genloop.protocol.request import MAX_BEAMS
from genloop.protocol.settings import Settings
from genloop.repository import exports
from genloop.repository.source import DEFAULT_MODEL, has_encoder, is_onnx_file


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """The flags that name a running server's model, or say how to start one."""

    url: flags.Url = None
    name: flags.ChosenName = None
    model: Annotated[str, Option(help=flags.MODEL_HELP)] = DEFAULT_MODEL
    loading: flags.Loading
    settings: Annotated[Settings, Only("in_process", "lora", "speculate")]
    triton: flags.Triton

    def choose_adapter(self, name: str | None) -> str | None:
        """The request's `lora_name`. A server that is started with one adapter is meant for it."""
        names = list(adapter_sources(self.settings.lora))
        return names[0] if name is None and len(names) == 1 else name

    @contextlib.contextmanager
    def reach(self, streams: int | None, beams: int | None = None) -> Iterator[tuple[str, str]]:
        """The model's address and name.

        A server started here runs `streams` sequences at once, or more if a beam search needs it.
        """
        served = self.loading.served(self.model, self.settings)
        name = self.name or DEFAULT_NAME
        if self.url:
            if served != Served(type(self).model) or self.triton != flags.Triton():
                raise SetupError(
                    "With --url the server has its model and settings already. Leave out the flags "
                    "that start one; --name chooses among its models."
                )
            yield self.url, name
            return
        installation = Installation.find(self.triton.tritonserver, self.triton.backend_directory)
        if not exports.is_repository(self.model):
            # Few streams need little cache and few CUDA graphs.
            if beams is None and _may_default_to_beams(served):
                beams = MAX_BEAMS
            if beams and beams > (streams or DEFAULT_CPU_STREAMS):
                streams = beams
            limits = Limits(max_streams=streams)
            settings = replace(self.settings, name=name, limits=limits, frontends=1)
            served = replace(served, settings=settings)
        endpoints, log = Endpoints(http=None, metrics=None), self.triton.log_file
        with launch(served, installation, endpoints, log, progress) as (server, names):
            if not (names or self.name):
                raise SetupError(f"{self.model} has no generation model. Use export or attach.")
            yield server.url, self.name or names[0]


def _may_default_to_beams(served: Served) -> bool:
    """Only an encoder-decoder model takes its number of beams from its checkpoint."""
    if not is_onnx_file(served.model):
        return has_encoder(served.model)
    folder = Path(served.model).expanduser().parent
    return "encoder_file" in served.overrides or any(folder.glob("encoder*.onnx"))
