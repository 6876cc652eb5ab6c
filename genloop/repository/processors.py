"""Adds logits processors to models that have been written. Their files travel with the models."""

import re
import shutil
import symtable
from collections.abc import Iterable
from pathlib import Path

from genloop.protocol.errors import SetupError
from genloop.protocol.model_config import CONFIG_FILE, read_config
from genloop.protocol.processors import PARAMETER, split_reference
from genloop.protocol.settings import Settings
from genloop.repository.configs import as_text

FOLDER = "logits_processors"


def add_processors(folder: Path, settings: Settings) -> None:
    """Give them to the generation model in this repository, and to each step model that samples.

    The generation model always has them, so that they follow if its `sample_in` is edited.
    """
    if not settings.logits_processors:
        return
    _add_to(folder / settings.name, settings.logits_processors)
    for step in (folder / name for name in settings.step_names):
        if any(tensor.name == "plan" for tensor in read_config(step).input):
            _add_to(step, settings.logits_processors)


def _add_to(model: Path, references: tuple[str, ...]) -> None:
    version = model / "1"
    if version.is_symlink() and version.readlink().is_absolute():
        # It leads into the export cache, which other servers share. A replica's link is relative.
        cached = version.readlink()
        version.unlink()
        version.mkdir()
        for path in cached.iterdir():
            (version / path.name).symlink_to(path)
    config = read_config(model)
    config.parameters[PARAMETER].string_value = ",".join(copy_processors(references, version))
    (model / CONFIG_FILE).write_text(as_text(config), "utf-8")


def check_processors(references: Iterable[str]) -> None:
    """Find a wrong path, a wrong name or a syntax error before any weights are fetched.

    The file is not run, since it may need a GPU or a package that only the server has.
    """
    for reference in references:
        file, name = split_reference(reference)
        try:
            source = file.expanduser().read_bytes()
            names = symtable.symtable(source, str(file), "exec").get_identifiers()  # type: ignore[arg-type]
        except OSError as error:
            raise SetupError(f"--logits-processor: {file} cannot be read ({error}).") from None
        except (SyntaxError, ValueError) as error:
            raise SetupError(
                f"--logits-processor: {file} is not Python saved as UTF-8: {error}."
            ) from None
        if name not in names and b"import *" not in source:
            raise SetupError(f"--logits-processor: {file} does not define {name}.")


def copy_processors(references: Iterable[str], version: Path) -> tuple[str, ...]:
    """Copy each file into a version folder, and return the references that its config needs."""
    references = tuple(references)
    check_processors(references)
    copies: dict[Path, str] = {}
    copied = []
    for file, name in map(split_reference, references):
        source = file.expanduser().resolve()
        if source not in copies:
            copies[source] = _free_name(file.stem, copies.values())
            (version / FOLDER).mkdir(exist_ok=True)
            shutil.copyfile(source, version / FOLDER / copies[source])
        copied.append(f"{FOLDER}/{copies[source]}:{name}")
    return tuple(copied)


def _free_name(stem: str, taken: Iterable[str]) -> str:
    # Triton's Python backend reads paths as ASCII, and a config's list is split at commas.
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", stem)
    while f"{stem}.py" in taken:
        stem += "_"
    return f"{stem}.py"
