"""How LoRA adapters are named on the command line, in a request and in a step."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta

from genloop.protocol.declaration import Kind, Setting
from genloop.protocol.errors import InvalidRequestError, SetupError

BASE = 0
"""The number of the model without an adapter. Adapters count from 1, in the order of `--lora`."""
INPUT = "adapters"
"""The graph's input with each token's adapter, and the step model's with each span's."""
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"
"""The files in a folder that PEFT has saved."""

SETTING = Setting(
    Kind(
        Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.:/-]{0,99}=.")],
        "a name of ASCII letters, digits and _.:/-, then = and a folder, such as sql=./sql-lora",
        "NAME=DIR",
    ),
    "A LoRA adapter that requests can choose: PEFT's folder, or a name on the hub. Repeatable.",
    has_parameter=False,
    repeated_flag="--lora",
)


def adapter_sources(references: Iterable[str]) -> dict[str, str]:
    """The folder or hub name of each `NAME=DIR`, by name."""
    sources = {}
    for reference in references:
        name, _, source = reference.partition("=")
        if name in sources:
            raise SetupError(f"--lora gives the name {name} twice.")
        sources[name] = source
    return sources


def adapter_number(name: str | None, names: Sequence[str]) -> int:
    """The adapter that a request's `lora_name` chooses among a model's."""
    if not name:
        return BASE
    if name not in names:
        offered = ", ".join(names) or "none; --lora adds them"
        raise InvalidRequestError(
            f"lora_name {reprlib.repr(name)} is no adapter of this model, which has {offered}"
        )
    return names.index(name) + 1
