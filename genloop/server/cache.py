"""Exports that are kept between runs."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from genloop import __version__
from genloop.manifest import FORMAT_VERSION, Target
from genloop.server import source
from genloop.server.configs import Settings
from genloop.server.repository import write_models

Progress = Callable[[str], None]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "genloop")
    return Path(os.environ.get("GENLOOP_CACHE") or default).expanduser().absolute()


def cached_export(model: str, target: Target, progress: Progress = lambda _: None) -> Path:
    """A repository for `model` under the default settings. A hit uses no network."""
    local = source.find_local(model)
    if local and (export := _place(local, target)).exists():
        return export
    progress(f"Fetching {model}")
    checkpoint = source.fetch(model)
    export = _place(checkpoint, target)
    export.parent.mkdir(parents=True, exist_ok=True)
    progress(f"Exporting for {target.device} to {export}")
    # An export gets its name in one rename, when it is whole. The lock makes a second process
    # wait for the first, and proves that a partial export found here has been abandoned.
    partial = export.with_suffix(".partial")
    with export.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not export.exists():
            shutil.rmtree(partial, ignore_errors=True)
            try:
                write_models(checkpoint, partial, Settings(), target)
                _flush(partial)
                partial.rename(export)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return export


def _flush(folder: Path) -> None:
    """Otherwise a power cut could keep the rename and lose the weights."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _place(checkpoint: Path, target: Target) -> Path:
    """Where its export belongs. Any change to the checkpoint's files gives another place."""
    stats = {path.name: path.stat() for path in sorted(checkpoint.iterdir()) if path.is_file()}
    files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    identity = (str(checkpoint), files, target, __version__, FORMAT_VERSION)
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
    return cache_folder() / "exports" / f"{target.device}-{digest}"
