"""Finds the checkpoint that a user means: a folder, or a name on the Hugging Face Hub.

A name may end in `@REVISION`, which is a branch, a tag or a commit.
"""

import contextlib
import errno
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genloop.export import files
from genloop.export.weight_kinds import GGUF, explain_files, is_weights_file
from genloop.protocol import adapters
from genloop.protocol.errors import SetupError
from genloop.repository.fit import Destination

if TYPE_CHECKING:
    from genloop.repository.hub import Snapshot

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_REPOSITORY = r"\w[\w.-]*(/\w[\w.-]*)?"
_REVISION = r"\w[\w.+-]*(/\w[\w.+-]*)*"
_HUB_NAME = re.compile(f"{_REPOSITORY}(@{_REVISION})?")
# llama.cpp, Ollama and vLLM name one of a repository's GGUF files so.
_GGUF_NAME = re.compile(r".*(gguf:.*|:I?Q\d\w*)", re.IGNORECASE)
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
    return (path.is_file() and not is_weights_file(model)) or path.suffix == ".onnx"


def at_revision(model: str, revision: str | None) -> str:
    """The name on the Hub of this revision of `model`."""
    if revision is None:
        return model
    if is_onnx_file(model) or _folder(model):
        raise SetupError(f"--revision is for a name on the Hub, and {model} is on this machine.")
    if "@" in model:
        raise SetupError(f"{model} names a revision already. Leave out --revision.")
    if not re.fullmatch(_REVISION, revision):
        raise SetupError(f"--revision takes a branch, a tag or a commit, and not {revision!r}.")
    return f"{model}@{revision}"


def find_local(model: str) -> Path | None:
    """Find the checkpoint's folder without using the network. Its download may be unfinished."""
    folder = _folder(model)
    if folder is not None:
        return folder
    with needs_export_extra():
        import huggingface_hub
    repository, revision = _split(model)
    try:
        config = huggingface_hub.try_to_load_from_cache(
            repository, "config.json", revision=revision
        )
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def fetch(model: str, weights: bool = True, destination: Destination | None = None) -> Path:
    """Return the checkpoint's folder, after downloading whatever it lacks.

    A model that does not suit its `destination` is refused, if possible before the download.
    """
    folder = _folder(model)
    if folder is None:
        with _explaining_hub_errors(model):
            folder = _download(model, weights, destination)
    if destination and not is_adapter(folder):
        _check_fit(folder, destination)
    return folder


def has_encoder(model: str) -> bool:
    """Whether the checkpoint is an encoder-decoder model. This may download its config."""
    return not is_onnx_file(model) and files.has_encoder(_config(model))


def takes_audio(model: str) -> bool:
    """Whether the checkpoint is a speech model. This may download its config."""
    return _config(model).get("model_type") == "whisper"


def _config(model: str) -> dict[str, Any]:
    folder = find_local(model) or fetch(model, weights=False)
    return files.optional_json(folder / "config.json")


def fetch_adapter(name: str) -> Path:
    """Return a LoRA adapter's folder, after downloading whatever it lacks."""
    folder = _folder(name)
    if folder is not None:
        return folder
    with _explaining_hub_errors(name):
        return _snapshot(name, [adapters.CONFIG_FILE, adapters.WEIGHTS_FILE])


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds a LoRA adapter, and no model's weights beside it."""
    has_model = (folder / "config.json").exists() and any(folder.glob("model*.safetensors*"))
    return (folder / adapters.CONFIG_FILE).is_file() and not has_model


def tokenizer_files(folder: Path) -> list[Path]:
    """The files in `folder` that a tokenizer is read from, with the configs that bear on it."""
    paths = {path for pattern in _CONFIG_AND_TOKENIZER_FILES for path in folder.glob(pattern)}
    return sorted(filter(Path.is_file, paths))


def _snapshot(model: str, patterns: list[str]) -> Path:
    with needs_export_extra():
        import huggingface_hub
    repository, revision = _split(model)
    return Path(
        huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns)
    )


def _download(model: str, weights: bool, destination: Destination | None) -> Path:
    folder = _snapshot(model, [*_CONFIG_AND_TOKENIZER_FILES, adapters.CONFIG_FILE])
    if not weights:
        return folder
    with needs_export_extra():
        from genloop.export.checkpoint import read_decoder
        from genloop.repository.hub import Snapshot

    snapshot = Snapshot(_split(model)[0], folder)
    if is_adapter(folder) and not snapshot.offers_a_model():
        return fetch_adapter(model)
    if not (folder / "config.json").exists():
        snapshot.refuse("config.json")
    # Reading the config first refuses an unsupported model before gigabytes of it are fetched.
    named_file = read_decoder(folder).weights_file
    if snapshot.has_weights(named_file):
        return folder  # Some versions of the hub's client would ask the hub again, even offline.
    if destination:
        _check_fit(folder, destination, snapshot)
    snapshot.download_weights(named_file)
    return folder


def _check_fit(folder: Path, destination: Destination, remote: "Snapshot | None" = None) -> None:
    """`remote` has the weights, if they have yet to be downloaded."""
    with needs_export_extra():
        from genloop.export.checkpoint import read_decoder
        from genloop.export.quantized.config import read_format
        from genloop.export.size import exported_size, read_headers

    decoder, stored = read_decoder(folder), read_format(files.read_json(folder / "config.json"))
    if decoder.is_recurrent:
        destination.settings.check_recurrent_model()
    if stored:
        stored.check_target(destination.target)
    if remote:
        # The hub's client finds only the usual files.
        found = None if decoder.weights_file else remote.headers()
        if not found:
            return
        headers, download = found
    else:
        headers, download = read_headers(folder, decoder.weights_file), None
    size_for = functools.partial(exported_size, headers, decoder, stored)
    destination.check_memory(size_for, may_quantize=not stored)
    destination.check_disks(size_for(destination.target), download)


@contextlib.contextmanager
def _explaining_hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, ImportError):
        raise
    except Exception as error:  # The hub's errors and its HTTP library's share no narrower base.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise SetupError(
                f"The disk filled up while {model} was downloading. Free some space, or set "
                "HF_HOME to a folder on another disk."
            ) from error
        suspects = "the name, the revision" if "@" in model else "the name"
        raise SetupError(
            f"{model} is not a folder, and the Hugging Face Hub did not give it "
            f"({type(error).__name__}). Check {suspects} and the network; "
            "a gated model needs HF_TOKEN."
        ) from error


def _split(model: str) -> tuple[str, str | None]:
    """A name on the Hub as its repository and its revision."""
    repository, _, revision = model.partition("@")
    return repository, revision or None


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
    if _GGUF_NAME.fullmatch(model) or path.suffix.lower() == ".gguf":
        raise SetupError(f"{model} cannot be served. {GGUF}")
    if path.is_file() and is_weights_file(model):
        raise SetupError(f"{model} is a file of weights. {explain_files([model])}")
    if path.is_file() or not _HUB_NAME.fullmatch(model):
        raise SetupError(
            f"{model!r} is neither a checkpoint's folder nor a name such as {DEFAULT_MODEL}."
        )
    return None
