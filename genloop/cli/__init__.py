"""The `genloop` command."""

import signal
import sys
from typing import Annotated

import typer

from genloop import __version__
from genloop.cli import (
    bench,
    chat,
    deploy,
    doctor,
    front,
    generating,
    serving,
    transcribing,
    writing,
)
from genloop.cli.console import prepare_streams, visible
from genloop.cli.groups import with_groups
from genloop.protocol.errors import GenloopError, lacks_audio

app = typer.Typer(
    help="Streaming text generation on NVIDIA Triton Inference Server.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    generating.generate,
    chat.chat,
    transcribing.transcribe,
    serving.serve,
    serving.gateway,
    writing.export,
    writing.attach,
    front.front,
    deploy.deploy,
    bench.bench,
    doctor.doctor,
):
    app.command()(with_groups(command))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"genloop {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    prepare_streams()
    # No command needs torch, which transformers spends many seconds importing if it is installed.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    # These unwind as Ctrl-C does, which stops the server and removes partial files.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup has set it to be ignored.
            signal.signal(number, _interrupt)
    try:
        app(prog_name="genloop")
    except (GenloopError, OSError) as error:
        message = " ".join(str(error).split())
        if isinstance(error, GenloopError) and lacks_audio(error):
            message += ". Give it a recording with `genloop transcribe FILE`."
        sys.exit(f"genloop: {visible(message)}")


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)  # The number tells it from a Ctrl-C.
