"""The tensors of a model that someone else made, for recognizing them one by one."""

from collections.abc import Mapping
from typing import NoReturn

from genloop.protocol.errors import SetupError
from genloop.protocol.tensor import Tensor

INTEGERS = ("INT32", "INT64")
FLOAT_BYTES = {"FP16": 2, "BF16": 2, "FP32": 4}
MASK_TYPES = (*INTEGERS, "BOOL", "FP16", "FP32")


class TensorSet:
    """A model's inputs or its outputs. Each is taken out of `remaining` as it is recognized."""

    def __init__(
        self, model: str, side: str, tensors: Mapping[str, tuple[str, tuple[int, ...]]]
    ) -> None:
        self.model = model
        self._side = side
        self.tensors = {name: Tensor(*tensor) for name, tensor in tensors.items()}
        self.remaining = list(tensors)

    def take(self, required: str | None, *usual: str) -> str | None:
        """Take the tensor that an override names, or else the one with a usual name, if any."""
        if required and required not in self.remaining:
            self.refuse(f"an {self._side} named {required}", self.remaining)
        name = required or next((name for name in self.remaining if name.lower() in usual), None)
        if name:
            self.remaining.remove(name)
        return name

    def take_only(self, what: str, override: str) -> str:
        if len(self.remaining) != 1:
            self.refuse(
                f"one {self._side} for the {what} (the override {override} names it)",
                self.remaining,
            )
        return self.remaining.pop()

    def check(self, name: str, dtypes: tuple[str, ...], ranks: list[int], shape: str) -> Tensor:
        tensor = self.tensors[name]
        if tensor.dtype not in dtypes or len(tensor.dims) not in ranks:
            self.refuse(f"{name} to be {' or '.join(dtypes)} {shape}", [name])
        return tensor

    def refuse(self, expected: str, names: list[str]) -> NoReturn:
        found = ", ".join(f"{name} {self.tensors[name]}" for name in names[:6]) or "none"
        more = f" and {len(names) - 6} more" if len(names) > 6 else ""
        raise SetupError(
            f"Of the model {self.model}, expected {expected}, and found {found}{more}."
        )
