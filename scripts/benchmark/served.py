"""What runs on Triton: genloop in each placement, timed at the gRPC client, and a loop by hand."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tritonclient.grpc as triton
from adapters import write_adapters
from client import Client
from contender import Figures, Work, median_seconds

from genloop.launcher.installation import Installation
from genloop.launcher.launch import launch
from genloop.launcher.process import Server
from genloop.launcher.served import Served
from genloop.protocol.manifest import Quantization
from genloop.protocol.settings import Settings
from genloop.repository.adapter_cache import with_adapters
from genloop.repository.cache import cached_export
from genloop.repository.exports import link_repository
from genloop.repository.processors import add_processors


def through_bls(work: Work) -> Iterator[Figures]:
    """The default placement, where the step model samples."""
    with serving(work, "bls") as server, Client(work, server.url, server.log) as client:
        plan = client.sweep() | client.with_ids() | client.contexts() | client.prefill()
        if work.on_gpu:
            plan["stub_mebibytes"] = lambda: _gpu_memory(server, "genloop")
        yield from client.follow(plan)


def by_dlpack(work: Work) -> Iterator[Figures]:
    """BLS with the sampler in the generation model, which gets the logits by DLPack."""
    with (
        serving(work, "dlpack", sample_in="generation_model") as server,
        Client(work, server.url, server.log) as client,
    ):
        yield from client.follow(client.sweep() | client.with_ids())


def in_process(work: Work) -> Iterator[Figures]:
    with (
        serving(work, "in-process", in_process=True) as server,
        Client(work, server.url, server.log) as client,
    ):
        yield from client.follow(client.sweep() | client.with_ids() | client.contexts())


def quantized(kind: Quantization, work: Work) -> Iterator[Figures]:
    work = replace(work, quantization=kind, only=(1, 8, work.batch))
    with serving(work, kind) as server, Client(work, server.url, server.log) as client:
        yield from client.follow(client.levels())


def with_processor(work: Work) -> Iterator[Figures]:
    """The default placement, with a logits processor that adds one vector."""
    processor = f"{Path(__file__).with_name('add_vector.py')}:add_vector"
    work = replace(work, only=(1, work.batch))
    with (
        serving(work, "processor", logits_processors=(processor,)) as server,
        Client(work, server.url, server.log) as client,
    ):
        yield from client.follow(client.levels())


def with_lora(work: Work) -> Iterator[Figures]:
    """The default placement, with requests that take turns among several adapters."""
    adapters = write_adapters(work.shape, work.folder / "adapters")
    references = tuple(f"{name}={folder}" for name, folder in adapters.items())
    work = replace(work, only=(1, work.batch))
    with (
        serving(work, "lora", lora=references) as server,
        Client(work, server.url, server.log, list(adapters)) as client,
    ):
        yield from client.follow(client.levels())


def by_hand(work: Work) -> Iterator[Figures]:
    """The loop in `models`. It writes over the step model's cache, so it has its own server."""
    with (
        serving(work, "by-hand", more_models=Path(__file__).with_name("models")) as server,
        triton.InferenceServerClient(server.url) as client,
    ):

        def generate(tokens: int) -> None:
            inputs = [_tensor("prompt", work.prompts(1)), _tensor("max_tokens", tokens)]
            client.infer("by_hand", inputs)

        generate(1)
        yield {}
        seconds = median_seconds(lambda: generate(work.tokens), 2, least=1)
        yield {"tokens_per_second_1": work.tokens / seconds}


@contextlib.contextmanager
def serving(
    work: Work, name: str, more_models: Path | None = None, **settings: Any
) -> Iterator[Server]:
    folder = work.folder / name
    export = cached_export(str(work.checkpoint), work.target)
    chosen = Settings(limits=work.limits, **settings)
    link_repository(with_adapters(export, chosen, work.target), folder, chosen)
    add_processors(folder, chosen)
    if more_models:
        shutil.copytree(more_models, folder, dirs_exist_ok=True)
    with launch(Served(str(folder)), Installation.find()) as (server, _):
        yield server


def _tensor(name: str, value: Any) -> Any:
    array = np.array(value, np.int32).ravel()
    return triton.InferInput(name, array.shape, "INT32").set_data_from_numpy(array)


def _gpu_memory(server: Server, model: str) -> int | None:
    stubs = psutil.Process(server.process.pid).children(recursive=True)
    pids = {str(p.pid) for p in stubs if any(f"/{model}/1/" in word for word in p.cmdline())}
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return next((int(size) for pid, size in rows if pid in pids), None)
