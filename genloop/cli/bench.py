"""The `bench` command."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Exit, Option

from genloop.bench import display
from genloop.bench.load import Load
from genloop.bench.openai_target import OpenAITarget
from genloop.bench.session import Bench
from genloop.bench.summary import Objectives, Summary
from genloop.bench.target import Target
from genloop.bench.workload import Lengths, Workload
from genloop.cli import flags
from genloop.cli.console import TextConsole, argument_text, console, prepare_streams, progress
from genloop.client.exchange import DEFAULT_URL, is_http
from genloop.client.prompts import Line, read_prompts
from genloop.dialects.registry import DEFAULT_NAME
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import parse_count

_DEFAULT_CONCURRENCY = "1,4,16"
_POISSON_SECONDS = 10

Counts = Annotated[str, Option(metavar="N|N-M", help="A count, or a range to draw from.")]
Limit = Annotated[float, Option(metavar="MS", min=0, help="For goodput.", show_default=False)]


def bench(
    url: Annotated[
        str, Option(help="Triton's gRPC address, or an OpenAI base URL: http://HOST:PORT/v1")
    ] = DEFAULT_URL,
    name: Annotated[
        str | None,
        Option(help=f"The model. Default: {DEFAULT_NAME}, or an OpenAI server's only model."),
    ] = None,
    concurrency: Annotated[
        str | None,
        Option(metavar="N,...", help=f"Streams at once. Default: {_DEFAULT_CONCURRENCY}"),
    ] = None,
    rate: Annotated[
        str | None, Option(metavar="R,...", help="Poisson arrivals, in requests a second.")
    ] = None,
    requests: Annotated[
        int | None, Option(min=1, help="At each level. Default: 4 a stream, or 10 s of arrivals.")
    ] = None,
    tokens_in: Counts = "128",
    tokens_out: Counts = "128",
    shared_prefix: Annotated[int, Option(min=0, help="Tokens put before every prompt.")] = 0,
    prompts: Annotated[
        Path | None, Option(help="A text or JSON Lines file, in place of random prompts.")
    ] = None,
    option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A sampling option. Repeatable.")
    ] = None,
    token_ids: Annotated[bool, Option("--token-ids", help="Ask for ids beside the text.")] = False,
    warm_up: Annotated[int, Option(min=0, help="Requests sent first, and not counted.")] = 4,
    ttft_limit: Limit = math.inf,
    tpot_limit: Limit = math.inf,
    processes: Annotated[
        int | None, Option(min=1, help="That send. Default: half of the cores, up to 8.")
    ] = None,
    timeout: Annotated[float, Option(min=0, help="Seconds after which a request fails.")] = 600,
    seed: Annotated[int | None, Option(help="Repeats the prompts, which may be cached.")] = None,
    json_file: Annotated[Path | None, Option("--json", help="Write the figures here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw latency against throughput here.")] = None,
) -> None:
    """Measure a running server's latency and throughput."""
    prepare_streams()
    streams = _items(concurrency or ("" if rate else _DEFAULT_CONCURRENCY))
    levels = [parse_count("--concurrency", text) for text in streams]
    rates = [_rate(text) for text in _items(rate or "")]
    if prompts and (shared_prefix or tokens_in != "128"):
        raise SetupError("--tokens-in and --shared-prefix are for random prompts, not --prompts.")
    workload = Workload(
        tokens_in=Lengths.parse("--tokens-in", tokens_in),
        tokens_out=Lengths.parse("--tokens-out", tokens_out),
        shared_prefix=shared_prefix,
        lines=_good_lines(prompts) if prompts else (),
        options=dict(map(_option, option or [])),
    )
    for path in filter(None, (json_file, plot)):
        flags.check_writable(path)
    if plot:
        display.check_plot(plot)
    target = _target(url, name, token_ids)
    summaries = []
    processes = processes or min(8, max(1, len(os.sched_getaffinity(0)) // 2))
    try:
        with Load(url, processes, timeout) as load:
            session = Bench(target, load, workload, Objectives(ttft_limit, tpot_limit), seed)
            if warm_up:
                progress("Warming up")
                session.at_concurrency(warm_up, warm_up)
            for level in levels:
                progress(f"{level} at once")
                summaries.append(session.at_concurrency(level, requests or 4 * level))
            for each in rates:
                progress(f"{each:g} a second")
                count = requests or math.ceil(_POISSON_SECONDS * each)
                summaries.append(session.at_rate(each, count))
    finally:
        if summaries:  # The levels that were finished outlast a Ctrl-C or a lost server.
            _report(summaries, f"{target.name} at {url}", json_file, plot)
    raise Exit(int(any(summary.errors for summary in summaries)))


def _target(url: str, name: str | None, token_ids: bool) -> Target | OpenAITarget:
    if not is_http(url):
        return Target(url, name or DEFAULT_NAME, token_ids)
    if token_ids:
        raise SetupError("--token-ids is for Triton's gRPC address, not for OpenAI's routes.")
    return OpenAITarget(url, name, os.environ.get("GENLOOP_API_KEY"))


def _report(
    summaries: list[Summary], title: str, json_file: Path | None, plot: Path | None
) -> None:
    for table in display.tables(summaries):
        TextConsole().print(table)
    for summary in summaries:
        for warning in display.warnings(summary):
            console.print(warning, style="yellow")
    if json_file:
        json_file.write_bytes(msgspec.json.format(msgspec.json.encode(summaries)) + b"\n")
    if plot:
        curves = {
            "streams at once": [summary for summary in summaries if summary.concurrency],
            "requests a second": [summary for summary in summaries if summary.rate],
        }
        display.plot({name: curve for name, curve in curves.items() if curve}, title, plot)


def _good_lines(path: Path) -> list[Line]:
    lines = read_prompts(path)
    for line in lines:
        if line.fault:
            console.print(f"Line {line.number} is left out: {line.fault}", style="yellow")
    if not (good := [line for line in lines if not line.fault]):
        raise SetupError(f"No line of {path} can be used.")
    return good


def _items(text: str) -> list[str]:
    return text.split(",") if text else []


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise SetupError(f"--rate must be a number above 0, not {text!r}")


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = argument_text(text).partition("=")
    if not equals:
        raise SetupError(f"--option must be KEY=VALUE, not {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
