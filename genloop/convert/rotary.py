"""Reads a rotary embedding, and finds the rope parameters that give its angles."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.convert.graph import Floats, Graph, MismatchError, input_of, refuse
from genloop.convert.masks import check_positions

_ANGLE_ROUNDING = 5e-7
"""The relative error of an angle that was worked out in float32."""


@dataclass(frozen=True)
class Rotary:
    """The constants that hold the angles: a table of cosines and one of sines, or frequencies."""

    constants: tuple[ir.Value, ...]

    def arrays(self, graph: Graph) -> list[Floats]:
        if len(self.constants) == 2:
            return [graph.weight(table, rank=2) for table in self.constants]
        return [graph.weight(self.constants[0], rank=3).reshape(-1)]

    def head_size(self, graph: Graph) -> int:
        return 2 * int(self.arrays(graph)[0].shape[-1])


def from_tables(graph: Graph, cos: ir.Value | None, sin: ir.Value | None) -> Rotary:
    for table in (cos, sin):
        graph.weight(table, rank=2)
    return Rotary((graph.source(cos), graph.source(sin)))


def read_rotation(graph: Graph, value: ir.Value | None) -> tuple[Rotary | None, ir.Value | None]:
    """The rotary embedding that computes `value`, if any does, and its input."""
    node = graph.find(value, "RotaryEmbedding")
    if node is not None:
        return _fused(graph, node), node.inputs[0]
    node = graph.find(value, "Add")
    if node is None or graph.find(node.inputs[0], "Mul") is None:
        return None, value

    # x * cos + concat(-second half of x, first half of x) * sin
    x, cos = graph.need(node.inputs[0], "Mul").inputs
    turned, sin = graph.need(node.inputs[1], "Mul").inputs
    halves = graph.need(turned, "Concat")
    if len(halves.inputs) != 2:
        refuse(halves, "does not join two halves")
    for half in (graph.need(halves.inputs[0], "Neg").inputs[0], halves.inputs[1]):
        cut = graph.need(half, "Slice")
        graph.check_same(cut.inputs[0], x)
        graph.check_sizes(*cut.inputs[1:])
    doubled = _angles(graph, cos, "Cos")
    graph.check_same(_angles(graph, sin, "Sin"), doubled)
    angles, *copies = graph.need(doubled, "Concat").inputs
    for copy in copies:
        graph.check_same(copy, angles)
    frequencies, positions = graph.need(angles, "MatMul").inputs
    check_positions(graph, positions)
    return Rotary((graph.source(frequencies),)), x


def _angles(graph: Graph, value: ir.Value | None, kind: str) -> ir.Value | None:
    if graph.find(value, "Mul") is not None:
        value = graph.operand(value, "Mul", 1)
    return graph.need(value, kind).inputs[0]


def _fused(graph: Graph, node: ir.Node) -> Rotary:
    if node.domain:
        check_positions(graph, node.inputs[1])
        return from_tables(graph, node.inputs[2], node.inputs[3])
    if input_of(node, 3) is not None:
        check_positions(graph, node.inputs[3])
        return from_tables(graph, node.inputs[1], node.inputs[2])
    cos, sin = (graph.need(rows, "Gather") for rows in node.inputs[1:3])
    for gather in (cos, sin):
        check_positions(graph, gather.inputs[1])
    return from_tables(graph, cos.inputs[0], sin.inputs[0])


def rope_parameters(arrays: list[Floats]) -> dict[str, Any]:
    """The config's rope parameters that give these tables at every position, or frequencies."""
    found = arrays[0].astype(np.float64) if len(arrays) == 1 else _frequencies(*arrays)
    if len(found) > 1 and (found > 0).all() and (np.diff(found) < 0).all():
        tried = set()  # Many candidates are the same, such as all those whose factor is 1.
        for parameters, frequencies in _candidates(found):
            if frequencies.tobytes() not in tried and _reproduces(frequencies, arrays):
                return parameters
            tried.add(frequencies.tobytes())
    raise MismatchError("Its rotary angles are not those of default, linear or llama3 rope.")


def _frequencies(cos: Floats, sin: Floats) -> Floats:
    """Estimate the tables' frequencies. Each later row corrects what the one before it gave."""
    frequencies, position = np.zeros(cos.shape[1]), 1
    while cos.shape == sin.shape and position < len(cos):
        angles = np.arctan2(sin[position], cos[position], dtype=np.float64)
        turns = np.round((frequencies * position - angles) / (2 * np.pi))
        frequencies = (angles + 2 * np.pi * turns) / position
        position *= 2
    return frequencies


def _candidates(found: Floats) -> Iterator[tuple[dict[str, Any], Floats]]:
    """Likely parameters with their frequencies, the roundest numbers first."""
    count = len(found)
    # Theta follows from two neighbours that are scaled alike, as the first or the last two are.
    ratios = (found[0] / found[1], found[-2] / found[-1])
    for digits, ratio in itertools.product(range(1, 9), ratios):
        theta = float(f"{ratio**count:.{digits}g}")
        plain = theta ** -(np.arange(count) / count)
        yield {"rope_type": "default", "rope_theta": theta}, plain
        factor = float(f"{1 / found[0]:.{digits}g}")
        yield {"rope_type": "linear", "rope_theta": theta, "factor": factor}, plain / factor
        factor = float(f"{plain[-1] / found[-1]:.{min(digits, 2)}g}")
        for original in (2**power for power in range(5, 18)):
            stretch = np.interp(original * plain / (2 * np.pi), (1, 4), (1 / factor, 1))
            parameters = {
                "rope_type": "llama3",
                "rope_theta": theta,
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": original,
            }
            yield parameters, plain * stretch


def _reproduces(frequencies: Floats, arrays: list[Floats]) -> bool:
    if len(arrays) == 1:
        return np.allclose(frequencies, arrays[0], rtol=_ANGLE_ROUNDING, atol=0)
    cos, sin = arrays
    rounding = float(np.finfo(cos.dtype).eps)

    def matches(positions: Floats) -> bool:
        angles = np.outer(positions, frequencies)
        errors = abs(np.cos(angles) - cos[positions]), abs(np.sin(angles) - sin[positions])
        return bool((np.maximum(*errors) <= 2 * rounding + angles * _ANGLE_ROUNDING).all())

    # Two rows rule out nearly every wrong candidate, and a whole table can have millions of angles.
    return matches(np.array([1, len(cos) - 1])) and matches(np.arange(len(cos)))
