"""A checkpoint's config, as transformers resolves it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from genloop.export.decoder import Decoder
from genloop.export.families import FAMILIES
from genloop.export.files import read_json, with_plain_json
from genloop.export.unsupported import check_config
from genloop.export.weight_kinds import explain_files
from genloop.protocol.errors import SetupError

_CONFIG = "config.json"


def read_decoder(folder: Path) -> Decoder:
    if not (folder / _CONFIG).exists():
        explanation = explain_files(path.name for path in folder.glob("*"))
        raise SetupError(f"{folder / _CONFIG} cannot be read: there is no such file. {explanation}")
    fields = read_json(folder / _CONFIG)
    check_config(fields, FAMILIES)
    _check_supported(fields)
    with with_plain_json(folder, [_CONFIG]) as plain:
        try:
            # This may choose another class than model_type names, as it does for a Mistral
            # config that has layer_types.
            config = transformers.AutoConfig.from_pretrained(plain, trust_remote_code=False)
            decoder = FAMILIES[config.model_type](config.get_text_config())
        except SetupError:
            raise
        except Exception as error:  # transformers' validators share no narrower base.
            raise SetupError(f"{folder / _CONFIG} is not valid: {error}") from error
    dtype = config.dtype or config.get_text_config().dtype
    return replace(
        decoder,
        # Beside a vision tower, the whole model's config ties the head, or the text model's does.
        tied=decoder.tied or bool(getattr(config, "tie_word_embeddings", False)),
        # Where torch is installed, the config holds a torch.dtype and not its name.
        dtype=str(dtype).removeprefix("torch.") if dtype else None,
        weights_file=getattr(config, "transformers_weights", None),
    )


def _check_supported(fields: dict[str, Any]) -> None:
    # Gemma 4 reads its own, and refuses what it cannot follow.
    if _text_fields(fields).get("per_layer_config") and not fields["model_type"].startswith(
        "gemma4"
    ):
        raise SetupError("The checkpoint has a per_layer_config, which genloop does not support.")


def _text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    text = fields.get("text_config")
    return text if isinstance(text, dict) else fields
