"""A checkpoint's config and tokenizer, as transformers resolves them."""

import json
import os
from pathlib import Path
from typing import Any

from genloop.errors import SetupError
from genloop.export.decoder import Decoder
from genloop.export.families import FAMILIES
from genloop.export.weights import Weights
from genloop.manifest import TOKENIZER_FILE, GenerationManifest

# Set before the import, which otherwise advises installing torch.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
import transformers

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config, self.decoder = read_config(folder)
        self.weights = Weights(folder)

    def save_tokenizer(self, destination: Path) -> GenerationManifest:
        """Write the tokenizer and its chat template, and say which ids start and end a text."""
        tokenizer = self._load_tokenizer()
        tokenizer.save_pretrained((destination / TOKENIZER_FILE).parent)
        path = self._folder / "generation_config.json"
        generation = _read_json(path) if path.exists() else {}

        def ids(field: str) -> list[int]:
            """Checkpoints often name different ids in the three places, and all of them count."""
            found = [generation.get(field), getattr(self._config, field), getattr(tokenizer, field)]
            flat = [i for one in found for i in (one if isinstance(one, list) else [one])]
            return [i for i in flat if isinstance(i, int) and 0 <= i < self.decoder.vocabulary]

        return GenerationManifest(
            start_id=next(iter(ids("bos_token_id")), None),
            end_ids=tuple(sorted(set(ids("eos_token_id")))),
        )

    def _load_tokenizer(self) -> Any:
        # With no files at all, transformers would return an empty tokenizer without a word.
        if not any((self._folder / name).exists() for name in _TOKENIZER_FILES):
            raise SetupError(f"{self._folder} has no tokenizer: none of {_TOKENIZER_FILES}.")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._folder, config=self._config, trust_remote_code=False
            )
        except Exception as error:  # tokenizers raises bare Exceptions.
            raise SetupError(f"The tokenizer in {self._folder} cannot be read: {error}") from error
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise SetupError(
                f"The tokenizer {type(tokenizer).__name__} has no tokenizer.json form."
            )
        return tokenizer


def read_config(folder: Path) -> tuple[Any, Decoder]:
    """The config with its family's defaults filled in, and the decoder that it describes."""
    fields = _read_json(folder / "config.json")
    _check_supported(fields)
    try:
        config = transformers.AutoConfig.for_model(**fields)
    except Exception as error:  # transformers' validators share no narrower base.
        raise SetupError(f"{folder / 'config.json'} is not valid: {error}") from error
    return config, FAMILIES[fields["model_type"]](config)


def _check_supported(fields: dict[str, Any]) -> None:
    if (model_type := fields.get("model_type")) not in FAMILIES:
        raise SetupError(
            f"The checkpoint's model_type is {model_type!r}; "
            f"genloop supports {', '.join(FAMILIES)}."
        )
    if fields.get("auto_map"):
        raise SetupError(
            "The checkpoint's auto_map asks for remote code, which genloop never runs."
        )
    if fields.get("quantization_config"):
        raise SetupError("The checkpoint has a quantization_config. Use its unquantized original.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read ({error}).") from error
    if not isinstance(fields, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return fields
