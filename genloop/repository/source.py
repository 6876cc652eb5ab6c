"""Finds the checkpoint that a user means: a folder, or a name on the Hugging Face Hub."""

import contextlib
import errno
import glob
import re
from collections.abc import Iterator
from pathlib import Path

from genloop.protocol.errors import SetupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CONFIG_AND_TOKENIZER_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "config.*.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer*",
    "vocab.json",
]


def is_onnx_file(model: str) -> bool:
    path = Path(model).expanduser()
    return path.is_file() or path.suffix == ".onnx"


def find_local(model: str) -> Path | None:
    """Find the checkpoint's folder without using the network. Its download may be unfinished."""
    folder = _folder(model)
    if folder is not None:
        return folder
    with needs_export_extra():
        import huggingface_hub
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json")
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def fetch(model: str, weights: bool = True) -> Path:
    """Return the checkpoint's folder, after downloading whatever it lacks."""
    folder = _folder(model)
    if folder is not None:
        return folder
    with needs_export_extra():
        import huggingface_hub
    try:
        folder = Path(
            huggingface_hub.snapshot_download(model, allow_patterns=_CONFIG_AND_TOKENIZER_FILES)
        )
        if weights:
            _download_weights(model, folder)
        return folder
    except SetupError:
        raise
    except Exception as error:  # The hub's errors and its HTTP library's share no narrower base.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise SetupError(
                f"The disk filled up while {model} was downloading. Free some space, or set "
                "HF_HOME to a folder on another disk."
            ) from error
        raise SetupError(
            f"{model} is not a folder, and the Hugging Face Hub did not give it "
            f"({type(error).__name__}). Check the name and the network; "
            "a gated model needs HF_TOKEN."
        ) from error


def tokenizer_files(folder: Path) -> list[Path]:
    """The files in `folder` that a tokenizer is read from, with the configs that bear on it."""
    paths = {path for pattern in _CONFIG_AND_TOKENIZER_FILES for path in folder.glob(pattern)}
    return sorted(filter(Path.is_file, paths))


def _download_weights(model: str, snapshot: Path) -> None:
    """Fetch only the files that will be read: many repositories hold their weights twice over."""
    with needs_export_extra():
        import huggingface_hub

        from genloop.export.checkpoint import read_decoder
        from genloop.export.weights import entry_files, weight_files

    def download(names: list[str]) -> None:
        # A snapshot's folder is named for its commit, so every file comes from the same one.
        patterns = [glob.escape(name) for name in names]
        huggingface_hub.snapshot_download(model, revision=snapshot.name, allow_patterns=patterns)

    # Reading the config first refuses an unsupported model before gigabytes of it are fetched.
    named_file = read_decoder(snapshot).weights_file
    download(entry_files(named_file))
    missing = [
        name for name in weight_files(snapshot, named_file) if not (snapshot / name).exists()
    ]
    if missing:
        download(missing)


@contextlib.contextmanager
def needs_export_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{error.name} is not installed. Install genloop's export extra."
        ) from error


def _folder(model: str) -> Path | None:
    """Return the folder that `model` names, or None if it can only be a name on the Hub."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path.resolve()
    if path.is_file() or not _HUB_NAME.fullmatch(model):
        raise SetupError(
            f"{model!r} is neither a checkpoint's folder nor a name such as {DEFAULT_MODEL}."
        )
    return None
