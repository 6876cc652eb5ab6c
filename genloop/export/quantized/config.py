"""A checkpoint's `quantization_config`: which format its matrices are in, or why it is refused.

Which modules are quantized, and to how many bits, is read from the tensors themselves. So `ignore`
lists, `modules_to_not_convert` and GPTQ's `dynamic` rules hold without being matched to names.
"""

import logging
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import msgspec

from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Target

_log = logging.getLogger(__name__)

OTHER_COPY = (
    "Use the model's AWQ, GPTQ, FP8 or compressed-tensors copy, or its original with --quantize."
)
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class StoredFormat:
    method: Literal["awq", "gptq", "fp8", "compressed-tensors"]
    bits: int
    """Of a weight. Single layers may differ, so this serves only for estimates."""
    group: int = -1
    """How many of a row's weights share a scale, if the config has one such number."""
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale, where scales are by block."""
    zero_points_less_one: bool = False
    """Whether each zero point is stored less one, as GPTQ's first format has it."""

    def check_target(self, target: Target) -> None:
        if target.quantization:
            raise SetupError(
                f"The checkpoint is already quantized, with {self.method}, and --quantize would "
                "round it a second time. Leave the flag out, or give it the original checkpoint."
            )

    def warn_if_expanded(self, target: Target) -> None:
        if target.standard:
            _log.warning(
                "The standard graph has no quantized operators, so the %s weights are expanded "
                "to floats. genloop's own graph keeps them at their size.",
                self.method,
            )


class _Options(msgspec.Struct):
    """The fields of AWQ, GPTQ and FP8 configs, in their older spellings too."""

    bits: int = 4
    group_size: int = -1
    version: str | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    backend: str | None = None
    is_marlin_format: bool = False
    weight_block_size: tuple[int, int] | None = None


class _WeightArguments(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    block_structure: tuple[int, int] | str | None = None


class _Group(msgspec.Struct):
    weights: _WeightArguments | None = None
    format: str | None = None


class _CompressedOptions(msgspec.Struct):
    format: str | None = None
    config_groups: dict[str, _Group | list[str]] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_format(config: dict[str, Any]) -> StoredFormat | None:
    """`config` is the content of config.json. None means that the dense layers are floats."""
    fields = config.get("quantization_config") or config.get("compression_config")
    if not fields and isinstance(config.get("text_config"), dict):
        fields = config["text_config"].get("quantization_config")
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        _refuse("was quantized by MLX, whose packing genloop does not read")
    if not fields:
        return None
    if not isinstance(fields, dict):
        raise SetupError("The checkpoint's quantization_config must be a JSON object.")
    try:
        return _format_of(fields, config.get("model_type"))
    except msgspec.ValidationError as error:
        raise SetupError(f"The checkpoint's quantization_config is not valid: {error}.") from error


def _format_of(fields: dict[str, Any], model_type: object) -> StoredFormat | None:
    method = str(fields.get("quant_method")).lower()
    if method == "bitsandbytes" or fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        _refuse("was quantized by bitsandbytes, for whose number formats genloop has no kernels")
    match method:
        case "awq":
            return _awq(msgspec.convert(fields, _Options))
        case "gptq":
            return _gptq(msgspec.convert(fields, _Options))
        case "fp8":
            return StoredFormat("fp8", 8, block=msgspec.convert(fields, _Options).weight_block_size)
        case "compressed-tensors":
            return _compressed_tensors(msgspec.convert(fields, _CompressedOptions))
        case "mxfp4" if model_type == "gpt_oss":
            return None  # Only its experts are quantized, and their layer reads them.
    _refuse(
        f"has a quantization_config whose quant_method is {fields.get('quant_method')!r}, "
        "which genloop does not read"
    )


def _awq(options: _Options) -> StoredFormat:
    layout = (options.version or options.checkpoint_format or options.format or "gemm").lower()
    if options.backend == "llm-awq":
        layout = options.backend
    if layout != "gemm":
        _refuse(f"is packed for AWQ's {layout!r} kernel, and genloop reads the 'gemm' packing")
    if options.bits != 4:
        _refuse(f"has AWQ weights of {options.bits} bits, and genloop reads those of 4")
    return StoredFormat("awq", 4, options.group_size)


def _gptq(options: _Options) -> StoredFormat:
    layout = (options.checkpoint_format or options.format or "gptq").lower()
    if options.is_marlin_format:
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        _refuse(f"is in GPTQ's {layout!r} format, and genloop reads 'gptq' and 'gptq_v2'")
    if options.bits not in (4, 8):
        _refuse(f"has GPTQ weights of {options.bits} bits, and genloop reads those of 4 and 8")
    return StoredFormat(
        "gptq", options.bits, options.group_size, zero_points_less_one=layout == "gptq"
    )


def _compressed_tensors(options: _CompressedOptions) -> StoredFormat | None:
    sparse_format = (options.sparsity_config or {}).get("format", "dense")
    if sparse_format != "dense":
        _refuse(f"has sparse weights in the {sparse_format!r} format, which genloop does not read")
    if options.transform_config:
        _refuse("has a transform_config, whose rotations genloop does not apply")
    if not options.config_groups:
        return None  # Only its KV cache is quantized, or its weights are sparse floats.
    bits, blocks = 4, set()
    for group in options.config_groups.values():
        if isinstance(group, list) or not group.weights:
            continue
        layout, weights = group.format or options.format, group.weights
        if layout not in _COMPRESSED_FORMATS:
            known = ", ".join(_COMPRESSED_FORMATS)
            _refuse(f"is in compressed-tensors' {layout!r} format, and genloop reads {known}")
        if (weights.type, weights.num_bits) not in (("int", 4), ("int", 8), ("float", 8)):
            kind = f"{weights.num_bits}-bit {weights.type}"
            _refuse(f"has {kind} weights, and genloop reads int4, int8 and FP8")
        bits = max(bits, weights.num_bits)
        if weights.block_structure:
            blocks.add(_block_of(weights.block_structure))
    if len(blocks) > 1:
        _refuse("has blocks of several shapes, and genloop reads one shape in a checkpoint")
    return StoredFormat("compressed-tensors", bits, block=blocks.pop() if blocks else None)


def _block_of(structure: tuple[int, int] | str) -> tuple[int, int]:
    """Older configs spell it as "128x128"."""
    sizes = structure.split("x") if isinstance(structure, str) else structure
    block: tuple[int, int] = msgspec.convert(sizes, tuple[int, int], strict=False)
    return block


def _refuse(cause: str) -> NoReturn:
    raise SetupError(f"The checkpoint {cause}. {OTHER_COPY}")
