"""Refuses the checkpoints that genloop cannot export, with the cause and the nearest route."""

from collections.abc import Collection
from typing import Any

from genloop.export.files import has_encoder
from genloop.export.quantized.config import read_format
from genloop.protocol.errors import SetupError

_ONNX_ROUTE = (
    "Export it to ONNX with another tool, such as `optimum-cli export onnx --task "
    "text-generation-with-past`, and give genloop that file."
)
_ENCODER_TASKS = (
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
)


def check_config(config: dict[str, Any], families: Collection[str]) -> None:
    """`config` is the content of config.json."""
    model_type, auto_map = config.get("model_type"), config.get("auto_map")
    own_classes = auto_map.keys() if isinstance(auto_map, dict) else set()
    has_remote_code = bool(own_classes & {"AutoConfig", "AutoModelForCausalLM"})
    if not isinstance(model_type, str) or model_type not in families:
        raise SetupError(_why_no_family(config, families, has_remote_code))
    if has_remote_code:
        raise SetupError(
            "The checkpoint's auto_map asks for remote code, which genloop never runs. If it is "
            f"an ordinary {model_type} model, remove auto_map from config.json."
        )
    if has_encoder(config):
        _check_generates(config)
    read_format(config)


def _check_generates(config: dict[str, Any]) -> None:
    """The same model_type stands for a classifier, or for one half alone."""
    classes = _classes(config)
    whole = ("ForConditionalGeneration", "WithLMHeadModel", "BartModel", "T5Model", "WhisperModel")
    if classes and not any(name.endswith(whole) for name in classes):
        raise SetupError(
            f"The checkpoint is a {classes[0]}, and not an encoder with a decoder that generates. "
            "Export it to ONNX, and serve it on Triton's onnxruntime backend."
        )


def _why_no_family(config: dict[str, Any], families: Collection[str], has_remote_code: bool) -> str:
    # These tables take a second to import, and only a refusal needs them.
    from transformers.models.auto import modeling_auto as kinds

    model_type = config.get("model_type")
    start, key = f"The checkpoint's model_type is {model_type!r}", str(model_type)
    classes = _classes(config)
    generates = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes)
    is_seq2seq = key in kinds.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES and not generates
    if config.get("is_encoder_decoder", is_seq2seq):
        return (
            f"{start}. Of the encoder-decoder models, genloop exports bart, t5 and whisper. Export "
            "this one with `optimum-cli export onnx --task text2text-generation-with-past`, and "
            "give genloop its decoder_model_merged.onnx."
        )
    is_encoder = key in kinds.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not generates
    if is_encoder or (not generates and any(name.endswith(_ENCODER_TASKS) for name in classes)):
        return (
            f"{start}, a model that encodes or classifies a text and does not continue it. It "
            "needs no generation loop: export it to ONNX and serve it on Triton's onnxruntime "
            "backend."
        )
    if has_remote_code:
        return (
            f"{start}, which is defined by remote code, and genloop never runs that. {_ONNX_ROUTE}"
        )
    return f"{start}; genloop exports {', '.join(families)}. {_ONNX_ROUTE}"


def _classes(config: dict[str, Any]) -> list[str]:
    architectures = config.get("architectures")
    return [str(name) for name in architectures] if isinstance(architectures, list) else []
