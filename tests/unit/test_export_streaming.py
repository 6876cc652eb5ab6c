"""The export reads, converts and writes its weights in pieces."""

import json
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from genloop import SetupError
from genloop.export import rows, saving
from genloop.export.quantize import quantize_fp8
from genloop.export.weights import Weights
from genloop.protocol.manifest import WEIGHTS_FILE, Target
from genloop.protocol.settings import Settings
from genloop.repository.exports import export_repository
from tests.support.checkpoints import altered

# Prints how far the peak of resident memory rises while the weights are written, in bytes.
MEASURING = """
import pathlib, re, sys; sys.modules["torch"] = None
from genloop.export import saving
from genloop.export.checkpoint import read_decoder
from genloop.export.graph import StepGraph
from genloop.export.weights import Weights
from genloop.protocol.manifest import Target
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
saving._MAX_THREADS = 2
folder = pathlib.Path(sys.argv[1])
decoder, before = read_decoder(folder), peak()
StepGraph(decoder, Weights(folder), Target("cuda", "bf16")).save(folder)
print(peak() - before)
"""


def exported_weights(checkpoint, folder, target, progress=lambda _: None):
    export_repository(checkpoint, folder, Settings(), target, progress=progress)
    return (folder / "genloop_step/1" / WEIGHTS_FILE).read_bytes()


def test_peak_memory_is_far_below_even_one_large_tensor(tiny, tmp_path):
    vocabulary = 1 << 21
    folder = altered(tiny(), tmp_path / "large", vocab_size=vocabulary, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] = embedding = np.ones((vocabulary, 64), np.float16)
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    rise = subprocess.check_output([sys.executable, "-c", MEASURING, folder])
    assert (folder / WEIGHTS_FILE).stat().st_size > embedding.nbytes
    shutil.rmtree(folder)
    assert json.loads(rise) < embedding.nbytes / 3


@pytest.mark.parametrize("quantization", [None, "int4", "fp8"])
def test_the_size_of_the_pieces_changes_nothing(tiny, tmp_path, monkeypatch, quantization):
    target = Target("cuda", "bf16", quantization=quantization)
    whole = exported_weights(tiny(), tmp_path / "whole", target)
    monkeypatch.setattr(rows, "_WEIGHTS_AT_ONCE", 500)
    monkeypatch.setattr(saving, "_MEMORY_BOUND", 20_000)
    assert exported_weights(tiny(), tmp_path / "pieces", target) == whole


def test_a_long_export_reports_its_progress(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SECONDS_BETWEEN_REPORTS", 0)
    said = []
    size = len(exported_weights(tiny(), tmp_path, Target("cpu"), said.append))
    total = saving.decimal(size)
    assert len(set(said)) > 10
    assert said[-1] == f"Wrote {total} of {total} of weights"


def test_a_file_that_shrinks_during_the_export_is_named(tiny, tmp_path):
    folder = altered(tiny(), tmp_path / "checkpoint")
    weights = Weights(folder)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(SetupError, match=r"model\.safetensors was cut short"):
        weights.read("model.norm.weight")


def test_fp8_is_rounded_to_the_nearest_value_and_ties_to_even():
    exact = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    cases = np.stack([ties, np.nextafter(ties, 0), np.nextafter(ties, 448), exact[:-1], -ties])
    matrix = np.pad(cases, [(0, 0), (0, 2)], constant_values=448)
    values, scales = quantize_fp8(matrix)
    assert (scales == 1).all()
    assert values.tobytes() == matrix.astype(ml_dtypes.float8_e4m3fn).tobytes()
