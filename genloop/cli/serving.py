"""The commands that start a server."""

import contextlib
import socket
from dataclasses import dataclass, replace
from typing import Annotated

from typer import Argument, Option

from genloop.cli import flags
from genloop.cli.console import console, progress
from genloop.cli.gateway_flags import GatewayFlags
from genloop.cli.groups import Only
from genloop.client.exchange import DEFAULT_URL, check_address
from genloop.dialects.registry import DEFAULT_NAME
from genloop.gateway.hosting import check_gateway, run_gateway
from genloop.launcher.endpoints import LOOPBACK, Endpoints, listen
from genloop.launcher.health import serve_health
from genloop.launcher.installation import Installation
from genloop.launcher.launch import prepare
from genloop.launcher.supervisor import Supervisor, Timeouts
from genloop.launcher.triton_flags import check_triton_flags
from genloop.protocol.errors import SetupError
from genloop.protocol.settings import Settings
from genloop.repository import source

Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")]


@dataclass(frozen=True, kw_only=True)
class Ports:
    """Where `serve` listens."""

    host: Host = LOOPBACK
    http_port: Port = 8000
    grpc_port: Port = 8001
    metrics_port: Port = 8002
    openai_port: Annotated[
        int | None, Option(min=0, max=65535, help="Also serve OpenAI's routes, on this port.")
    ] = None
    health_port: Annotated[
        int | None, Option(min=0, max=65535, help="Serve /ready and /live on this port.")
    ] = None
    expose_http: Annotated[
        bool, Option("--expose-http", help="Put Triton's own HTTP port on --host too.")
    ] = False

    def of_triton(self) -> Endpoints:
        return Endpoints(
            host=self.host,
            grpc=self.grpc_port,
            http=self.http_port,
            metrics=self.metrics_port,
            expose_http=self.expose_http,
        )

    def of_launcher(self) -> dict[str, int]:
        """The ports that genloop itself listens on, by service."""
        ports = {"openai": self.openai_port, "health": self.health_port}
        return {service: port for service, port in ports.items() if port is not None}


def serve(
    model: Annotated[str, Argument(help=flags.MODEL_HELP)] = source.DEFAULT_MODEL,
    triton_flags: Annotated[
        list[str] | None, Argument(metavar="[-- FLAGS]", help="Further flags for tritonserver.")
    ] = None,
    *,
    loading: flags.Loading,
    gpus: flags.Gpus = None,
    replicas: Annotated[int | None, Option(min=1, help="Replicas on the one device.")] = None,
    settings: Settings,
    ports: Ports,
    openai: GatewayFlags,
    openai_model: Annotated[
        list[str] | None,
        Option(help="A model that the gateway offers. Repeatable. Default: generation models."),
    ] = None,
    timeouts: Timeouts,
    triton: flags.Triton,
) -> None:
    """Serve MODEL on Triton until Ctrl-C."""
    triton_flags, openai_model = triton_flags or [], openai_model or []
    if model.startswith("--"):  # MODEL was left out, so the first flag has taken its place.
        model, triton_flags = source.DEFAULT_MODEL, [model, *triton_flags]
    check_triton_flags(triton_flags)
    served = loading.served(model, replace(settings, gpus=flags.replica_gpus(gpus, replicas)))
    installation = Installation.find(triton.tritonserver, triton.backend_directory)
    supervisor = Supervisor(timeouts, progress)
    options = openai.options()
    if ports.openai_port is None:
        openai.check_unused()
        if openai_model:
            raise SetupError("--openai-model is for the gateway, which needs --openai-port.")
    else:
        check_gateway(openai.api_key)
        openai.check_adapters(settings)
    with contextlib.ExitStack() as stack:
        # All ports are taken first, so that a busy one is reported before anything is downloaded.
        endpoints = stack.enter_context(ports.of_triton().reserved())
        listeners = {
            service: stack.enter_context(listen(ports.host, port, f"--{service}-port"))
            for service, port in ports.of_launcher().items()
        }
        if "health" in listeners:
            stack.enter_context(serve_health(listeners["health"], supervisor))
        preparing = prepare(served, installation, triton.log_file, progress, triton_flags)
        deployment = stack.enter_context(preparing).offering(openai_model)
        names, url = openai_model or deployment.models, endpoints.address("grpc")
        if "openai" in listeners:
            if deployment.front_models and not openai_model:
                left_out = ", ".join(deployment.front_models)
                progress(f"The gateway does not offer {left_out}. --openai-model chooses.")
            key, count = openai.api_key, openai.api_server_count
            stack.enter_context(
                run_gateway(
                    listeners["openai"], url, names, key, drain=5, processes=count, options=options
                )
            )
        notice = _notice(model, names, endpoints, listeners)
        supervisor.run(deployment, endpoints, on_ready=lambda: console.print(notice))


def _notice(
    model: str, names: list[str], endpoints: Endpoints, listeners: dict[str, socket.socket]
) -> str:
    at = {name: f"{endpoints.host_of(name)}:{port}" for name, port in endpoints.ports.items()}
    at |= {name: "{}:{}".format(*each.getsockname()) for name, each in listeners.items()}
    lines = {
        "grpc": "gRPC     {}",
        "http": "HTTP     http://{}" + (f"/v2/models/{names[0]}/generate_stream" if names else ""),
        "metrics": "metrics  http://{}/metrics",
        "health": "health   http://{}/ready",
        "openai": "OpenAI   http://{}/v1",
    }
    shown = [line.replace("{}", at[name], 1) for name, line in lines.items() if name in at]
    return "\n  ".join([f"Serving {', '.join(names) or model}", *shown])


def gateway(
    url: Annotated[str, Option(help="The server's gRPC address.")] = DEFAULT_URL,
    name: Annotated[
        list[str] | None, Option(help=f"A model to offer. Repeatable. Default: {DEFAULT_NAME}")
    ] = None,
    host: Host = LOOPBACK,
    port: Port = 8080,
    *,
    openai: GatewayFlags,
    timeouts: Annotated[Timeouts, Only("drain_timeout")],
) -> None:
    """Serve OpenAI's routes in front of a running server, until Ctrl-C."""
    check_address(url)
    check_gateway(openai.api_key)
    with (
        contextlib.suppress(KeyboardInterrupt),
        listen(host, port, "--port") as listener,
        run_gateway(
            listener,
            url,
            name or [DEFAULT_NAME],
            openai.api_key,
            timeouts.drain_timeout,
            processes=openai.api_server_count,
            options=openai.options(),
        ) as thread,
    ):
        console.print(f"Serving {url}\n  OpenAI   http://{host}:{listener.getsockname()[1]}/v1")
        thread.join()
