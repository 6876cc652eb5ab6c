"""Turns an adapter's folder that is given as the model into a checkpoint."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from genloop.protocol.adapters import CONFIG_FILE
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Target
from genloop.repository import source
from genloop.repository.scratch import scratch_folder

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def local_base(folder: Path) -> Path | None:
    """The folder on this machine that an adapter's config gives as its base, if it gives one."""
    if not source.is_adapter(folder):
        return None
    # A config that cannot be read is refused when the adapter is.
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        name = json.loads((folder / CONFIG_FILE).read_bytes())["base_model_name_or_path"]
        if name and Path(name).expanduser().is_dir():
            return Path(name).expanduser().resolve()
    return None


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
    config = adapter.config
    base = local_base(folder)
    if not base:
        base = _fetch_base(folder, config.base_model_name_or_path, config.revision)
    if source.is_adapter(base):
        raise SetupError(f"The base of the adapter in {folder} is another adapter, {base}.")
    with scratch_folder(scratch_parent) as checkpoint:
        in_fp32 = target.device == "cpu" or target.precision == "fp32"
        write_merged(adapter, BaseModel(base), checkpoint, in_fp32)
        _link_tokenizer(folder, base, checkpoint)
        yield checkpoint


def _fetch_base(folder: Path, name: str, revision: str | None) -> Path:
    try:
        return source.fetch(source.at_revision(name, revision))
    except SetupError as error:
        raise SetupError(
            f"{folder} is an adapter, and its base model cannot be used. {error} Correct "
            f"base_model_name_or_path in its {CONFIG_FILE}, or serve the base model with --lora."
        ) from error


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
