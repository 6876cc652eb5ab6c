"""Writes the two folders that a checkpoint becomes."""

from pathlib import Path

from genloop.export.checkpoint import Checkpoint
from genloop.export.graph import StepGraph
from genloop.manifest import DeviceKind, Precision, write_manifest


def write_export(
    source: Path, generation: Path, step: Path, device: DeviceKind, precision: Precision | None
) -> None:
    """Fill the two models' version folders. Manifests come last: without one, nothing loads."""
    checkpoint = Checkpoint(source)
    graph = StepGraph(checkpoint.decoder, checkpoint.weights, device, precision)
    special_ids = checkpoint.save_tokenizer(generation)
    graph.save(step)
    write_manifest(step, graph.manifest)
    write_manifest(generation, special_ids)
