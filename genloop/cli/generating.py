"""The `generate` command."""

import asyncio
import codecs
import contextlib
import json
import re
import sys
import time
from pathlib import Path
from typing import Annotated, Any, TextIO

from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Exit, Option

from genloop.cli import flags
from genloop.cli.console import argument_text, console, prepare_streams, progress, visible
from genloop.cli.source import ModelSource
from genloop.client import AsyncClient, Client, Stream
from genloop.client.batch import run_lines
from genloop.client.prompts import STANDARD_INPUT, Line, read_prompts, read_text
from genloop.dialects.options import parse_options
from genloop.protocol.errors import SetupError

_SMALL_BATCH = 16
# `json.dumps` escapes neither these controls, which a terminal obeys, nor half of a surrogate
# pair, which an id may hold and UTF-8 cannot encode.
_LEFT_UNESCAPED = re.compile(r"[\x7f-\x9f\ud800-\udfff]")


def generate(
    prompt: Annotated[
        str | None,
        Argument(help="The text to continue, or - to take all of standard input as that text."),
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(help="A text or JSON Lines file, with a prompt a line. Default: standard input."),
    ] = None,
    output: Annotated[Path | None, Option(help="Where the results of many prompts go.")] = None,
    concurrency: Annotated[int, Option(min=1, help="How many prompts are sent at once.")] = 64,
    max_tokens: Annotated[int, Option(help="The most tokens to make.")] = 48,
    temperature: flags.Temperature = 0.7,
    top_k: flags.TopK = 0,
    top_p: flags.TopP = 1.0,
    seed: flags.Seed = None,
    lora_name: flags.LoraName = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    schema: Annotated[
        Path | None, Option(help="A JSON Schema file, which the output must satisfy.")
    ] = None,
    *,
    source: ModelSource,
) -> None:
    """Stream the continuation of PROMPT, or run many prompts and write JSON Lines in order."""
    prepare_streams()
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "lora_name": source.choose_adapter(lora_name),
        "stop": stop and [argument_text(text) for text in stop],
        "structured_outputs": schema and {"json": read_text(schema)},
    }
    parse_options(options)  # A mistake is reported now, and not after a download.
    if prompt is not None:
        if prompts or output:
            raise SetupError("--prompts and --output are for many prompts. Leave out PROMPT.")
        if prompt == "-":
            text = read_text(STANDARD_INPUT).removesuffix("\n")
        else:
            text = argument_text(prompt)
        with (
            source.reach(streams=1) as (url, name),
            Client(url, model=name, token_ids=False) as client,
        ):
            _print_stream(text, client.stream(text, **options))
        return

    if not prompts and sys.stdin.isatty():
        raise SetupError("Give a prompt, or --prompts FILE, or pipe prompts in.")
    lines = read_prompts(prompts or STANDARD_INPUT)
    if output:
        flags.check_writable(output)
        if output.is_file() and output.stat().st_size:
            raise SetupError(f"{output} exists. Remove it, or choose another --output.")
    streams = _SMALL_BATCH if len(lines) <= _SMALL_BATCH else None
    with (
        source.reach(streams) as (url, name),
        output.open("w", encoding="utf-8")
        if output
        else contextlib.nullcontext(sys.stdout) as file,
    ):
        asker = AsyncClient(url, model=name, token_ids=False)
        failures = asyncio.run(_write_results(asker, lines, options, concurrency, file))
    raise Exit(int(failures > 0))


async def _write_results(
    client: AsyncClient, lines: list[Line], options: dict[str, Any], concurrency: int, file: TextIO
) -> int:
    failures, columns = 0, (*Progress.get_default_columns(), MofNCompleteColumn())
    # Results that go to the same terminal are themselves the progress.
    hidden = file.isatty() or not console.is_terminal
    with Progress(*columns, console=console, disable=hidden, redirect_stdout=False) as bar:
        task = bar.add_task("Generating", total=len(lines))
        records = run_lines(client, lines, options, concurrency, lambda: bar.advance(task))
        async with client:
            async for record in records:
                print(_json_line(record, file.encoding), file=file, flush=True)
                if "error" in record:
                    failures += 1
                    console.print(f"Line {record['line']}: {record['error']}", style="yellow")
    progress(f"{len(lines) - failures} of {len(lines)} prompts answered")
    return failures


def _json_line(record: dict[str, Any], encoding: str) -> str:
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    line = json.dumps(record, ensure_ascii=not is_utf8)
    return _LEFT_UNESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", line)


def _print_stream(prompt: str, stream: Stream) -> None:
    start = time.perf_counter()
    unprinted, tokens = prompt, 0
    # A file or a pipe gets exactly what the model wrote.
    shown = visible if sys.stdout.isatty() else str
    try:
        for chunk in stream:
            print(shown(unprinted + chunk.text), end="", flush=True)
            unprinted, tokens = "", tokens + chunk.num_output_tokens
    finally:
        if tokens:
            print(flush=True)
    seconds = time.perf_counter() - start
    progress(f"{tokens} tokens in {seconds:.2f} s; finish reason: {chunk.finish_reason}")
