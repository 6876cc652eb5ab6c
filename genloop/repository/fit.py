"""Refuses a model that cannot fit the device's memory or the disk, before the work starts."""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec.structs import replace
from rich.filesize import decimal

from genloop.device.driver import gpu_count, total_memory
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import DeviceKind, Quantization, Target
from genloop.protocol.settings import Settings

_SMALLER: tuple[Quantization, ...] = ("int8", "int4")


@dataclass(frozen=True)
class Download:
    folder: Path
    size: int


@dataclass(frozen=True)
class Destination:
    """What a checkpoint is to be exported for, and the room that there is for it."""

    target: Target
    folder: Path
    remedy: str = "Make room there, or write to another disk."
    memory: int | None = None
    """What one replica can have. None means that it may be served on another machine."""
    settings: Settings = Settings()
    """What it is to be served with."""

    def check_memory(self, size_for: Callable[[Target], int], may_quantize: bool) -> None:
        size, target = size_for(self.target), self.target
        if self.memory is None or size < self.memory:
            return
        remedy = "Choose a smaller model"
        if may_quantize and not target.standard:
            sizes = {kind: size_for(replace(target, quantization=kind)) for kind in _SMALLER}
            fitting = [
                f"--quantize {kind} makes them {decimal(smaller)}"
                for kind, smaller in sizes.items()
                if smaller < self.memory
            ]
            if fitting:
                remedy = f"{', and '.join(fitting)}. Or choose a smaller model"
        if target.device == "cuda":
            room = f"a replica has {decimal(self.memory)} of GPU memory"
            remedy += " or a larger GPU: genloop does not split a model across GPUs"
        else:
            room = f"this machine has {decimal(self.memory)} of memory"
        raise SetupError(
            f"The model's weights take about {decimal(size)} on {target.device}, before any "
            f"cache, and {room}. {remedy}."
        )

    def check_disks(self, size: int, download: Download | None) -> None:
        """The export takes `size` bytes. The download may be to the same disk."""
        disk, needs, remedy = _nearest_folder(self.folder), "The export needs", self.remedy
        if download and download.size:
            hub_disk, hub_remedy = _nearest_folder(download.folder), "HF_HOME moves the download."
            if hub_disk.stat().st_dev == disk.stat().st_dev:
                needs = f"The download ({decimal(download.size)}) and the export need"
                size, remedy = size + download.size, f"{remedy} {hub_remedy}"
            else:
                remedy_there = f"Make room there. {hub_remedy}"
                _check_free(download.folder, download.size, "The download needs", remedy_there)
        _check_free(self.folder, size, needs, remedy)


def replica_memory(device: DeviceKind, gpus: Sequence[int]) -> int | None:
    """The most memory that each replica could have. `gpus` has the GPU of each."""
    if device == "cpu":
        return int(psutil.virtual_memory().total)
    replicas = Counter(gpu for gpu in gpus if gpu < gpu_count())
    return min((total_memory(gpu) // count for gpu, count in replicas.items()), default=None)


def _check_free(folder: Path, size: int, needs: str, remedy: str) -> None:
    usage = shutil.disk_usage(_nearest_folder(folder))
    # Some network and container file systems report no size at all.
    if usage.total and size > usage.free:
        raise SetupError(
            f"{needs} about {decimal(size)}, and the disk that holds {folder} has "
            f"{decimal(usage.free)} free. {remedy}"
        )


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())
