"""generate, serve and export. Text goes to standard output, and all else to standard error."""

import contextlib
import time
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

from genloop.cli import flags
from genloop.cli.flags import DeviceChoice, DtypeChoice
from genloop.client import Client, Stream
from genloop.errors import UnavailableError
from genloop.limits import DEFAULT_MAX_QUEUE, Limits
from genloop.server import repository, source
from genloop.server.configs import Settings
from genloop.server.endpoints import LOOPBACK, Endpoints
from genloop.server.launch import choose_device, launch
from genloop.wire.options import parse_options
from genloop.wire.vllm import DEFAULT_NAME

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def generate(
    prompt: Annotated[str, Argument(help="The text to continue.")],
    model: Annotated[str, Option(help=flags.MODEL_HELP)] = source.DEFAULT_MODEL,
    max_tokens: Annotated[int, Option(help="The most tokens to make.")] = 48,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.7,
    top_k: Annotated[int, Option(help="Draw among this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, Option(help="Draw among the tokens that hold this share.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    device: flags.Device = DeviceChoice.auto,
    dtype: flags.Dtype = DtypeChoice.auto,
    tritonserver: flags.Tritonserver = None,
    log_file: flags.LogFile = None,
) -> None:
    """Start a server, stream the continuation of PROMPT, and stop the server."""
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": stop,
    }
    parse_options(options)  # A mistake is reported now, and not after a download.
    # One stream needs little cache and few CUDA graphs. A repository keeps its own limits.
    limits = Limits(max_streams=None if repository.is_repository(model) else 1)
    running = launch(
        model,
        settings=Settings(limits=limits),
        endpoints=Endpoints(http=None, metrics=None),
        device=device.kind,
        precision=dtype.precision,
        tritonserver=tritonserver,
        log=log_file,
        progress=_progress,
    )
    with running as (server, names), Client(server.url, model=names[0]) as client:
        _print_stream(prompt, client.stream(prompt, **options))


def serve(
    model: Annotated[str, Argument(help=flags.MODEL_HELP)] = source.DEFAULT_MODEL,
    name: flags.Name = DEFAULT_NAME,
    host: Annotated[str, Option(help="The address to listen on.")] = LOOPBACK,
    http_port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    grpc_port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8001,
    metrics_port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8002,
    device: flags.Device = DeviceChoice.auto,
    dtype: flags.Dtype = DtypeChoice.auto,
    max_context: flags.MaxContext = None,
    max_streams: flags.MaxStreams = None,
    cache_memory: flags.CacheMemory = None,
    max_queue: flags.MaxQueue = DEFAULT_MAX_QUEUE,
    tritonserver: flags.Tritonserver = None,
    log_file: flags.LogFile = None,
) -> None:
    """Serve MODEL on Triton until Ctrl-C."""
    running = launch(
        model,
        settings=flags.settings(name, max_context, max_streams, cache_memory, max_queue),
        endpoints=Endpoints(host=host, grpc=grpc_port, http=http_port, metrics=metrics_port),
        device=device.kind,
        precision=dtype.precision,
        tritonserver=tritonserver,
        log=log_file,
        progress=_progress,
    )
    with running as (server, names):
        with contextlib.suppress(KeyboardInterrupt):
            address = server.endpoints.address
            _console.print(
                f"Serving {', '.join(names)}\n"
                f"  gRPC     {server.url}\n"
                f"  HTTP     http://{address('http')}/v2/models/{names[0]}/generate_stream\n"
                f"  metrics  http://{address('metrics')}/metrics"
            )
            status = server.process.wait()
            raise UnavailableError(f"Triton exited with status {status}. Its log is {server.log}")
        _progress("Stopping Triton")


def export(
    model: Annotated[
        str, Argument(help="A name on the Hugging Face Hub, or a checkpoint's folder.")
    ],
    directory: Annotated[Path, Argument(metavar="DIR", help="The model repository to add to.")],
    name: flags.Name = DEFAULT_NAME,
    device: flags.Device = DeviceChoice.auto,
    dtype: flags.Dtype = DtypeChoice.auto,
    max_context: flags.MaxContext = None,
    max_streams: flags.MaxStreams = None,
    cache_memory: flags.CacheMemory = None,
    max_queue: flags.MaxQueue = DEFAULT_MAX_QUEUE,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier export of the same name.")
    ] = False,
) -> None:
    """Write MODEL into a Triton model repository. Exporting for cuda needs no GPU."""
    settings = flags.settings(name, max_context, max_streams, cache_memory, max_queue)
    kind = device.kind or choose_device(_progress)
    repository.check_precision(kind, dtype.precision)
    repository.check_destination(directory, settings, overwrite)
    _progress(f"Fetching {model}")
    checkpoint = source.fetch(model)
    _progress(f"Exporting for {kind}")
    repository.export_repository(checkpoint, directory, settings, kind, dtype.precision)
    _console.print(f"Wrote {name} and {settings.step_name} to {directory}")


def _progress(message: str) -> None:
    _console.print(message, style="dim")


def _print_stream(prompt: str, stream: Stream) -> None:
    start = time.perf_counter()
    unprinted, tokens = prompt, 0
    try:
        for chunk in stream:
            print(unprinted + chunk.text, end="", flush=True)
            unprinted, tokens = "", tokens + len(chunk.token_ids)
    finally:
        if tokens:
            print(flush=True)
    seconds = time.perf_counter() - start
    _progress(f"{tokens} tokens in {seconds:.2f} s; finish reason: {chunk.finish_reason}")
