"""Writes into a folder that other processes may share, and leaves nothing half-written there.

Work in progress has a hidden name, and its process holds a lock on it. The kernel releases that
lock however the process ends, so whatever is not locked has been abandoned.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from genloop.protocol.errors import SetupError
from genloop.repository.janitor import Janitor

_PREFIX = ".genloop-export-"
_LOCK_FILE = "lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_TRIAL_BYTES = 1 << 20
_REMEDY = "Make room there, or write to another disk."


@contextlib.contextmanager
def scratch_folder(parent: Path, remedy: str = _REMEDY) -> Iterator[Path]:
    """An empty folder inside `parent`, from which finished files can be renamed into place.

    `remedy` is what to advise if the disk fills up.
    """
    parent.mkdir(parents=True, exist_ok=True)
    with _temporary_path(parent, remedy) as path, contextlib.ExitStack() as held:
        with _taking_turns(parent):
            _remove_abandoned(parent)
            (path / "files").mkdir(parents=True)
            _lock(held.enter_context((path / _LOCK_FILE).open("w")).fileno())
        yield path / "files"


def is_scratch_folder(folder: Path) -> bool:
    return folder.parent.name.startswith(_PREFIX)


@contextlib.contextmanager
def reserved(parent: Path, names: Collection[str]) -> Iterator[None]:
    """Reserve these names in `parent`. A process that wants one of them meanwhile is refused."""
    with _temporary_path(parent, _REMEDY) as path, contextlib.ExitStack() as held:
        with _taking_turns(parent):
            _remove_abandoned(parent)
            taken = _reserved_names(parent)
            for name in names:
                if name in taken:
                    raise SetupError(
                        f"Another genloop is writing {parent / name} right now. "
                        "Wait for it to end, or choose another name."
                    )
            path.write_text("\n".join(names))
            _lock(held.enter_context(path.open("a")).fileno())
        yield


def flush(folder: Path) -> None:
    """Write its files to the disk. Otherwise a power cut could keep a rename and lose the data."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


@contextlib.contextmanager
def _temporary_path(parent: Path, remedy: str) -> Iterator[Path]:
    """A new name. What is made under it is removed at the end, even if this process is killed."""
    path = parent.absolute() / f"{_PREFIX}{secrets.token_hex(8)}"
    with Janitor(path):
        try:
            yield path
        except Exception as error:
            # This is checked before the clean-up, which makes room again and so hides the cause.
            if not isinstance(error, SetupError) and _was_for_lack_of_room(error, parent):
                raise SetupError(
                    f"The disk that holds {parent} is full, or its quota is used up. {remedy}"
                ) from error
            raise
        finally:
            _remove(path)


@contextlib.contextmanager
def _taking_turns(parent: Path) -> Iterator[None]:
    """Keeps other processes from seeing a path that has been made and is not yet locked."""
    descriptor = os.open(parent, os.O_RDONLY)
    try:
        _lock(descriptor)
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    # Some network file systems have no locks. Exports work there too, but with no guard.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _remove_abandoned(parent: Path) -> None:
    """Remove what a power cut, or the end of a whole container, has left."""
    for path in parent.glob(f"{_PREFIX}*"):
        lock_file = path / _LOCK_FILE if path.is_dir() else path
        # An error means that it is in use, or that it is another user's.
        with contextlib.suppress(OSError), lock_file.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path)


def _reserved_names(parent: Path) -> set[str]:
    names: set[str] = set()
    for path in parent.glob(f"{_PREFIX}*"):
        # An error means that it is a scratch folder, or that its process has just ended.
        with contextlib.suppress(OSError):
            names.update(path.read_text().splitlines())
    return names


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _was_for_lack_of_room(error: Exception, folder: Path) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _NO_ROOM
    # NumPy, tokenizers and shutil each report a failed write without its errno, so try one.
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_TRIAL_BYTES))  # Random, because some file systems compress.
            file.flush()
            os.fsync(file.fileno())
    except OSError as trial_error:
        return trial_error.errno in _NO_ROOM
    return False
