"""Writes the two folders that a checkpoint becomes."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from genloop.export.checkpoint import read_decoder
from genloop.export.graph import StepGraph
from genloop.export.saving import Progress
from genloop.export.tokenizer import save_tokenizer, with_encoder
from genloop.export.weights import Weights
from genloop.protocol.manifest import (
    ENCODER_FILE,
    GRAPH_FILE,
    TOKENIZER_FILE,
    Target,
    write_manifest,
)
from genloop.protocol.onnx_header import read_header


def write_export(
    source: Path, generation: Path, step: Path, target: Target, progress: Progress = lambda _: None
) -> None:
    """Fill the two models' version folders. Manifests come last: without one, nothing loads."""
    decoder = read_decoder(source)
    graph = StepGraph(decoder, Weights(source, decoder.weights_file), target)
    manifest = save_tokenizer(source, generation)
    graph.save(step, progress)
    if target.standard:
        context = decoder.context if decoder.limits_context else None
        encoder = read_header(step / ENCODER_FILE) if decoder.encoder else None
        callee = replace(read_header(step / GRAPH_FILE), context=context)
        manifest = with_encoder(manifest, callee, encoder, source)
    else:
        # The step model samples, and its grammars need the vocabulary.
        (step / TOKENIZER_FILE).parent.mkdir()
        shutil.copyfile(generation / TOKENIZER_FILE, step / TOKENIZER_FILE)
    write_manifest(step, replace(graph.manifest, end_ids=manifest.end_ids))
    write_manifest(generation, manifest)


def write_draft_model(
    source: Path, step: Path, target: Target, progress: Progress = lambda _: None
) -> None:
    """With its tokenizer, which is only ever compared with that of the model it drafts for."""
    decoder = read_decoder(source)
    graph = StepGraph(decoder, Weights(source, decoder.weights_file), target)
    save_tokenizer(source, step)
    graph.save(step, progress)
    write_manifest(step, graph.manifest)
