"""A checkpoint's config, as transformers resolves it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from genloop.export.decoder import Decoder
from genloop.export.families import FAMILIES
from genloop.export.files import read_json, with_plain_json
from genloop.protocol.errors import SetupError

_CONFIG = "config.json"


def read_decoder(folder: Path) -> Decoder:
    _check_supported(read_json(folder / _CONFIG))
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
    return replace(
        decoder,
        # Where torch is installed, the config holds a torch.dtype and not its name.
        dtype=str(config.dtype).removeprefix("torch.") if config.dtype else None,
        weights_file=getattr(config, "transformers_weights", None),
    )


def _check_supported(fields: dict[str, Any]) -> None:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SetupError(
            f"The checkpoint's model_type is {model_type!r}; "
            f"genloop exports {', '.join(FAMILIES)}. It can serve an ONNX file "
            "that another exporter has made."
        )
    auto_map = fields.get("auto_map")
    if isinstance(auto_map, dict) and auto_map.keys() & {"AutoConfig", "AutoModelForCausalLM"}:
        raise SetupError(
            "The checkpoint's auto_map asks for remote code, which genloop never runs. If it is "
            f"an ordinary {model_type} model, remove auto_map from {_CONFIG}."
        )
    quantization = fields.get("quantization_config")
    is_mxfp4 = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    if quantization and not (is_mxfp4 and model_type == "gpt_oss"):
        raise SetupError("The checkpoint has a quantization_config. Use its unquantized original.")
    if fields.get("per_layer_config"):
        raise SetupError("The checkpoint has a per_layer_config, which genloop does not support.")
