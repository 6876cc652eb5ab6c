"""Adds adapters to an exported graph, so that each token of a batch can have its own.

For each product, the A matrices of all the adapters are stacked, and so are their B matrices. A
token goes through all of A, a mask zeroes the ranks that belong to other adapters, and B's result
is added to the base model's. So the number of kernels does not depend on the number of adapters,
no shape depends on who is in the batch, and the base model's weights stay as they are.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from genloop.export.builder import Builder
from genloop.export.lora.adapter import Adapter, LowRank
from genloop.export.lora.base import BaseModel
from genloop.export.lora.sites import Site, find_sites
from genloop.export.rows import Array
from genloop.protocol import adapters as protocol
from genloop.protocol.manifest import GRAPH_FILE, StepManifest, read_manifest, write_manifest

_WEIGHTS_FILE = "adapters.onnx.data"
# Tensor cores need aligned rows.
_RANK_MULTIPLE = 16


class _Part(NamedTuple):
    """One adapter's update of one of a site's modules."""

    adapter: int
    update: LowRank
    ranks: slice
    outputs: slice


def add_adapters(step: Path, adapters: Mapping[str, Adapter], checkpoint: Path | None) -> None:
    """Rewrite the graph and the manifest in `step`. The adapters' weights get a file of their own.

    `checkpoint` is the one that the graph was exported from, if that is at hand.
    """
    manifest = read_manifest(step, StepManifest)
    model = ir.load(step / GRAPH_FILE)
    sites = list(find_sites(model.graph))
    for adapter in adapters.values():
        _check_fit(adapter, [site for site, _ in sites])
        _check_whole_tensors(adapter, checkpoint)
    builder = Builder(manifest.precision, False, model.graph, _WEIGHTS_FILE)
    graph = _AdaptedGraph(builder, model.graph, list(adapters.values()))
    for site, output in sites:
        graph.adapt(site, output)
    model.graph.sort()
    builder.save(step)
    write_manifest(step, replace(manifest, adapters=tuple(adapters)))


def _check_fit(adapter: Adapter, sites: Sequence[Site]) -> None:
    shapes = {name: (size, site.width) for site in sites for name, size in site.modules.items()}
    for module in adapter.updates:
        if module not in shapes and ".experts." in module:
            raise adapter.cannot_share("adapts experts")
        adapter.check_fit(module, shapes.get(module))


def _check_whole_tensors(adapter: Adapter, checkpoint: Path | None) -> None:
    base = BaseModel(checkpoint) if checkpoint and adapter.whole else None
    for name, tensor in adapter.whole.items():
        if not (base and base.has_same(name, tensor)):
            raise adapter.cannot_share(
                f"replaces all of {name!a}, as modules_to_save, added tokens and trained biases do"
            )


class _AdaptedGraph:
    def __init__(self, builder: Builder, graph: ir.Graph, adapters: Sequence[Adapter]) -> None:
        self._builder = builder
        self._graph = graph
        self._adapters = adapters
        self._values = ir.convenience.create_value_mapping(graph)
        self._token_adapters = builder.input(protocol.INPUT, ["tokens"])
        self._masks: dict[tuple[bytes, bool], ir.Value] = {}

    def adapt(self, site: Site, output: ir.Value) -> None:
        parts = self._parts(site)
        if not parts:
            return
        builder, x, name = self._builder, self._values[site.input], "+".join(site.modules)
        rank = -(-parts[-1].ranks.stop // _RANK_MULTIPLE) * _RANK_MULTIPLE
        read_a = functools.partial(_stacked_a, parts, rank, site.width)
        if site.kind == "embedding":
            a = builder.weight(f"{name}.lora_A", (site.width, rank), lambda: read_a().T)
            narrow = builder.op("Gather", a, x)
        else:
            a = builder.weight(f"{name}.lora_A", (rank, site.width), read_a)
            narrow = builder.op("Gemm", x, a, transB=1)
        # Not a product with the mask: another adapter's ranks may have overflowed to infinity.
        own = builder.op("Where", self._mask(site, parts, rank), narrow, builder.scalar(0))
        outputs = sum(site.modules.values())
        b = builder.weight(
            f"{name}.lora_B", (outputs, rank), lambda: _stacked_b(parts, outputs, rank) * site.scale
        )
        uses = list(output.uses())
        total = builder.op("Gemm", own, b, output, transB=1)
        for node, index in uses:
            node.replace_input_with(index, total)
        self._take_place_of(output, total)

    def _parts(self, site: Site) -> list[_Part]:
        parts: list[_Part] = []
        first_rank = first_output = 0
        for module, size in site.modules.items():
            outputs = slice(first_output, first_output + size)
            first_output += size
            for number, adapter in enumerate(self._adapters, 1):
                update = adapter.updates.get(module)
                if update:
                    ranks = slice(first_rank, first_rank + update.rank)
                    first_rank += update.rank
                    parts.append(_Part(number, update, ranks, outputs))
        return parts

    def _mask(self, site: Site, parts: Sequence[_Part], rank: int) -> ir.Value:
        """Which ranks each token uses. Most layers have the same ranks, and share their masks."""
        table = np.zeros((len(self._adapters) + 1, rank), np.bool_)
        for part in parts:
            table[part.adapter, part.ranks] = True
        builder, key = self._builder, (table.tobytes(), site.kind == "head")
        if key not in self._masks:
            numbers = self._token_adapters
            if site.kind == "head":
                numbers = builder.op("Gather", numbers, self._values["logit_rows"])
            name = f"lora_mask.{len(self._masks)}"
            masks = builder.stored(name, table.shape, ir.DataType.BOOL, lambda: table)
            self._masks[key] = builder.op("Gather", masks, numbers)
        return self._masks[key]

    def _take_place_of(self, old: ir.Value, new: ir.Value) -> None:
        """As a later site's input, and as an output of the graph."""
        assert old.name
        self._values[old.name] = new
        if old.is_graph_output():
            old.name, new.name = new.name, old.name
            new.type, new.shape = old.type, old.shape
            self._graph.outputs[self._graph.outputs.index(old)] = new


def _stacked_a(parts: Sequence[_Part], rank: int, width: int) -> Array:
    matrix = np.zeros((rank, width), np.float32)
    for part in parts:
        matrix[part.ranks] = part.update.read_a()
    return matrix


def _stacked_b(parts: Sequence[_Part], outputs: int, rank: int) -> Array:
    matrix = np.zeros((outputs, rank), np.float32)
    for part in parts:
        matrix[part.outputs, part.ranks] = part.update.read_scaled_b()
    return matrix
