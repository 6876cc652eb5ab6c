"""The gateway's flags."""

import os
from dataclasses import dataclass, fields
from typing import Annotated

from typer import Option

from genloop.gateway.settings import Options, parse_origin
from genloop.protocol.adapters import adapter_sources
from genloop.protocol.declaration import flag_of
from genloop.protocol.errors import SetupError
from genloop.protocol.settings import Settings


@dataclass(frozen=True, kw_only=True)
class GatewayFlags:
    api_key: Annotated[
        str | None,
        Option(envvar="GENLOOP_API_KEY", help="The gateway's clients must give this key."),
    ] = None
    api_server_count: Annotated[
        int | None,
        Option(min=1, max=64, help="The gateway's processes. Default: one for 4 cores, up to 4."),
    ] = None
    served_model_name: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=MODEL]",
            help="What the gateway's clients call a model, in place of its own name. Repeatable.",
        ),
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN",
            help="Let web pages from this origin, or * for any, call the gateway. Repeatable.",
        ),
    ] = None
    access_log: Annotated[
        bool,
        Option("--access-log", help="Log each of the gateway's requests, without its prompt."),
    ] = False

    def options(self) -> Options:
        return Options(
            served_names=tuple(self.served_model_name or ()),
            origins=tuple(map(parse_origin, self.allow_origin or ())),
            access_log=self.access_log,
        )

    def as_arguments(self) -> list[str]:
        """The flags that give a `serve` elsewhere the same options."""
        options, count = self.options(), self.api_server_count
        return [
            *([f"--api-server-count={count}"] if count else []),
            *(f"--served-model-name={name}" for name in options.served_names),
            *(f"--allow-origin={origin}" for origin in options.origins),
            *(["--access-log"] if options.access_log else []),
        ]

    def check_adapters(self, settings: Settings) -> None:
        """Refuses a model's name that would hide an adapter from the gateway's clients."""
        adapters = adapter_sources(settings.lora)
        for given in self.served_model_name or ():
            if (name := given.partition("=")[0]) in adapters:
                raise SetupError(
                    f"--served-model-name and --lora both give the name {name}. Rename one."
                )

    def check_unused(self) -> None:
        """Refuses these flags where there is no gateway. A key in the environment is no flag."""
        if self.api_key and os.environ.get("GENLOOP_API_KEY") != self.api_key:
            raise SetupError("--api-key guards only the gateway, which needs --openai-port.")
        for name in (field.name for field in fields(self)):
            if name != "api_key" and getattr(self, name):
                raise SetupError(f"{flag_of(name)} is for the gateway, which needs --openai-port.")
