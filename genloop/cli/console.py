"""Standard error, where all but generated text goes."""

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress(message: str) -> None:
    console.print(message, style="dim")
