"""The dialects, which are the sets of tensors that a generation model can have.

Triton checks each tensor's type and rank before the model sees it, so one model cannot serve both.
"""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from genloop.dialects import trtllm, vllm
from genloop.dialects.defaults import Defaults
from genloop.dialects.outputs import Call
from genloop.protocol.errors import SetupError
from genloop.protocol.settings import Settings
from genloop.protocol.tensor import Signature

DEFAULT_NAME = Settings.name


class Dialect(Protocol):
    """What a dialect's module defines."""

    MAX_BATCH: int
    INPUTS: Signature
    OUTPUTS: Signature

    def decode(
        self,
        tensors: Mapping[str, NDArray[Any]],
        parameters: str,
        requested: Collection[str],
        defaults: Defaults,
    ) -> Call: ...


DIALECTS: dict[str, Dialect] = {"vllm": vllm, "trtllm": trtllm}


def dialect_named(name: str) -> Dialect:
    if name not in DIALECTS:
        raise SetupError(f"dialect must be {' or '.join(DIALECTS)}, not {name!r}")
    return DIALECTS[name]
