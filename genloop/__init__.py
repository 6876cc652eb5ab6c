"""Streaming text generation on NVIDIA Triton Inference Server.

The names below are the package's public interface. Its submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING

from genloop.protocol.errors import (
    GenerationError,
    GenloopError,
    InvalidRequestError,
    OverloadedError,
    SetupError,
    UnavailableError,
)
from genloop.protocol.request import FinishReason, Logprob, Segment

if TYPE_CHECKING:
    from genloop.client import AsyncClient, AsyncStream, Chunk, Client, Completion, Stream, ToolCall

__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Chunk",
    "Client",
    "Completion",
    "FinishReason",
    "GenerationError",
    "GenloopError",
    "InvalidRequestError",
    "Logprob",
    "OverloadedError",
    "Segment",
    "SetupError",
    "Stream",
    "ToolCall",
    "UnavailableError",
]


def __getattr__(name: str) -> object:
    # The clients load on first use, so that a model's process never imports gRPC.
    if name in __all__:
        return getattr(importlib.import_module("genloop.client"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
