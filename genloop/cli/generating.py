"""The `generate` command."""

import asyncio
import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated, Any, TextIO

from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Exit, Option

from genloop.cli import flags
from genloop.cli.console import argument_text, console, json_line, prepare_streams, progress, show
from genloop.cli.source import ModelSource
from genloop.client import AsyncClient, Client, Stream
from genloop.client.batch import run_lines
from genloop.client.inspection import continues_prompts
from genloop.client.prompts import STANDARD_INPUT, Line, read_prompts, read_text
from genloop.protocol.errors import SetupError

_DEFAULTS: dict[str, Any] = {"max_tokens": 48, "temperature": 0.7}
_SMALL_BATCH = 16


def generate(
    prompt: Annotated[
        str | None,
        Argument(help="The prompt, or - to take all of standard input as the prompt."),
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(help="A text or JSON Lines file, with a prompt a line. Default: standard input."),
    ] = None,
    output: Annotated[Path | None, Option(help="Where the results of many prompts go.")] = None,
    concurrency: Annotated[int, Option(min=1, help="How many prompts are sent at once.")] = 64,
    max_tokens: Annotated[int | None, Option(help="The most tokens to make.")] = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    num_beams: flags.NumBeams = None,
    seed: flags.Seed = None,
    lora_name: flags.LoraName = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    schema: Annotated[
        Path | None, Option(help="A JSON Schema file, which the output must satisfy.")
    ] = None,
    *,
    source: ModelSource,
) -> None:
    """Stream the output for PROMPT, or run many prompts and write JSON Lines in order.

    By default it makes 48 tokens at temperature 0.7. An encoder-decoder model has its own defaults.
    """
    prepare_streams()
    options = flags.given(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        num_beams=num_beams,
        seed=seed,
        lora_name=source.choose_adapter(lora_name),
        stop=stop and [argument_text(text) for text in stop],
        structured_outputs=schema and {"json": read_text(schema)},
    )
    if prompt is not None:
        if prompts or output:
            raise SetupError("--prompts and --output are for many prompts. Leave out PROMPT.")
        if prompt == "-":
            text = read_text(STANDARD_INPUT).removesuffix("\n")
        else:
            text = argument_text(prompt)
        with (
            source.reach(streams=1, beams=num_beams) as (url, name),
            Client(url, model=name, token_ids=False) as client,
        ):
            if continues_prompts(url, name):
                _print_stream(text, client.stream(text, **_DEFAULTS | options))
            else:
                _print_stream("", client.stream(text, **options))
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
        source.reach(streams, num_beams) as (url, name),
        output.open("w", encoding="utf-8")
        if output
        else contextlib.nullcontext(sys.stdout) as file,
    ):
        if continues_prompts(url, name):
            options = _DEFAULTS | options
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
                print(json_line(record, file.encoding), file=file, flush=True)
                if "error" in record:
                    failures += 1
                    console.print(f"Line {record['line']}: {record['error']}", style="yellow")
    progress(f"{len(lines) - failures} of {len(lines)} prompts answered")
    return failures


def _print_stream(prompt: str, stream: Stream) -> None:
    start = time.perf_counter()
    unprinted, tokens = prompt, 0
    try:
        for chunk in stream:
            show(unprinted + chunk.text)
            unprinted, tokens = "", tokens + chunk.num_output_tokens
    finally:
        if tokens:
            print(flush=True)
    seconds = time.perf_counter() - start
    progress(f"{tokens} tokens in {seconds:.2f} s; finish reason: {chunk.finish_reason}")
