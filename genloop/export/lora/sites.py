"""Marks where in a graph each module of the checkpoint is computed, so adapters can come later."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec
import onnx_ir as ir

_KEY = "genloop.site"
# The wrappers around a text model differ between PEFT, checkpoints and versions of transformers.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)+")

HEAD = "lm_head"


class Site(msgspec.Struct, frozen=True):
    """A node whose output is that of these modules, side by side."""

    kind: Literal["linear", "head", "embedding"]
    """The head sees only the tokens that want logits, and an embedding's input is their ids."""
    input: str
    width: int
    modules: dict[str, int]
    """The output size of each, by its `short_name`."""
    scale: float = 1
    """A factor that has been folded into the weights, and so applies to an update too."""


def short_name(name: str) -> str:
    """What every saved form of a module's or a tensor's name ends with, such as `norm.weight`."""
    return _WRAPPERS.sub("", name)


def mark(
    output: ir.Value,
    x: ir.Value,
    width: int,
    modules: Mapping[str, int],
    kind: Literal["linear", "head", "embedding"] = "linear",
    scale: float = 1,
) -> ir.Value:
    """Note on the node that makes `output` that it applies these modules to `x`."""
    node = output.producer()
    assert node
    assert x.name
    sizes = {short_name(name): size for name, size in modules.items()}
    site = Site(kind, x.name, width, sizes, float(scale))
    node.metadata_props[_KEY] = msgspec.json.encode(site).decode()
    return output


def find_sites(graph: ir.Graph) -> Iterator[tuple[Site, ir.Value]]:
    """Each site with its output."""
    for node in graph:
        if _KEY in node.metadata_props:
            yield msgspec.json.decode(node.metadata_props[_KEY], type=Site), node.outputs[0]
