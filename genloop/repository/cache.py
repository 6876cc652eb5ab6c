"""Exports that are kept between runs."""

import fcntl
import hashlib
import inspect
import os
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import msgspec

from genloop import __version__
from genloop.protocol import manifest
from genloop.protocol.manifest import Target
from genloop.protocol.settings import Settings
from genloop.repository import configs, exports, layout, merging, source
from genloop.repository.fit import Destination
from genloop.repository.scratch import flush, scratch_folder

Progress = exports.Progress

_SIZES_FILE = "sizes.json"
"""The size of each of an export's files when it was written, by which damage is noticed."""
_CHECKPOINT_FILES = ("*", "additional_chat_templates/*", "**/*.safetensors*")
"""What the exporter may read. An index can name shards that are in subfolders."""
_EXPORTER_LIBRARIES = ("onnx-ir", "tokenizers", "transformers")
"""These read the checkpoint's config, and write the graph and the tokenizer."""


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "genloop")
    return Path(os.environ.get("GENLOOP_CACHE") or default).expanduser().absolute()


def exports_folder() -> Path:
    return cache_folder() / "exports"


def cached_export(
    model: str,
    target: Target,
    progress: Progress = lambda _: None,
    memory: int | None = None,
    served_with: Settings = Settings(),
) -> Path:
    """A repository for `model` under the default settings. A hit uses no network.

    Weights that would take more than `memory` bytes are not exported, and nor are those of a
    model that could not be `served_with` those settings.
    """
    local = source.find_local(model)
    if local:
        export = _place(local, target)
        if not _damaged_file(export):
            return export
    progress(f"Fetching {model}")
    destination = Destination(target, exports_folder(), room_remedy(), memory, served_with)
    checkpoint = source.fetch(model, destination=destination)
    merging.check_base(checkpoint, destination)
    export = _place(checkpoint, target)

    def write(folder: Path) -> None:
        progress(f"Exporting for {target.device} to {export}")
        exports.write_models(checkpoint, folder, Settings(), target, progress)

    keep(export, write, progress)
    return export


def keep(export: Path, write: Callable[[Path], None], progress: Progress) -> None:
    """Unless `export` is there and whole, make it of what `write` puts in an empty folder."""
    if not _damaged_file(export):
        return
    with (
        scratch_folder(export.parent, room_remedy()) as scratch,
        export.with_suffix(".lock").open("w") as lock,
    ):
        # A second process waits here for the first, and then finds the export whole.
        fcntl.flock(lock, fcntl.LOCK_EX)
        damaged = _damaged_file(export)
        if not damaged:
            return
        if export.exists():
            progress(f"{damaged} is missing or damaged, so the cached export is made again")
            shutil.rmtree(export)
        write(scratch)
        _record_sizes(scratch)
        flush(scratch)
        scratch.rename(export)


def room_remedy() -> str:
    return (
        f"Make room there, or set GENLOOP_CACHE to a folder on another disk. {cache_folder()} "
        "can be deleted whenever no server is running."
    )


def _record_sizes(export: Path) -> None:
    files = filter(Path.is_file, export.rglob("*"))
    sizes = {str(path.relative_to(export)): path.stat().st_size for path in files}
    (export / _SIZES_FILE).write_bytes(msgspec.json.encode(sizes))


def _damaged_file(export: Path) -> Path | None:
    """A file that is missing or has changed in size. None means that the export is whole."""
    try:
        sizes = msgspec.json.decode((export / _SIZES_FILE).read_bytes(), type=dict[str, int])
    except (FileNotFoundError, msgspec.DecodeError):
        return export / _SIZES_FILE
    for name, size in sizes.items():
        path = export / name
        if not path.is_file() or path.stat().st_size != size:
            return path
    return None


def _place(checkpoint: Path, target: Target) -> Path:
    """Where its export belongs. A change to the checkpoint or the exporter gives another place.

    A snapshot from the hub has its commit in its path, so each revision has its own.
    """
    folders = filter(None, (checkpoint, merging.local_base(checkpoint)))
    return place_for([(str(folder), file_identities(folder)) for folder in folders], target)


def file_identities(folder: Path) -> list[tuple[str, int, int]]:
    """The name, size and time of each file that the exporter may read."""
    paths = {path for pattern in _CHECKPOINT_FILES for path in folder.glob(pattern)}
    stats = {str(path): path.stat() for path in sorted(paths) if path.is_file()}
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]


def place_for(origin: object, target: Target) -> Path:
    """Where an export belongs. `origin` is plain data that changes whenever its input does."""
    identity = (origin, target, _exporter_identity())
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
    return exports_folder() / f"{target.device}-{digest}"


def source_digests(paths: list[Path]) -> list[str]:
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]


def _exporter_identity() -> list[str]:
    """The exporter's source counts too, because in a clone it changes while the version stays."""
    # The export package is read and not imported, since a warm start has no need of transformers.
    sources = sorted((Path(__file__).parents[1] / "export").rglob("*.py"))
    sources += [
        Path(inspect.getfile(module)) for module in (configs, exports, layout, manifest, merging)
    ]
    with source.needs_export_extra():
        versions = [metadata.version(name) for name in _EXPORTER_LIBRARIES]
    return [__version__, *versions, *source_digests(sources)]
