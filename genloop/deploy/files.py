"""Writes the Dockerfile and the Kubernetes manifests, by filling in their templates."""

import json
import math
import re
import string
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata, resources
from pathlib import Path

from packaging.requirements import Requirement

from genloop.launcher.supervisor import MAX_DRAIN_SECONDS
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import DEFAULT_CPU_STREAMS, DEFAULT_GPU_STREAMS
from genloop.protocol.manifest import DeviceKind
from genloop.protocol.settings import Settings
from genloop.repository.bundle import copy_genloop

BASE_IMAGE = "nvcr.io/nvidia/tritonserver:26.08-py3"
_IMAGE = re.compile(r"[A-Za-z0-9][\w./:@-]*", re.ASCII)
# A DNS label, with room for the longest suffix that the objects' names add.
_LABEL = re.compile(r"(?!(?:null|true|false|yes|no|on|off|y|n)$)[a-z]([a-z0-9-]{0,52}[a-z0-9])?")
_SPARE_GIBIBYTES = 8
# The share of its streams, and of its cache, that the autoscaler aims for a pod to use.
_TARGET_LOAD = 0.7

_DRAIN_DELAY = 10
_MIN_DRAIN_SECONDS = 120
# A drain outlasts the slowest step that is allowed by this much, for the rest of an answer.
_SECONDS_TO_FINISH = 90
_SECONDS_TO_EXIT = 30
_MIN_SILENCE_SECONDS = 3600
_MAX_HAPROXY_SECONDS = (2**31 - 1) // 1000


class _Template(string.Template):
    delimiter = "@"  # The shell and HAProxy have their own use for $.


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str
    image: str
    base: str
    replicas: int
    max_replicas: int

    def __post_init__(self) -> None:
        if not _LABEL.fullmatch(self.name):
            raise SetupError(
                f"Kubernetes cannot name objects {self.name!r}. Use up to 54 letters, digits and "
                "'-', starting with a letter."
            )
        for image in (self.image, self.base):
            if not _IMAGE.fullmatch(image):
                raise SetupError(f"{image!r} is not the name of an image.")
        if self.max_replicas < self.replicas:
            raise SetupError("--max-replicas must not be below --min-replicas.")


def write_files(
    folder: Path,
    cluster: Cluster,
    device: DeviceKind,
    settings: Settings,
    serve_flags: Sequence[str] = (),
) -> None:
    """Write the Dockerfile and the manifests beside the model repository `folder`/models."""
    gpus = len(settings.gpus)
    default_streams = DEFAULT_GPU_STREAMS if device == "cuda" else DEFAULT_CPU_STREAMS
    streams = settings.limits.max_streams or default_streams
    weights = sum(path.stat().st_size for path in (folder / "models").rglob("*") if path.is_file())
    values = asdict(cluster) | {
        "gpus": f", nvidia.com/gpu: {gpus}" if device == "cuda" else "",
        "memory": gpus * (math.ceil(weights / 2**30) + _SPARE_GIBIBYTES),
        "running_target": _quantity(gpus * streams * _TARGET_LOAD),
        "serve_flags": "".join(f", {json.dumps(flag)}" for flag in serve_flags),
        "cache_target": _quantity(gpus * _TARGET_LOAD),
    }
    values |= _timeouts(settings)
    values["haproxy"] = textwrap.indent(_filled("haproxy.cfg", values), " " * 4).rstrip()
    for name in ("Dockerfile", "kubernetes.yaml"):
        (folder / name).write_text(_filled(name, values))
    extras = ("openai", "audio", "cuda13" if device == "cuda" else "cpu")
    (folder / "requirements.txt").write_text("".join(f"{r}\n" for r in _requirements(extras)))
    copy_genloop(folder / "packages")


def _timeouts(settings: Settings) -> dict[str, int]:
    """The times, in seconds, that must grow with the model's own timeouts.

    The restart time is not among them, since `serve` takes it from the model's config.
    """
    longest_step = math.ceil(settings.step_timeout) + _SECONDS_TO_FINISH
    drain = min(max(longest_step, _MIN_DRAIN_SECONDS), MAX_DRAIN_SECONDS)
    # A request sends nothing while it is queued, and the balancer must not cut it off.
    silence = max(math.ceil(settings.queue_timeout) + longest_step, _MIN_SILENCE_SECONDS)
    return {
        "drain_delay": _DRAIN_DELAY,
        "drain_timeout": drain,
        "grace_period": _DRAIN_DELAY + drain + _SECONDS_TO_EXIT,
        "silence_timeout": min(silence, _MAX_HAPROXY_SECONDS),
    }


def _quantity(value: float) -> str:
    """A Kubernetes quantity, in thousandths."""
    return f"{round(value * 1000)}m"


def _filled(name: str, values: dict[str, object]) -> str:
    text = resources.files(__package__).joinpath(f"{name}.template").read_text("utf-8")
    return _Template(text).substitute(values)


def _requirements(extras: tuple[str, ...]) -> list[Requirement]:
    wanted = []
    for requirement in map(Requirement, metadata.requires("genloop") or ()):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate({"extra": extra}) for extra in extras):
            wanted.append(requirement)
    return wanted
