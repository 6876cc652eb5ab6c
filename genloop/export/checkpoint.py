"""A checkpoint's config, as transformers resolves it."""

from pathlib import Path
from typing import Any

import transformers

from genloop.errors import SetupError
from genloop.export.decoder import Decoder
from genloop.export.families import FAMILIES
from genloop.export.tokenizer import read_json


def read_decoder(folder: Path) -> Decoder:
    fields = read_json(folder / "config.json")
    _check_supported(fields)
    try:
        config = transformers.AutoConfig.for_model(**fields)
    except Exception as error:  # transformers' validators share no narrower base.
        raise SetupError(f"{folder / 'config.json'} is not valid: {error}") from error
    return FAMILIES[fields["model_type"]](config)


def _check_supported(fields: dict[str, Any]) -> None:
    if (model_type := fields.get("model_type")) not in FAMILIES:
        raise SetupError(
            f"The checkpoint's model_type is {model_type!r}; "
            f"genloop exports {', '.join(FAMILIES)}. It can serve an ONNX file "
            "that another exporter has made."
        )
    if fields.get("auto_map"):
        raise SetupError(
            "The checkpoint's auto_map asks for remote code, which genloop never runs."
        )
    if fields.get("quantization_config"):
        raise SetupError("The checkpoint has a quantization_config. Use its unquantized original.")
