"""The checkpoint that an adapter is applied to, with its tensors under the adapter's names."""

from pathlib import Path

import numpy as np

from genloop.export.checkpoint import read_decoder
from genloop.export.lora.sites import HEAD, short_name
from genloop.export.rows import as_fp32
from genloop.export.tensor_files import StoredTensor, list_tensors
from genloop.export.weights import FLOATS, weight_files

HEAD_WEIGHT = f"{HEAD}.weight"
# Training may have held the model in another precision than the checkpoint's, such as bf16.
_RELATIVE_ROUNDING = 2**-7
_ABSOLUTE_ROUNDING = 1e-6
_ROWS_AT_ONCE = 4096


class BaseModel:
    def __init__(self, folder: Path) -> None:
        decoder = read_decoder(folder)
        self.folder = folder
        self.files = weight_files(folder, decoder.weights_file)
        self.tensors: dict[str, StoredTensor] = {}
        self.stored_names: dict[str, str] = {}
        for file in self.files:
            for name, tensor in list_tensors(folder / file).items():
                self.tensors[short_name(name)] = tensor
                self.stored_names[short_name(name)] = name
        self.embedding = short_name(f"{decoder.embedding}.weight")
        stored = {self.embedding, HEAD_WEIGHT} & self.tensors.keys()
        self.shares_head = decoder.tied and len(stored) == 1
        if self.shares_head:
            # Either may be the one that is stored.
            self.tensors[self.embedding] = self.tensors[HEAD_WEIGHT] = self.tensors[stored.pop()]
            self.stored_names.setdefault(self.embedding, f"{decoder.embedding}.weight")
            self.stored_names.setdefault(HEAD_WEIGHT, HEAD_WEIGHT)

    def has_same(self, name: str, tensor: StoredTensor) -> bool:
        """Whether an adapter's tensor is only a copy of this model's."""
        own = self.tensors.get(name)
        if not own or own.shape != tensor.shape or own.dtype not in FLOATS:
            return False
        for start in range(0, own.shape[0], _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, own.shape[0])
            first, second = (as_fp32(each.read_rows(start, stop)) for each in (own, tensor))
            if not np.allclose(first, second, _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING):
                return False
        return True
