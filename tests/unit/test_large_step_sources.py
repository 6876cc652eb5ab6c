"""What can be checked of the large-step kernels without a GPU."""

import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

from genloop.worker.kernels.large.sources import attention_source, forward_sources, rotation_source
from tests.support.decoders import SHAPES, random_decoder


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize(
    ("shape", "half"), [("large group", np.float16), ("gemma", ml_dtypes.bfloat16)]
)
def test_they_compile(tmp_path, shape, half):
    decoder, _ = random_decoder(SHAPES[shape], half, layers=1)
    sizes = decoder.layers[0].attention
    sources = forward_sources(decoder) | {
        "rotate_and_cache": rotation_source(decoder, sizes),
        "attention": attention_source(decoder, sizes, block_size=256, max_blocks=9),
    }
    for name, source in sources.items():
        (tmp_path / "kernel.cu").write_text(source)
        command = ["nvcc", "-std=c++17", "-arch=sm_80", "-ptx", "kernel.cu"]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert f".entry {name}(" in (tmp_path / "kernel.ptx").read_text()
