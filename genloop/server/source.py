"""Finds the checkpoint that a user means: a folder, or a name on the Hugging Face Hub."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from genloop.errors import SetupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TOKENIZER_FILES = [
    "added_tokens.json",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.json",
]
# Many repositories hold the same weights several times over, in other formats.
_WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model*-of-*.safetensors"]


def find_local(model: str) -> Path | None:
    """The checkpoint's folder, without using the network. A download in it may be unfinished."""
    if (folder := _folder(model)) is not None:
        return folder
    with needs_export_extra():
        import huggingface_hub
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json")
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def fetch(model: str, weights: bool = True) -> Path:
    """The checkpoint's folder, with whatever was missing downloaded."""
    if (folder := _folder(model)) is not None:
        return folder
    with needs_export_extra():
        import huggingface_hub

        from genloop.export.checkpoint import read_decoder
    try:
        if weights:
            # The config first, to refuse a model before fetching gigabytes of it.
            read_decoder(Path(huggingface_hub.hf_hub_download(model, "config.json")).parent)
        patterns = _TOKENIZER_FILES + (_WEIGHT_FILES if weights else [])
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    except SetupError:
        raise
    except Exception as error:  # The hub's errors and its HTTP library's share no narrower base.
        raise SetupError(
            f"{model} is not a folder, and the Hugging Face Hub did not give it "
            f"({type(error).__name__}). Check the name and the network; "
            "a gated model needs HF_TOKEN."
        ) from error


@contextlib.contextmanager
def needs_export_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{error.name} is not installed. Install genloop's export extra."
        ) from error


def _folder(model: str) -> Path | None:
    """None for what can only be a hub name."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path.resolve()
    if path.is_file() or not _HUB_NAME.fullmatch(model):
        raise SetupError(
            f"{model!r} is neither a checkpoint's folder nor a name such as {DEFAULT_MODEL}."
        )
    return None
