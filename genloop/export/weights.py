"""A checkpoint's safetensors files, read a few rows at a time."""

import logging
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from genloop.export.files import optional_json, read_json
from genloop.export.quantized.config import OTHER_COPY, read_format
from genloop.export.rows import Array, Rows, in_ranges
from genloop.export.tensor_files import StoredTensor, list_tensors
from genloop.export.weight_kinds import explain_files
from genloop.protocol.errors import SetupError

_log = logging.getLogger(__name__)

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
FLOATS = ("F64", "F32", "F16", "BF16")
# Older transformers saved these constants among the weights.
_BUFFERS = re.compile(r"(^|\.)(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")
# The scales with which other engines round a quantized model's activations and cache.
_ACTIVATION_SCALES = re.compile(r".*\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$")


class Weights:
    """Keeps count of what the graph takes, so that nothing in the checkpoint is silently left."""

    def __init__(self, folder: Path, named_file: str | None = None) -> None:
        self.format = read_format(optional_json(folder / "config.json"))
        # As in transformers, the index says only which files to open. A tensor that is in two of
        # them comes from the later one.
        self._tensors: dict[str, StoredTensor] = {}
        for name in weight_files(folder, named_file):
            self._tensors |= list_tensors(folder / name)
        self._claimed: dict[str, int] = {}  # How many parameters each holds.
        self._idle = 0
        self._ignored: set[str] = set()
        if (folder / "adapter_config.json").exists():
            _log.warning("%s has a PEFT adapter, which is not applied. --lora adds it.", folder)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def count(self) -> int:
        """The number of parameters that a token goes through, of those claimed so far."""
        return sum(self._claimed.values()) - self._idle

    def count_as_idle(self, parameters: int) -> None:
        """This many belong to the experts that a token's router does not choose."""
        self._idle += parameters

    def stored_name(self, name: str, prefix: str) -> str:
        """The tensor's name in this checkpoint, which may have left out the base model's prefix."""
        short = name.removeprefix(prefix)
        if short != name and short in self and name in self:
            raise SetupError(f"The checkpoint has both {name} and {short}. Remove one of them.")
        return short if short in self else name

    def drop_if_duplicate(self, name: str, original: str) -> bool:
        """Whether the two tensors are equal. If so, `name` is not reported as unused."""
        if self.dtype(name) not in FLOATS or self.shape(name) != self.shape(original):
            return False
        pairs = zip(self.rows(name).pieces, self.rows(original).pieces, strict=True)
        if not all(np.array_equal(first.read(), second.read()) for first, second in pairs):
            return False
        self._ignored.add(name)
        return True

    def ignore(self, start: re.Pattern[str]) -> bool:
        """Whether any tensor's name starts so. Those tensors are not reported as unused."""
        names = set(filter(start.match, self._tensors))
        self._ignored |= names
        return bool(names)

    def leave_out(self, name: str) -> None:
        """This tensor is not reported as unused."""
        self._ignored.add(name)

    def dtype(self, name: str) -> str:
        return self._tensor(name).dtype

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensor(name).shape

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        self._check_not_quantized(name)
        if (dtype := self.dtype(name)) not in FLOATS:
            raise SetupError(f"The tensor {name} is {dtype}; genloop reads {', '.join(FLOATS)}.")
        self.claim_packed(name, shape, dtype, math.prod(shape))

    def claim_packed(self, name: str, shape: tuple[int, ...], dtype: str, parameters: int) -> None:
        """For a part of a quantized matrix, whose elements are not one parameter each."""
        if self.dtype(name) != dtype:
            raise SetupError(f"The tensor {name} is {self.dtype(name)}; its format has {dtype}.")
        if (found := self.shape(name)) != shape:
            raise SetupError(f"The tensor {name} has shape {found}; config.json implies {shape}.")
        self._claimed[name] = parameters

    def read(self, name: str) -> Array:
        return self._tensor(name).read()

    def read_rows(self, name: str, start: int, stop: int) -> Array:
        return self._tensor(name).read_rows(start, stop)

    def rows(self, name: str) -> Rows[Array]:
        """The tensor in pieces, for one that may be large."""
        tensor = self._tensor(name)
        return in_ranges(tensor.shape[0], math.prod(tensor.shape[1:]), tensor.read_rows)

    def stacked_rows(self, name: str, first: int, count: int) -> Rows[Array]:
        """Some rows of a tensor that stacks matrices, counted across them all."""
        tensor = self._tensor(name)
        matrices, rows, *row_shape = tensor.shape
        flat = replace(tensor, shape=(matrices * rows, *row_shape))

        def read(start: int, stop: int) -> Array:
            return flat.read_rows(first + start, first + stop)

        return in_ranges(count, math.prod(row_shape), read)

    def warn_of_unclaimed(self) -> None:
        """transformers also loads such a checkpoint, with a warning."""
        if self.format and self.ignore(_ACTIVATION_SCALES):
            _log.warning(
                "The checkpoint's scales for activations and the KV cache are not used. Only its "
                "weights stay quantized."
            )
        left = self._tensors.keys() - self._claimed.keys() - self._ignored
        unused = [name for name in left if not _BUFFERS.search(name)]
        if unused:
            _log.warning(
                "The checkpoint has %d tensors that its config.json does not use, such as %a. "
                "They are left out.",
                len(unused),
                min(unused),
            )

    def _check_not_quantized(self, name: str) -> None:
        """A quantized matrix would otherwise be reported as missing, or as of a wrong type."""
        module = name.removesuffix(".weight")
        signs = (f"{module}.{part}" for part in ("qweight", "weight_packed", "weight_scale"))
        sign = next((sign for sign in signs if sign in self), None)
        if sign is None and name in self and self.dtype(name).startswith("F8"):
            sign = name
        if sign is None or (name in self and self.dtype(name) in FLOATS):
            return
        if self.format:
            raise SetupError(
                f"The checkpoint's {sign} is not in a layout that genloop reads for "
                f"{self.format.method}. {OTHER_COPY}"
            )
        raise SetupError(
            f"The checkpoint's {sign} is quantized, and config.json does not say how. Add its "
            "quantization_config there, with the quant_method. Older checkpoints have the other "
            "fields in quantize_config.json or quant_config.json."
        )

    def _tensor(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise SetupError(f"The checkpoint lacks the tensor {name}.")
        return self._tensors[name]


def entry_files(named_file: str | None) -> list[str]:
    """The files that may hold or list the weights. The first that exists is the one to read."""
    if named_file is None:
        return [_SINGLE, _INDEX]
    _check_inside(named_file, "transformers_weights in config.json")
    if not named_file.endswith((".safetensors", ".safetensors.index.json")):
        raise SetupError(f"transformers_weights names {named_file!r}, which is not safetensors.")
    return [named_file]


def weight_files(folder: Path, named_file: str | None) -> list[str]:
    """The names of the files that hold the weights. Shards need not have been downloaded yet."""
    candidates = entry_files(named_file)
    entry = next((name for name in candidates if (folder / name).exists()), None)
    if entry is None:
        explanation = explain_files(path.name for path in folder.iterdir())
        raise SetupError(f"{folder} has no {' or '.join(candidates)}. {explanation}")
    if entry.endswith(".safetensors"):
        return [entry]
    weight_map = read_json(folder / entry).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map):
        raise SetupError(f"{folder / entry} is not an index of shards: it has no weight_map.")
    for shard in weight_map.values():
        _check_inside(shard, str(folder / entry))
    return sorted(set(weight_map.values()))


def _check_inside(name: object, named_by: str) -> None:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise SetupError(f"{named_by} names {name!r}, which is not a file inside the checkpoint.")
