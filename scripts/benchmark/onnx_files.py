"""ONNX files that are not genloop's own graph: converted, hosted as they are, and deployed."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from client import Client
from contender import Figures, Work
from genai_file import write_genai_file
from msgspec import structs

from genloop.launcher.installation import Installation
from genloop.launcher.launch import launch
from genloop.launcher.served import Served
from genloop.protocol.limits import Limits
from genloop.protocol.manifest import GRAPH_FILE
from genloop.protocol.settings import Settings
from genloop.repository.cache import cached_export

_STANDARD_STREAMS = 16


def converted(work: Work) -> Iterator[Figures]:
    graph = write_genai_file(work.checkpoint, work.folder / "genai")
    work = replace(work, only=(1, work.batch))
    said: list[str] = []
    served = Served(str(graph), Settings(limits=work.limits), work.device)
    with launch(served, Installation.find(), progress=said.append) as (server, _):
        if not any("converted to genloop's own graph" in line for line in said):
            raise RuntimeError(f"The file was not converted: {' '.join(said)}")
        with Client(work, server.url, server.log) as client:
            yield from client.follow(client.levels())


def hosted(work: Work) -> Iterator[Figures]:
    """The standard graph beside the worker, which keeps its past."""
    return _standard(work, Settings(limits=Limits(max_streams=_STANDARD_STREAMS)))


def deployed(work: Work) -> Iterator[Figures]:
    """The standard graph as a model of its own, so that its past crosses BLS at every step."""
    limits = Limits(max_streams=_STANDARD_STREAMS)
    return _standard(work, Settings(limits=limits, sample_in="generation_model"))


def _standard(work: Work, settings: Settings) -> Iterator[Figures]:
    target = structs.replace(work.target, backend="onnxruntime")
    graph = Path(cached_export(str(work.checkpoint), target), "genloop_step/1", GRAPH_FILE)
    tokenizer = str(work.checkpoint)
    served = Served(str(graph), settings, work.device, tokenizer=tokenizer, convert=False)
    with (
        launch(served, Installation.find()) as (server, _),
        Client(replace(work, only=(1, _STANDARD_STREAMS)), server.url, server.log) as client,
    ):
        yield from client.follow(client.levels())
