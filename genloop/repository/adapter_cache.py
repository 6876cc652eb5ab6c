"""Cached exports with adapters. They share the base model's weights, which are exported once."""

import os
import shutil
from pathlib import Path

from genloop.protocol.manifest import WEIGHTS_FILE, Target
from genloop.protocol.settings import Settings
from genloop.repository import cache, source
from genloop.repository.adapters import add_adapters, read_adapters, warn_of_other_bases
from genloop.repository.layout import VERSION


def with_adapters(
    export: Path,
    settings: Settings,
    target: Target,
    checkpoint: Path | None = None,
    progress: cache.Progress = lambda _: None,
) -> Path:
    """The cached `export` of `checkpoint`, or another like it that has the settings' adapters."""
    adapters = read_adapters(settings)
    if not adapters:
        return export
    if checkpoint:
        warn_of_other_bases(adapters, checkpoint)
    if checkpoint and source.is_adapter(checkpoint):
        checkpoint = None  # Its merged weights were not kept.
    files = [(name, cache.file_identities(each.folder)) for name, each in adapters.items()]
    adapted = cache.place_for((export.name, files), target)

    def write(folder: Path) -> None:
        progress(f"Adding the adapters {', '.join(adapters)}")
        for model in filter(Path.is_dir, export.iterdir()):
            shutil.copytree(model, folder / model.name, copy_function=_copy_or_share)
        add_adapters(folder / Settings().step_name / VERSION, adapters, checkpoint)

    cache.keep(adapted, write, progress)
    return adapted


def _copy_or_share(source: str, destination: str) -> None:
    if Path(source).name == WEIGHTS_FILE:
        # ONNX Runtime refuses a symbolic link that leads out of the graph's folder.
        os.link(source, destination)
    else:
        shutil.copyfile(source, destination)
