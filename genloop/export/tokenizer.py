"""A checkpoint's tokenizer, and what its configs say about any model that uses it."""

import json
from pathlib import Path
from typing import Any

import transformers

from genloop.errors import SetupError
from genloop.manifest import TOKENIZER_FILE, GenerationManifest

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def save_tokenizer(source: Path, destination: Path) -> GenerationManifest:
    """Write the tokenizer and its chat template, and say which ids start and end a text."""
    tokenizer = _load(source)
    tokenizer.save_pretrained((destination / TOKENIZER_FILE).parent)
    configs = [optional_json(source / name) for name in ("generation_config.json", "config.json")]

    def ids(field: str) -> list[int]:
        """Checkpoints often name different ids in the three places, and all of them count."""
        found = [*(fields.get(field) for fields in configs), getattr(tokenizer, field)]
        flat = [i for one in found for i in (one if isinstance(one, list) else [one])]
        return [i for i in flat if isinstance(i, int) and 0 <= i < len(tokenizer)]

    return GenerationManifest(
        start_id=next(iter(ids("bos_token_id")), None),
        end_ids=tuple(sorted(set(ids("eos_token_id")))),
    )


def model_hints(*folders: Path) -> dict[str, int | None]:
    """The context and head size that the first config.json in these folders gives."""
    fields = next(filter(None, (optional_json(folder / "config.json") for folder in folders)), {})
    hidden, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
    return {
        "context": fields.get("max_position_embeddings") or fields.get("n_positions"),
        "head_size": fields.get("head_dim") or (hidden // heads if hidden and heads else None),
    }


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read ({error}).") from error
    if not isinstance(fields, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return fields


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _load(folder: Path) -> Any:
    # With no files at all, transformers would return an empty tokenizer without a word.
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        raise SetupError(f"{folder} has no tokenizer: none of {', '.join(_TOKENIZER_FILES)}.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise SetupError(f"The tokenizer in {folder} cannot be read: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError(f"The tokenizer {type(tokenizer).__name__} has no tokenizer.json form.")
    return tokenizer
