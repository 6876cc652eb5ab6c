"""A toolkit for any `model.py`, and genloop's own models, which are built on it.

This package can be imported only inside Triton's Python backend. The backend fills in
`triton_python_backend_utils` after it has imported the model, so nothing here may use that module
at import time. Exported repositories name the classes in `generation_model` and `step_model`, so
those two paths are part of the export format.
"""

from typing import TYPE_CHECKING, Any

from genloop.protocol.errors import ModelError, ModelTimeoutError
from genloop.triton.bls import Model
from genloop.triton.memory import limit_memory, release_memory
from genloop.triton.stream import ResponseStream, decoupled
from genloop.triton.tensors import as_array, as_cupy, as_numpy, to_tensor

if TYPE_CHECKING:
    from genloop.triton.generator import Generator

__all__ = [
    "Generator",
    "Model",
    "ModelError",
    "ModelTimeoutError",
    "ResponseStream",
    "as_array",
    "as_cupy",
    "as_numpy",
    "decoupled",
    "limit_memory",
    "release_memory",
    "to_tensor",
]


def __getattr__(name: str) -> Any:
    """`Generator` is imported on first use, so that the rest of the toolkit needs only NumPy."""
    if name != "Generator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from genloop.triton.generator import Generator

    return Generator
