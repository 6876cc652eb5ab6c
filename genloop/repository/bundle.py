"""Copies genloop and what it needs next to a model, for servers where nothing can be installed."""

import shutil
import sys
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import DeviceKind

_FOLDER = "packages"
# The backend imports the server's own NumPy before any model, and only downloads need the hub.
_LEFT_OUT = {"numpy", "huggingface-hub"}
_PACKAGES = {
    "text": ["jinja2", "llguidance", "tokenizers"],
    "configs": ["tritonclient[grpc]"],
    "graph": ["psutil"],
}
_FOR_FUSED_KERNELS = ("cuda-bindings", "onnx")
"""The cuda12 extra lacks them, and a model runs without them."""
_PRELUDE = """\
import sys
from pathlib import Path

if sys.version_info[:2] != {version}:
    raise ImportError(
        "These packages were bundled for Python {name}. Export again with the server's version."
    )
sys.path.insert(0, str(Path(__file__).with_name("{folder}")))

"""


def bundle_packages(
    version: Path, device: DeviceKind, *jobs: Literal["text", "configs", "graph"]
) -> None:
    """Copy the packages that these jobs need from this environment into a model's version folder.

    CUDA itself is not copied, so the model uses the server's.
    """
    needed = ["msgspec", *(name for job in jobs for name in _PACKAGES.get(job, ()))]
    if "graph" in jobs:
        needed.append(_provider("onnxruntime", device))
    if device == "cuda":
        needed.append(_provider("cupy", device))
    if device == "cuda" and "graph" in jobs:
        needed += [name for name in _FOR_FUSED_KERNELS if any(metadata.distributions(name=name))]
    destination = version / _FOLDER
    copy_genloop(destination)
    for distribution in _with_dependencies(needed):
        for file in distribution.files or ():
            # Paths that lead out of site-packages are the package's commands.
            if file.suffix != ".pyc" and ".." not in file.parts:
                (destination / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(str(file.locate()), destination / file)
    python = sys.version_info[:2]
    prelude = _PRELUDE.format(version=python, name=".".join(map(str, python)), folder=_FOLDER)
    (version / "model.py").write_text(prelude + (version / "model.py").read_text())


def copy_genloop(packages: Path) -> None:
    """Copy the running genloop, so that the models get the version that wrote them."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(__file__).parents[1], packages / "genloop", ignore=ignore)


def _provider(module: str, device: DeviceKind) -> str:
    """The installed distribution that has this module for this device."""
    names = metadata.packages_distributions().get(module, [])
    if device == "cuda":
        names = [name for name in names if name != "onnxruntime"]
    if not names:
        extra = "cpu" if device == "cpu" else "cuda13 or cuda12"
        raise SetupError(f"Only what is installed can be bundled. Install genloop's {extra} extra.")
    return names[0]


def _with_dependencies(requirements: list[str]) -> list[metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    pending = [Requirement(text) for text in requirements]
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name in found or name in _LEFT_OUT:
            continue
        found[name] = metadata.distribution(name)
        dependencies = map(Requirement, found[name].requires or ())
        pending += [each for each in dependencies if _applies(each, requirement.extras)]
    return list(found.values())


def _applies(dependency: Requirement, extras: set[str]) -> bool:
    """Whether a package that is installed here with these extras needs the dependency."""
    if not dependency.marker:
        return True
    return any(dependency.marker.evaluate({"extra": extra}) for extra in ("", *extras))
