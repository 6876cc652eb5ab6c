"""What `serve` and `export` ask of an ONNX file. Importing this needs no export extra."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from genloop.device.environment import check_runtime, has_in_place_attention, runtime_version
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import StepManifest, Target, read_manifest
from genloop.protocol.settings import Settings
from genloop.repository import source
from genloop.repository.cache import Progress
from genloop.repository.layout import VERSION

if TYPE_CHECKING:
    from genloop.convert.conversion import Conversion


def find_tokenizer(path: Path, given: str | None) -> Path:
    """The folder of the tokenizer that was given, or else of the one beside the file."""
    if not path.is_file():
        raise SetupError(f"{path} cannot be read as an ONNX file: there is no such file.")
    if not (given or path.with_name("tokenizer.json").exists()):
        raise SetupError(f"There is no tokenizer.json beside {path}. Give --tokenizer.")
    return source.fetch(given or str(path.absolute().parent), weights=False)


def implied_overrides(path: Path) -> dict[str, str]:
    """onnxruntime-genai leaves the head size out of its graph, and gives it in a config."""
    with source.needs_export_extra():
        from genloop.export.files import read_json
    try:
        decoder = read_json(path.with_name("genai_config.json"))["model"]["decoder"]
        return {"head_size": str(decoder["head_size"])} if decoder["filename"] == path.name else {}
    except (SetupError, KeyError, TypeError):
        return {}  # If the size is needed, the message that follows asks for the override.


def converted_export(
    path: Path, tokenizer: Path, target: Target, settings: Settings, progress: Progress
) -> Path:
    """The cached export to serve in place of the file. A SetupError says why there is none."""
    try:
        export = _open(path, tokenizer, progress).cached_export(target, settings.gpus[0])
    except OSError as error:
        raise SetupError(f"Converting it failed ({error}).") from error
    step = export / Settings().step_name / VERSION
    settings.limits.check_context(read_manifest(step, StepManifest).context)
    return export


@contextlib.contextmanager
def recovered_checkpoint(
    path: Path, tokenizer: str | None, target: Target, gpu: int | None, progress: Progress
) -> Iterator[tuple[Path, Target]]:
    """A checkpoint of the file's weights, and `target` with its precision filled in.

    The logits are compared first: on `gpu` if the target is for one, and otherwise on the CPU.
    """
    folder = find_tokenizer(path, tokenizer)
    try:
        conversion = _open(path, folder, progress)
        target = conversion.with_precision(target)
        if gpu is not None and target.device == "cuda" and target.precision != "fp32":
            conversion.cached_export(Target("cuda", target.precision), gpu)
        else:
            conversion.cached_export(Target("cpu"), 0)
    except SetupError as reason:
        raise SetupError(
            f"{path} cannot be converted to genloop's own graph. {reason} To run it as it is, use "
            "`genloop serve`, or `genloop attach` in a repository that has it."
        ) from reason
    with conversion.checkpoint() as checkpoint:
        yield checkpoint, target


def _open(path: Path, tokenizer: Path, progress: Progress) -> "Conversion":
    check_runtime("cpu")
    if not has_in_place_attention():
        raise SetupError(f"Converting needs ONNX Runtime 1.32, and this is {runtime_version()}.")
    with source.needs_export_extra():
        from genloop.convert.conversion import Conversion
    return Conversion(path, tokenizer, progress)
