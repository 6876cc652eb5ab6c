"""Where tensors really travel, as CUPTI sees it in the server and in both stubs."""

import functools
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest

from genloop import Client
from genloop.protocol.manifest import Target
from genloop.protocol.settings import Settings
from genloop.repository.exports import export_repository
from tests.support.checkpoints import save_tiny
from tests.support.processors import WATERMARK
from tests.support.seq2seq import save_tiny_seq2seq
from tests.support.serving import edit, export, metric, serve_stock

pytestmark = pytest.mark.gpu

VOCABULARY = 32768
STREAMS, TOKENS = 8, 50
LOGIT_BYTES = STREAMS * TOKENS * VOCABULARY * 2


@pytest.fixture(scope="module")
def tracer(tmp_path_factory):
    if not (nvcc := shutil.which("nvcc")):
        pytest.skip("the tracer needs nvcc")
    toolkit = Path(nvcc).resolve().parent.parent
    roots = [toolkit, toolkit / "extras/CUPTI", *(Path(p, "nvidia/cu13") for p in sys.path)]
    header = next(root / "include/cupti.h" for root in roots if (root / "include/cupti.h").exists())
    cupti = next(header.parent.parent.glob("lib*/libcupti.so.*"))
    library = tmp_path_factory.mktemp("tracer") / "trace_copies.so"
    subprocess.run(
        [
            *(
                "g++",
                "-shared",
                "-fPIC",
                "-o",
                library,
                Path(__file__).with_name("trace_copies.cpp"),
            ),
            *(
                f"-I{header.parent}",
                f"-I{toolkit / 'include'}",
                cupti,
                f"-Wl,-rpath,{cupti.parent}",
            ),
        ],
        check=True,
    )
    return library


@pytest.fixture
def copies(tracer, tmp_path, monkeypatch):
    """Serves a repository under the tracer, and gives the sizes of each kind of copy."""
    folder = tmp_path / "traces"
    folder.mkdir()
    monkeypatch.setenv("CUDA_INJECTION64_PATH", str(tracer))
    monkeypatch.setenv("COPY_TRACE_FOLDER", str(folder))

    def read():
        time.sleep(1)  # The tracer writes ten times a second.
        return {path: path.read_text().splitlines() for path in folder.iterdir()}

    def measure(repository, token_ids=True, prompt=(1, 2, 3), **more):
        with serve_stock(repository) as server, Client(server.url, token_ids=token_ids) as client:
            before = read()
            options = {"max_tokens": TOKENS, "ignore_eos": True, "top_p": 0.9, "top_k": 50}
            streams = [client.stream(prompt, **options | more) for _ in range(STREAMS)]
            assert sum(c.num_output_tokens for s in streams for c in s) == STREAMS * TOKENS
            sizes = defaultdict(list)
            for path, lines in read().items():
                for kind, size in map(str.split, lines[len(before.get(path, ())) :]):
                    sizes[kind].append(int(size))
            assert metric(server, "genloop_host_fallbacks_total") == 0
        print({kind: (len(sizes[kind]), sum(sizes[kind]), max(sizes[kind])) for kind in sizes})
        return sizes

    return measure


@pytest.fixture
def repository(tmp_path):
    save_tiny("llama", tmp_path / "checkpoint", vocab_size=VOCABULARY)
    return functools.partial(export, tmp_path / "checkpoint", tmp_path / "models", "cuda")


def test_by_default_logits_are_never_copied_and_ids_reach_the_host_only_as_they_are_sent(
    copies, repository
):
    models = repository()
    sizes = copies(models)
    # The deferred sends of token_ids. For the engine, the sampler writes pinned memory.
    assert sum(sizes["to_host"]) == STREAMS * TOKENS * 4
    assert sum(sizes["to_device"]) + sum(sizes["on_device"]) < LOGIT_BYTES / 50
    assert not copies(models, token_ids=False)["to_host"]


def test_by_dlpack_logits_stay_on_the_device_and_only_the_chosen_ids_reach_the_host(
    copies, repository
):
    sizes = copies(repository(sample_in="generation_model"))
    assert sum(sizes["to_host"]) == STREAMS * TOKENS * 4
    assert sum(sizes["to_device"]) < LOGIT_BYTES / 100
    assert sum(sizes["on_device"]) >= LOGIT_BYTES


ADD_A_VECTOR = f"""
import cupy

VECTOR = cupy.linspace(0, 1, {VOCABULARY}).astype(cupy.float16)


def add_a_vector(logits, rows):
    logits += VECTOR
    return logits
"""


@pytest.mark.parametrize("sample_in", ["step_model", "generation_model"])
def test_logits_processors_copy_nothing_to_the_host(copies, repository, tmp_path, sample_in):
    (tmp_path / "vector.py").write_text(ADD_A_VECTOR)
    processors = (f"{tmp_path}/vector.py:add_a_vector", WATERMARK)
    sizes = copies(repository(sample_in=sample_in, logits_processors=processors), token_ids=False)
    assert not sizes["to_host"]
    assert sum(sizes["to_device"]) < LOGIT_BYTES / 50


def test_the_trace_catches_logits_that_do_cross(copies, repository):
    models = repository(sample_in="generation_model")
    edit(models / "genloop/config.pbtxt", "gpus: [0] kind: KIND_GPU", "kind: KIND_CPU")
    assert sum(copies(models)["to_host"]) >= LOGIT_BYTES


def test_beams_send_only_their_candidates_to_the_host(copies, repository):
    sizes = copies(repository(), token_ids=False, num_beams=2)
    assert sum(sizes["to_host"]) < LOGIT_BYTES / 100
    assert max(sizes["to_host"]) < VOCABULARY


@pytest.mark.parametrize("num_beams", [1, 2])
def test_neither_an_encoders_output_nor_its_logits_reach_the_host(copies, tmp_path, num_beams):
    checkpoint = save_tiny_seq2seq("t5", tmp_path / "checkpoint", vocab_size=VOCABULARY)
    models = tmp_path / "models"
    export_repository(checkpoint, models, Settings(), Target("cuda", has_encoder=True))
    prompt = [1, 2, 3, 4] * 100
    sizes = copies(models, token_ids=False, prompt=prompt, num_beams=num_beams)
    smallest_output = len(prompt) * 3 * 8 * 4  # One layer's keys, of three heads of 8 in fp32.
    assert max(sizes["to_host"], default=0) < smallest_output
    assert sum(sizes["to_host"]) < LOGIT_BYTES / 100
