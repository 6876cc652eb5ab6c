"""`exported.tar.xz` has tiny random checkpoints, and the files that three exporters made of them.

The exporters were optimum-onnx 0.1.0, onnxruntime-genai 0.18.0 and mobius-onnx 0.1.0. A folder is
named EXPORTER-CHECKPOINT, and ends in -fp16 where it was made in fp16: by the last two, for CUDA.
The exporter called "older" is the same optimum with transformers 4.51.3 in place of 4.57.6.
The weights are rounded to a few values, so that they compress.
"""

import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ARCHIVE = Path(__file__).with_name("exported.tar.xz")


@dataclass(frozen=True)
class Exported:
    file: Path
    checkpoint: Path

    @property
    def tokenizer(self):
        """mobius writes none."""
        return (
            self.file.parent if self.file.with_name("tokenizer.json").exists() else self.checkpoint
        )

    def copy(self, folder):
        shutil.copytree(self.file.parent, folder / "copy")
        return Exported(folder / "copy" / self.file.name, self.checkpoint)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    return lambda name: Exported(
        root / "files" / name / "model.onnx", root / "checkpoints" / name.split("-")[1]
    )
