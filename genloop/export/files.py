"""A checkpoint's JSON files, which people often edit by hand."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from genloop.protocol.errors import SetupError

_FAMILIES_WITH_ENCODER = ("bart", "t5", "whisper")


def has_encoder(config: dict[str, Any]) -> bool:
    """Whether the content of a config.json is that of an encoder-decoder model."""
    return config.get("model_type") in _FAMILIES_WITH_ENCODER or bool(
        config.get("is_encoder_decoder")
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"{path} cannot be read ({error}).") from error
    if not isinstance(fields, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return fields


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


@contextlib.contextmanager
def with_plain_json(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """A temporary folder for transformers to read in place of `folder`.

    The named JSON files are written again as plain UTF-8, and the rest are links. transformers
    refuses a byte-order mark, and often does not say which of its files is not valid JSON.
    """
    with tempfile.TemporaryDirectory(prefix="genloop-checkpoint-") as temporary:
        for path in folder.iterdir():
            if path.name in names:
                Path(temporary, path.name).write_text(json.dumps(read_json(path)))
            else:
                Path(temporary, path.name).symlink_to(path.absolute())
        yield Path(temporary)
