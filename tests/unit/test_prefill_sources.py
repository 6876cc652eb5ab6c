"""What can be checked of the prefill kernels without a GPU."""

import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

from genloop.worker.kernels.prefill.sources import layer_sources
from tests.support.decoders import SHAPES, random_decoder


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize(
    ("shape", "half"), [("large group", np.float16), ("gemma", ml_dtypes.bfloat16)]
)
def test_they_compile(tmp_path, shape, half):
    decoder, _ = random_decoder(SHAPES[shape], half, layers=1)
    for name, source in layer_sources(decoder, decoder.layers[0]).items():
        (tmp_path / "kernel.cu").write_text(source)
        command = ["nvcc", "-std=c++17", "-arch=sm_80", "-ptx", "kernel.cu"]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert f".entry {name}(" in (tmp_path / "kernel.ptx").read_text()
