"""Describes a step model that someone else has deployed."""

from pathlib import Path

from msgspec.structs import replace

from genloop.export.tokenizer import model_hints, with_encoder
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Callee, GenerationManifest
from genloop.protocol.model_config import CONFIG_FILE, read_config
from genloop.protocol.onnx_header import read_header
from genloop.protocol.resolution import as_loaded, called_graph


def describe_deployed(
    manifest: GenerationManifest, model: Path, encoder_name: str | None, tokenizer: Path
) -> GenerationManifest:
    """Add the signature of the model in the folder `model`, and that of its encoder if any."""
    callee, graph = _signature(model)
    hints = model_hints(graph.parent, tokenizer) if graph else model_hints(tokenizer)
    encoder = _signature(model.parent / encoder_name)[0] if encoder_name else None
    return with_encoder(manifest, replace(callee, **hints), encoder, tokenizer)


def check_has_model(repository: Path, name: str) -> None:
    if not (repository / name).is_dir():
        found = ", ".join(sorted(path.name for path in repository.glob("[!.]*/")))
        raise SetupError(f"{repository} has no model {name!r}. It has: {found or 'none'}.")


def _signature(model: Path) -> tuple[Callee, Path | None]:
    """It comes with the model's ONNX file, if it has one."""
    check_has_model(model.parent, model.name)
    graph = called_graph(model, read_config(model))
    callee = as_loaded(read_header(graph) if graph else Callee(inputs={}, outputs={}), model)
    if not (callee.inputs and callee.outputs):
        raise SetupError(f"{model / CONFIG_FILE} must list the model's inputs and outputs.")
    return callee, graph
