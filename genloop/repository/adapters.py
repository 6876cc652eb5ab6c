"""Fetches the adapters that `--lora` names, and adds them to an exported graph."""

import logging
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from genloop.protocol.adapters import CONFIG_FILE, adapter_sources
from genloop.protocol.errors import SetupError
from genloop.protocol.settings import Settings
from genloop.repository import source
from genloop.repository.merging import base_name
from genloop.repository.scratch import is_scratch_folder

if TYPE_CHECKING:
    from genloop.export.lora.adapter import Adapter

log = logging.getLogger(__name__)


def read_adapters(settings: Settings) -> dict[str, "Adapter"]:
    """By name. This refuses whatever can be refused without the base model."""
    adapters = {}
    for name, place in adapter_sources(settings.lora).items():
        with source.needs_export_extra():
            from genloop.export.lora.adapter import read_adapter
        folder = source.fetch_adapter(place)
        if not (folder / CONFIG_FILE).is_file():
            inner = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG_FILE}"))
            hint = f" Its folders {', '.join(inner)} have one." if inner else ""
            raise SetupError(f"--lora {name}: {place} has no {CONFIG_FILE}.{hint}")
        adapters[name] = read_adapter(folder)
        adapters[name].check_is_plain_lora()
    return adapters


def add_adapters(step: Path, adapters: dict[str, "Adapter"], checkpoint: Path | None) -> None:
    """`step` holds the graph, and `checkpoint` what it was exported from."""
    if adapters:
        with source.needs_export_extra():
            from genloop.export.lora import graph
        graph.add_adapters(step, adapters, checkpoint)


def warn_of_other_bases(adapters: dict[str, "Adapter"], checkpoint: Path) -> None:
    """Shapes cannot tell a model from its own fine-tunes, and only the names hint at that."""
    if is_scratch_folder(checkpoint):
        return  # It holds an ONNX file's weights, and has no name to go by.
    own_names = f"{checkpoint} {base_name(checkpoint)}".lower()
    for name, adapter in adapters.items():
        base = adapter.config.base_model_name_or_path
        if PurePath(base).name.lower() not in own_names:
            log.warning(
                "The adapter %s was trained on %a. If that is not this model, its answers will "
                "be poor.",
                name,
                base,
            )
