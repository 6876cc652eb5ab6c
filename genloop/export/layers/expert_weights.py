"""Finds the experts' matrices, in each of the layouts that checkpoints store them in.

ONNX Runtime wants two matrices for an expert, both `[out, in]`: one whose rows belong to the gate
and the up projection in turn, and the down projection.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.export.network import Network

Array = NDArray[Any]
Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Matrices:
    """One matrix of every expert."""

    name: str
    shape: Shape
    read: Callable[[int], Array]
    """Takes an expert's index."""


def find_matrices(net: Network, module: str, count: int, size: int) -> tuple[Matrices, Matrices]:
    """From a module for each expert, as on the Hub, or from tensors that stack the experts."""
    hidden = net.decoder.hidden
    gate_up_shape, down_shape = (count, 2 * size, hidden), (count, hidden, size)
    if net.stored(f"{module}.gate_up_proj") in net.weights:
        halves = _stacked(net, f"{module}.gate_up_proj", gate_up_shape)
        down = _stacked(net, f"{module}.down_proj", down_shape)

        def read(expert: int) -> Array:
            return _interleaved(np.split(halves(expert), 2))
    else:
        is_mixtral = net.stored(f"{module}.0.w1.weight") in net.weights
        parts = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
        gate, up = (_separate(net, module, part, (count, size, hidden)) for part in parts[:2])
        down = _separate(net, module, parts[2], down_shape)

        def read(expert: int) -> Array:
            return _interleaved([gate(expert), up(expert)])

    return (
        Matrices(f"{module}.gate_up_proj", gate_up_shape, read),
        Matrices(f"{module}.down_proj", down_shape, down),
    )


def find_gpt_oss_matrices(
    net: Network, module: str, count: int, size: int
) -> tuple[Matrices, Matrices]:
    """gpt-oss interleaves the gate and the up projection itself, and stores `[in, out]`."""

    def find(name: str, rows: int, width: int) -> Matrices:
        read = _stacked(net, name, (count, width, rows))
        return Matrices(name, (count, rows, width), lambda expert: read(expert).T)

    hidden = net.decoder.hidden
    gate_up = find(f"{module}.gate_up_proj", 2 * size, hidden)
    return gate_up, find(f"{module}.down_proj", hidden, size)


def _stacked(net: Network, name: str, shape: Shape) -> Callable[[int], Array]:
    name = net.stored(name)
    net.weights.claim(name, shape)
    return lambda expert: net.weights.read(name)[expert]


def _separate(net: Network, module: str, part: str, shape: Shape) -> Callable[[int], Array]:
    names = [net.stored(f"{module}.{expert}.{part}.weight") for expert in range(shape[0])]
    for name in names:
        net.weights.claim(name, shape[1:])
    return lambda expert: net.weights.read(names[expert])


def _interleaved(matrices: Sequence[Array]) -> Array:
    return np.stack(matrices, axis=1).reshape(-1, matrices[0].shape[1])
