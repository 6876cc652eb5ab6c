"""How large a checkpoint's exported weights will be, from its tensors' headers alone."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from genloop.export.decoder import Decoder
from genloop.export.graph import TOWERS
from genloop.export.quantize import BLOCK, WIDE_BLOCK
from genloop.export.quantized.config import StoredFormat
from genloop.export.quantized.product import is_expanded
from genloop.export.tensor_files import list_tensors
from genloop.export.weights import FLOATS, weight_files
from genloop.protocol.manifest import Quantization, Target

_LAYER = re.compile(r"\b(?:layers|h)\.(\d+)\.")
_MATRIX = re.compile(r"\.(q?weight|weight_packed)$")
_EMBEDDING = re.compile(r"embed_tokens|\bw[tp]e\.")


class TensorHeader(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int
    """Its bytes in the checkpoint."""


def read_headers(folder: Path, named_file: str | None) -> dict[str, TensorHeader]:
    return {
        name: TensorHeader(tensor.dtype, tensor.shape, tensor.size)
        for file in weight_files(folder, named_file)
        for name, tensor in list_tensors(folder / file).items()
    }


def exported_size(
    tensors: Mapping[str, TensorHeader],
    decoder: Decoder,
    stored: StoredFormat | None,
    target: Target,
) -> int:
    """In bytes. It leaves out rotary tables and repeated scales, so it errs on the low side."""
    float_bytes = 4 if target.device == "cpu" or target.precision == "fp32" else 2
    head_bytes = _quantized_bytes("int8", target)
    total = 0.0
    for name, tensor in tensors.items():
        if not _is_exported(name, decoder):
            continue
        count = math.prod(tensor.shape)
        if tensor.dtype not in FLOATS and stored and is_expanded(stored.bits, target):
            total += tensor.size * 8 / stored.bits * float_bytes if _MATRIX.search(name) else 0
        elif tensor.dtype not in FLOATS:
            total += tensor.size
        elif not target.quantization or len(tensor.shape) < 2 or _EMBEDDING.search(name):
            total += count * float_bytes
        elif "lm_head." in name:
            total += count * head_bytes
        else:
            total += count * _quantized_bytes(target.quantization, target)
    if target.quantization and decoder.tied:
        total += decoder.vocabulary * decoder.hidden * head_bytes
    return int(total)


def _is_exported(name: str, decoder: Decoder) -> bool:
    layer = _LAYER.search(name)
    if layer and int(layer[1]) >= decoder.layers:
        return False
    is_second_copy = decoder.tied and "lm_head." in name
    is_mask = name.endswith(".attn.bias")
    return not (is_second_copy or is_mask or TOWERS.match(name) or name.startswith("mtp."))


def _quantized_bytes(kind: Quantization, target: Target) -> float:
    """For one weight, with its share of a scale."""
    if kind == "fp8":
        return 1 + 4 / WIDE_BLOCK
    if target.device == "cpu":
        return (0.5 if kind == "int4" else 1) + 4 / BLOCK
    return 0.5 + 2 / BLOCK if kind == "int4" else 1 + 2 / WIDE_BLOCK
