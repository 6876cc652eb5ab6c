"""A checkpoint's safetensors files, read one tensor at a time."""

import json
import math
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16", which safetensors asks for)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from genloop.errors import SetupError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")
# Older transformers saved these constants among the weights.
_BUFFERS = re.compile(r"(^|\.)(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")


class Weights:
    """Keeps count of what the graph takes, so that nothing in the checkpoint is silently left."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}
        for path in _weight_files(folder):
            try:
                file: Any = safe_open(path, framework="numpy")
            except (OSError, SafetensorError) as error:
                raise SetupError(f"{path} cannot be read ({error}). Fetch it again.") from error
            self._files |= dict.fromkeys(file.keys(), file)
        self._unclaimed = {name for name in self._files if not _BUFFERS.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def count(self) -> int:
        return sum(math.prod(self._header(name).get_shape()) for name in self._files)

    def dtype(self, name: str) -> str:
        return str(self._header(name).get_dtype())

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        if (dtype := self.dtype(name)) not in _FLOATS:
            raise SetupError(f"The tensor {name} is {dtype}; genloop reads {', '.join(_FLOATS)}.")
        if (found := tuple(self._header(name).get_shape())) != shape:
            raise SetupError(f"The tensor {name} has shape {found}; config.json implies {shape}.")
        self._unclaimed.discard(name)

    def read(self, name: str) -> NDArray[Any]:
        values: NDArray[Any] = self._files[name].get_tensor(name)
        return values

    def check_all_claimed(self) -> None:
        if self._unclaimed:
            raise SetupError(
                f"The checkpoint has {len(self._unclaimed)} tensors that its architecture does "
                f"not use, such as {min(self._unclaimed)}, so genloop cannot reproduce it."
            )

    def _header(self, name: str) -> Any:
        if name not in self._files:
            raise SetupError(f"The checkpoint lacks the tensor {name}.")
        return self._files[name].get_slice(name)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise SetupError(
            f"{folder} has neither {_SINGLE} nor {_INDEX}. Pickled weights are never loaded, "
            "because they can run code: save the checkpoint as safetensors."
        )
    try:
        shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / shard for shard in sorted(set(shards))]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{folder / _INDEX} is not an index of shards ({error!r}).") from error
