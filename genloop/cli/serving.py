"""The commands that start a server."""

import contextlib
import time
from typing import Annotated, Any

from typer import Argument, Option

from genloop.cli import flags
from genloop.cli.console import console, progress
from genloop.cli.flags import DeviceChoice, DtypeChoice, QuantizeChoice
from genloop.client import Client, Stream
from genloop.errors import SetupError, UnavailableError
from genloop.limits import DEFAULT_MAX_QUEUE, Limits
from genloop.server import repository, source
from genloop.server.configs import Settings
from genloop.server.endpoints import LOOPBACK, Endpoints
from genloop.server.installation import Installation
from genloop.server.launch import Served, launch
from genloop.steps.convention import Overrides
from genloop.wire.options import parse_options
from genloop.wire.vllm import DEFAULT_NAME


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
    quantize: flags.Quantize = QuantizeChoice.none,
    in_process: flags.InProcess = False,
    tokenizer: flags.Tokenizer = None,
    override: flags.Override = None,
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
    overrides = Overrides.parse(override or [])
    settings = Settings(limits=limits, in_process=in_process)
    served = Served(
        model, settings, device.kind, dtype.precision, tokenizer, overrides, quantize.quantization
    )
    installation, endpoints = Installation.find(tritonserver), Endpoints(http=None, metrics=None)
    with launch(served, installation, endpoints, log_file, progress) as (server, names):
        if not names:
            raise SetupError(f"{model} has no generation model. Add one with export or attach.")
        with Client(server.url, model=names[0]) as client:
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
    switches = {"in_process": in_process, "prefix_cache": prefix_cache, "profile": profile}
    settings = flags.settings(name, max_context, max_streams, cache_memory, max_queue, **switches)
    overrides = Overrides.parse(override or [])
    served = Served(
        model, settings, device.kind, dtype.precision, tokenizer, overrides, quantize.quantization
    )
    endpoints = Endpoints(host=host, grpc=grpc_port, http=http_port, metrics=metrics_port)
    installation = Installation.find(tritonserver)
    with launch(served, installation, endpoints, log_file, progress) as (server, names):
        with contextlib.suppress(KeyboardInterrupt):
            route = f"/v2/models/{names[0]}/generate_stream" if names else ""
            address = server.endpoints.address
            console.print(
                f"Serving {', '.join(names) or model}\n"
                f"  gRPC     {server.url}\n"
                f"  HTTP     http://{address('http')}{route}\n"
                f"  metrics  http://{address('metrics')}/metrics"
            )
            status = server.process.wait()
            raise UnavailableError(f"Triton exited with status {status}. Its log is {server.log}")
        progress("Stopping Triton")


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
    progress(f"{tokens} tokens in {seconds:.2f} s; finish reason: {chunk.finish_reason}")
