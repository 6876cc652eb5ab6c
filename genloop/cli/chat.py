"""The `chat` command."""

import contextlib
import re
import sys
from typing import Annotated, Any

from typer import Option

from genloop.cli import flags
from genloop.cli.console import argument_text, console, prepare_streams, progress, visible
from genloop.cli.source import ModelSource
from genloop.client import Client
from genloop.client.inspection import continues_prompts
from genloop.protocol.errors import GenloopError, InvalidRequestError
from genloop.protocol.request import FinishReason

_DEFAULTS: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
_HELP = """\
Ctrl-C stops an answer, and Ctrl-D or /exit leaves. End a line with \\ to go on to another.
/retry answers again, /undo drops the last turn, and /clear starts over."""


def chat(
    system: Annotated[str | None, Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in an answer.")] = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    seed: flags.Seed = None,
    lora_name: flags.LoraName = None,
    *,
    source: ModelSource,
) -> None:
    """Talk with a model in the terminal.

    By default the temperature is 0.7 and top-p is 0.9. An encoder-decoder model has its own.
    """
    prepare_streams()
    system = system and argument_text(system)
    options = flags.given(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        lora_name=source.choose_adapter(lora_name),
    )
    with (
        source.reach(streams=1) as (url, name),
        Client(url, model=name, token_ids=False) as client,
    ):
        if continues_prompts(url, name):
            options = _DEFAULTS | options
        conversation = _Conversation(client, system, options)
        conversation.check()
        progress(_HELP)
        while (line := _read_line()) not in (None, "/exit", "/quit"):
            if line:
                conversation.take(line)


class _Conversation:
    def __init__(self, client: Client, system: str | None, options: dict[str, Any]) -> None:
        self._client = client
        self._options = options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[str, str]] = []

    def check(self) -> None:
        """A model without a template says so now, before the user has typed anything."""
        self._client.chat([*self._opening, {"role": "user", "content": "Hi"}], max_tokens=1)

    def take(self, line: str) -> None:
        if line == "/clear":
            self._turns.clear()
        elif line in ("/undo", "/retry") and not self._turns:
            progress("There is no turn yet.")
        elif line == "/undo":
            self._turns.pop()
        elif line == "/retry":
            self._answer(self._turns[:-1], self._turns[-1][0])
        elif re.fullmatch(r"/\w*", line):
            progress(_HELP)
        else:
            self._answer(self._turns, line)

    def _answer(self, turns: list[tuple[str, str]], question: str) -> None:
        """When the context is full, the oldest turns are left out. An error changes nothing."""
        for dropped in range(len(turns) + 1):
            try:
                answer = self._stream(turns[dropped:], question)
            except GenloopError as error:
                too_long = isinstance(error, InvalidRequestError) and "max_context" in str(error)
                if too_long and dropped < len(turns):
                    continue
                console.print(str(error), style="red")
                return
            if dropped:
                progress(
                    f"The context is full, so the oldest {dropped} of the turns are forgotten."
                )
            self._turns = [*turns[dropped:], (question, answer)]
            return

    def _stream(self, turns: list[tuple[str, str]], question: str) -> str:
        """Show the reply, and return its answer. The reasoning goes to standard error."""
        messages = list(self._opening)
        for asked, answered in turns:
            messages += [{"role": "user", "content": asked}]
            messages += [{"role": "assistant", "content": answered}]
        messages.append({"role": "user", "content": question})
        answer, note = "", None
        is_reasoning = False
        try:
            with self._client.stream_chat(messages, **self._options) as stream:
                for chunk in stream:
                    if chunk.reasoning_content:
                        is_reasoning = True
                        console.print(chunk.reasoning_content, style="dim", end="")
                    if chunk.text and is_reasoning:
                        is_reasoning = False
                        console.line(2)
                    answer += chunk.text
                    print(visible(chunk.text), end="", flush=True)
            if chunk.finish_reason is FinishReason.LENGTH:
                note = "The answer reached the limit on tokens."
        except KeyboardInterrupt as interrupt:
            if interrupt.args:  # Only Ctrl-C stops an answer. Other signals end the program.
                raise
            note = "Stopped."
        finally:
            if is_reasoning:
                console.line()
            if answer:
                print(flush=True)
        if note:
            progress(note)
        return answer


def _read_line() -> str | None:
    """None at the end of the input. Ctrl-C drops what has been typed."""
    on_terminal = sys.stdin.isatty()
    if on_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            lines.append(input(("... " if lines else "\n>>> ") if on_terminal else "").rstrip())
    except EOFError:
        return None
    except KeyboardInterrupt as interrupt:
        if interrupt.args or not on_terminal:
            raise
        return ""
    return "\n".join(line.removesuffix("\\") for line in lines).removeprefix("\ufeff").strip()
