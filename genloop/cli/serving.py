"""The commands that start a server."""

import contextlib
from typing import Annotated

from typer import Argument, Option

from genloop.cli import flags
from genloop.cli.console import console, progress
from genloop.cli.flags import DeviceChoice, DialectChoice, DtypeChoice, QuantizeChoice
from genloop.client.exchange import DEFAULT_URL
from genloop.errors import UnavailableError
from genloop.gateway.hosting import check_gateway, run_gateway
from genloop.limits import DEFAULT_MAX_QUEUE
from genloop.server import source
from genloop.server.endpoints import LOOPBACK, Endpoints, listen
from genloop.server.installation import Installation
from genloop.server.launch import launch
from genloop.wire.dialects import DEFAULT_NAME

Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")]
ApiKey = Annotated[
    str | None, Option(envvar="GENLOOP_API_KEY", help="The gateway's clients must give this key.")
]


def serve(
    model: Annotated[str, Argument(help=flags.MODEL_HELP)] = source.DEFAULT_MODEL,
    name: flags.Name = DEFAULT_NAME,
    dialect: flags.Dialect = DialectChoice.vllm,
    host: Host = LOOPBACK,
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    openai_port: Annotated[
        int | None, Option(min=0, max=65535, help="Also serve OpenAI's routes, on this port.")
    ] = None,
    api_key: ApiKey = None,
    device: flags.Device = DeviceChoice.auto,
    dtype: flags.Dtype = DtypeChoice.auto,
    quantize: flags.Quantize = QuantizeChoice.none,
    in_process: flags.InProcess = False,
    max_context: flags.MaxContext = None,
    max_streams: flags.MaxStreams = None,
    cache_memory: flags.CacheMemory = None,
    max_queue: flags.MaxQueue = DEFAULT_MAX_QUEUE,
    prefix_cache: flags.PrefixCache = True,
    profile: flags.Profile = False,
    tokenizer: flags.Tokenizer = None,
    override: flags.Override = None,
    tritonserver: flags.Tritonserver = None,
    log_file: flags.LogFile = None,
) -> None:
    """Serve MODEL on Triton until Ctrl-C."""
    served = flags.served(
        *(model, device, dtype, quantize, tokenizer, override),
        name=name,
        dialect=dialect.value,
        limits=flags.limits(max_context, max_streams, cache_memory),
        max_queue=max_queue,
        in_process=in_process,
        prefix_cache=prefix_cache,
        profile=profile,
    )
    endpoints = Endpoints(host=host, grpc=grpc_port, http=http_port, metrics=metrics_port)
    installation = Installation.find(tritonserver)
    with contextlib.ExitStack() as stack:
        if openai_port is not None:
            check_gateway(api_key)
            listener = stack.enter_context(listen(host, openai_port, "--openai-port"))
        running = launch(served, installation, endpoints, log_file, progress)
        server, names = stack.enter_context(running)
        with contextlib.suppress(KeyboardInterrupt):
            route = f"/v2/models/{names[0]}/generate_stream" if names else ""
            address = server.endpoints.address
            console.print(
                f"Serving {', '.join(names) or model}\n"
                f"  gRPC     {server.url}\n"
                f"  HTTP     http://{address('http')}{route}\n"
                f"  metrics  http://{address('metrics')}/metrics"
            )
            if openai_port is not None:
                stack.enter_context(run_gateway(listener, server.url, names, api_key, 1))
                console.print(f"  OpenAI   http://{host}:{listener.getsockname()[1]}/v1")
            status = server.process.wait()
            raise UnavailableError(f"Triton exited with status {status}. Its log is {server.log}")
        progress("Stopping Triton")


def gateway(
    url: Annotated[str, Option(help="The server's gRPC address.")] = DEFAULT_URL,
    name: Annotated[
        list[str] | None, Option(help=f"A model to offer. Repeatable. Default: {DEFAULT_NAME}")
    ] = None,
    host: Host = LOOPBACK,
    port: Port = 8080,
    api_key: ApiKey = None,
) -> None:
    """Serve OpenAI's routes in front of a running server, until Ctrl-C."""
    check_gateway(api_key)
    with (
        contextlib.suppress(KeyboardInterrupt),
        listen(host, port, "--port") as listener,
        run_gateway(listener, url, name or [DEFAULT_NAME], api_key, 30) as thread,
    ):
        console.print(f"Serving {url}\n  OpenAI   http://{host}:{listener.getsockname()[1]}/v1")
        thread.join()
