"""Writes the checkpoint that a base model and one adapter make together."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from genloop.export.files import read_json
from genloop.export.lora.adapter import Adapter, LowRank, read_finite
from genloop.export.lora.base import HEAD_WEIGHT, BaseModel
from genloop.export.rows import Array, as_fp32
from genloop.export.weights import FLOATS
from genloop.protocol.errors import SetupError

_INDEX = "model.safetensors.index.json"


def write_merged(adapter: Adapter, base: BaseModel, folder: Path, in_fp32: bool) -> None:
    """Write the weights and config.json. Tensors that do not change stay in the base's files.

    Those that change are written one at a time, in their old type unless `in_fp32`.
    """
    config = read_json(base.folder / "config.json")
    # Only GPT-2 stores its matrices [in, out]. An adapter's fan_in_fan_out is no guide to that,
    # since PEFT sets it by the last module that it adapts.
    merger = _Merger(adapter, base, stores_transposed=config["model_type"] == "gpt2")
    # Where two files have a tensor, the one whose name comes later counts.
    places = {}
    for number, file in enumerate(base.files):
        places[file] = f"base-{number:06}.safetensors"
        (folder / places[file]).symlink_to((base.folder / file).absolute())
    for number, name in enumerate(merger.changed_names()):
        stored_name, values = base.stored_names[name], merger.read(name)
        if not in_fp32:
            values = values.astype(base.tensors[name].read_rows(0, 0).dtype)
        places[stored_name] = f"merged-{number:06}.safetensors"
        save_file({stored_name: np.ascontiguousarray(values)}, folder / places[stored_name])
    (folder / _INDEX).write_text(json.dumps({"weight_map": places}))
    config.pop("transformers_weights", None)
    if base.embedding in adapter.whole:
        _text_config(config)["vocab_size"] = adapter.whole[base.embedding].shape[0]
    (folder / "config.json").write_text(json.dumps(config))


def _text_config(config: dict[str, Any]) -> Any:
    return config.get("text_config", config)


class _Merger:
    def __init__(self, adapter: Adapter, base: BaseModel, stores_transposed: bool) -> None:
        self._adapter = adapter
        self._base = base
        self._stores_transposed = stores_transposed
        self._updates = {f"{module}.weight": update for module, update in adapter.updates.items()}
        unknown = adapter.whole.keys() - base.tensors.keys()
        if unknown:
            raise adapter.misfit(f"It has the tensor {min(unknown)!a}, which this model lacks.")
        for module in adapter.updates:
            self._check(module)

    def changed_names(self) -> list[str]:
        names = self._updates.keys() | self._adapter.whole.keys()
        pair = {self._base.embedding, HEAD_WEIGHT}
        if self._base.shares_head and names & pair:
            names |= pair  # In PEFT, a change to one of the two leaves the other as it was.
        return sorted(names)

    def read(self, name: str) -> Array:
        whole = self._adapter.whole.get(name)
        values = read_finite(whole) if whole else as_fp32(self._base.tensors[name].read())
        if name in self._updates:
            _apply(self._updates[name], values.T if self._is_transposed(name) else values)
        return values

    def _check(self, module: str) -> None:
        name = f"{module}.weight"
        tensor = self._adapter.whole.get(name) or self._base.tensors.get(name)
        is_packed = not tensor and any(each.startswith(f"{module}.") for each in self._base.tensors)
        if is_packed or (tensor and tensor.dtype not in FLOATS):
            raise SetupError(
                f"The adapter in {self._adapter.folder} cannot be merged into quantized weights. "
                "Serve its base model, and add it with --lora."
            )
        order = -1 if self._is_transposed(name) else 1
        self._adapter.check_fit(module, tensor.shape[::order] if tensor else None)

    def _is_transposed(self, name: str) -> bool:
        return self._updates[name].is_embedding or (self._stores_transposed and name != HEAD_WEIGHT)


def _apply(update: LowRank, matrix: Array) -> None:
    """Change a matrix that is [out, in], in place."""
    matrix += update.read_scaled_b() @ update.read_a()
    if update.magnitude:
        lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
        matrix *= read_finite(update.magnitude).reshape(-1, 1) / lengths
