"""The `front` command."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genloop.cli.console import console
from genloop.repository.front_models import write_front_model


class DialectChoice(enum.StrEnum):
    vllm = "vllm"
    trtllm = "trtllm"


def front(
    directory: Annotated[Path, Argument(metavar="REPOSITORY", help="A model repository.")],
    name: Annotated[str, Argument(help="The new model's name in Triton.")],
    forward_to: Annotated[
        str | None, Option(help="The model that it calls. Default: the one generation model.")
    ] = None,
    dialect: Annotated[
        DialectChoice | None, Option(help="Whose tensors it has. Default: as the model it calls.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace its config.pbtxt. A model.py is always kept.")
    ] = False,
) -> None:
    """Add a model of your own in front of another: a guard, a router or a retrieval step."""
    chosen = dialect.value if dialect else None
    for path in write_front_model(directory, name, forward_to, chosen, overwrite):
        console.print(f"Wrote {path}")
