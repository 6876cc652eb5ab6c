"""Finds a tritonserver, and prepares the environment that its Python backend needs."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from genloop.device.driver import driver_library
from genloop.protocol.errors import SetupError

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class Installation:
    """A tritonserver binary and the backends beside it."""

    binary: Path
    more_backends: Path | None = None
    """A backend directory whose backends are added to the server's own, or replace them.

    The bundled server keeps its own Python backend, whose stub matches this Python.
    """

    @classmethod
    def find(cls, given: Path | None = None, more_backends: Path | None = None) -> "Installation":
        """Use the given binary, or else the one on PATH, or else the nvidia-pytriton wheel's."""
        found = shutil.which(given or "tritonserver")
        if given and not found:
            raise SetupError(f"{given} is not an executable file. Give the tritonserver binary.")
        if more_backends:
            more_backends = more_backends.expanduser().absolute()
            _check_backend_directory(more_backends)
        installation = cls(Path(found).resolve() if found else _bundled_binary(), more_backends)
        if installation.is_bundled:
            installation._check_bundled()
        return installation

    @property
    def is_bundled(self) -> bool:
        """Whether this is the server that comes in the nvidia-pytriton wheel."""
        return self._stubs.is_dir()

    def has_backend(self, name: str) -> bool:
        folders = filter(None, (self._root / "backends", self.more_backends))
        return any((folder / name).is_dir() for folder in folders)

    def prepare(self, scratch: Path) -> tuple[list[str], dict[str, str]]:
        """Make the links that the server needs in `scratch`.

        Returns the start of the server's command line, and its environment.
        """
        backends = self._link_backends(scratch / "backends")
        libraries = scratch / "lib"
        programs = scratch / "bin"
        # Without this link, the stub silently takes another Python's library, or finds none.
        libpython = _libpython()
        if libpython:
            _link(libraries / libpython.name, libpython)
        # The backend loads the driver by its unversioned name, which some hosts lack.
        driver = driver_library()
        if driver:
            _link(libraries / "libcuda.so", driver)
        # The stub finds its packages through the first python3 on PATH.
        if sys.prefix == sys.base_prefix:
            _link(programs / "python3", Path(sys.executable))
        else:
            programs = Path(sys.executable).parent

        environment = dict(os.environ)
        for variable, folder in (("PATH", programs), ("LD_LIBRARY_PATH", libraries)):
            environment[variable] = ":".join(filter(None, [str(folder), environment.get(variable)]))
        command = [str(self.binary)]
        if backends.is_dir():
            command.append(f"--backend-directory={backends}")
        return command, environment

    def _link_backends(self, links: Path) -> Path:
        """Return the one backend directory that Triton takes, made in `links` if need be."""
        own = self._root / "backends"
        if not (self.is_bundled or self.more_backends):
            return own
        backends: dict[str, Path] = {}
        for folder in filter(None, (own, self.more_backends)):
            backends |= {backend.name: backend for backend in folder.absolute().glob("*/")}
        if self.is_bundled:
            del backends["python"]
            # The stub must sit beside the backend's library, and the wheel keeps it elsewhere.
            files = [path for path in (own / "python").iterdir() if path.is_file()]
            for path in (*files, self._stubs / _PYTHON / _STUB):
                _link(links / "python" / path.name, path)
            if self.more_backends:
                # For a backend that is written in Python, Triton refuses a link to this library.
                library = links / "python" / "libtriton_python.so"
                library.unlink()
                shutil.copy(own / "python" / library.name, library)
            # This folder is on the stub's sys.path. The stub reads paths as ASCII, so without the
            # link it would miss an editable install in a folder with any other character.
            _link(links / "python" / "genloop", Path(__file__).parents[1])
        for name, backend in backends.items():
            _link(links / name, backend)
        return links

    @property
    def _root(self) -> Path:
        return self.binary.parent.parent

    @property
    def _stubs(self) -> Path:
        return self._root / "python_backend_stubs"

    def _check_bundled(self) -> None:
        if not np.__version__.startswith("1."):
            raise SetupError(
                f"The bundled Triton server aborts under NumPy {np.__version__}. Run "
                "`pip install 'numpy<2'` on Python 3.11 or 3.12, or give a newer --tritonserver."
            )
        if not (self._stubs / _PYTHON / _STUB).exists():
            raise SetupError(
                f"The bundled Triton server has no stub for Python {_PYTHON}. Use 3.12."
            )
        if not _libpython():
            raise SetupError(
                f"Triton needs libpython{_PYTHON}.so.1.0, which this Python lacks. Install it "
                f"(apt install libpython{_PYTHON}), or use a Python built with --enable-shared."
            )


def _check_backend_directory(folder: Path) -> None:
    """Triton finds a backend as NAME/libtriton_NAME.so, or as NAME/model.py if it is in Python."""
    if not folder.is_dir():
        raise SetupError(f"--backend-directory {folder} is not a folder.")
    if any(folder.glob("libtriton_*.so")):
        raise SetupError(
            f"--backend-directory {folder} is one backend. Give the folder that holds it."
        )
    if not any([*folder.glob("*/libtriton_*.so"), *folder.glob("*/model.py")]):
        raise SetupError(
            f"--backend-directory {folder} has no backend, such as "
            "onnxruntime/libtriton_onnxruntime.so."
        )


def _bundled_binary() -> Path:
    # The package is located but not imported, because only its binaries are used.
    spec = importlib.util.find_spec("pytriton")
    if not spec or not spec.origin:
        raise SetupError(
            "There is no tritonserver on PATH. Install genloop's server extra, or give "
            "--tritonserver."
        )
    return Path(spec.origin).parent / "tritonserver" / "bin" / "tritonserver"


def _libpython() -> Path | None:
    folder = Path(sysconfig.get_config_var("LIBDIR") or "")
    folders = (
        Path(sys.base_prefix, "lib"),
        folder,
        folder / (sysconfig.get_config_var("MULTIARCH") or ""),
    )
    paths = (folder / f"libpython{_PYTHON}.so.1.0" for folder in folders)
    return next((path for path in paths if path.exists()), None)


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)
