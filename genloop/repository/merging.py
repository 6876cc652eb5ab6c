"""Turns an adapter's folder that is given as the model into a checkpoint."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from genloop.protocol.adapters import CONFIG_FILE
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Target
from genloop.repository import source
from genloop.repository.fit import Destination
from genloop.repository.scratch import scratch_folder

if TYPE_CHECKING:
    from genloop.export.lora.config import AdapterConfig

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def base_name(folder: Path) -> str:
    """What an adapter's config calls its base. It is empty if the folder is no adapter."""
    if source.is_adapter(folder):
        # A config that cannot be read is refused when the adapter is.
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            name = json.loads((folder / CONFIG_FILE).read_bytes())["base_model_name_or_path"]
            return name if isinstance(name, str) else ""
    return ""


def local_base(folder: Path) -> Path | None:
    """The folder on this machine that an adapter's config gives as its base, if it gives one."""
    name = base_name(folder)
    with contextlib.suppress(OSError, ValueError):
        if name and Path(name).expanduser().is_dir():
            return Path(name).expanduser().resolve()
    return None


def check_base(folder: Path, destination: Destination) -> None:
    """If `folder` is an adapter, refuse a base that does not suit the destination."""
    if source.is_adapter(folder):
        with source.needs_export_extra():
            from genloop.export.lora.adapter import read_adapter
        source.fetch(_find_base(folder, read_adapter(folder).config), destination=destination)


@contextlib.contextmanager
def merged(folder: Path, scratch_parent: Path, target: Target) -> Iterator[Path]:
    """`folder` itself if it is a checkpoint, and for an adapter a temporary one."""
    if not source.is_adapter(folder):
        yield folder
        return
    with source.needs_export_extra():
        from genloop.export.lora.adapter import read_adapter
        from genloop.export.lora.base import BaseModel
        from genloop.export.lora.merge import write_merged

    adapter = read_adapter(folder)
    base = source.fetch(_find_base(folder, adapter.config))
    if source.is_adapter(base):
        raise SetupError(f"The base of the adapter in {folder} is another adapter, {base}.")
    with scratch_folder(scratch_parent) as checkpoint:
        in_fp32 = target.device == "cpu" or target.precision == "fp32"
        write_merged(adapter, BaseModel(base), checkpoint, in_fp32)
        _link_tokenizer(folder, base, checkpoint)
        yield checkpoint


def _find_base(folder: Path, config: "AdapterConfig") -> str:
    """The base's folder, or its name on the Hub. No weights are downloaded yet."""
    if local := local_base(folder):
        return str(local)
    try:
        name = source.at_revision(config.base_model_name_or_path, config.revision)
        source.fetch(name, weights=False)
    except SetupError as error:
        raise SetupError(
            f"{folder} is an adapter, and its base model cannot be used. {error} Correct "
            f"base_model_name_or_path in its {CONFIG_FILE}, or serve the base model with --lora."
        ) from error
    return name


def _link_tokenizer(adapter: Path, base: Path, checkpoint: Path) -> None:
    """A tokenizer that was saved with the adapter has the tokens and template it was trained on."""
    has_own = any((adapter / name).exists() for name in _VOCABULARIES)
    files = {path.relative_to(base): path for path in source.tokenizer_files(base)}
    if has_own:
        files = {name: path for name, path in files.items() if name.stem == "generation_config"}
    files |= {path.relative_to(adapter): path for path in source.tokenizer_files(adapter)}
    for name, path in files.items():
        if not name.name.startswith("config."):
            (checkpoint / name).parent.mkdir(exist_ok=True)
            (checkpoint / name).symlink_to(path.absolute())
