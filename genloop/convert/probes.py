"""Runs an ONNX file and its converted export on the same prompts, and compares their logits."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from genloop.convert.graph import Floats, MismatchError
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import Precision

CHUNK_TOKENS = 96
DECODE_STEPS = 4
ROWS_A_CHUNK = 4
"""The logits of so many of a chunk's last positions are compared."""

_SHORT_PROMPTS = (3, 40)
# This crosses a block of the GPU's cache, and the length at which its kernels change.
_LONG_PROMPT = 600
_WIDEST_PROBED_WINDOW = 4096
_PAST_THE_WINDOW = 64
TOLERANCES: dict[Precision, float] = {"fp32": 0.001, "fp16": 0.05, "bf16": 0.25}
"""For the root mean square of the logits' differences, as a share of their standard deviation."""


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """What `probe_process` is to run."""

    side: Literal["file", "export"]
    path: str
    gpu: int | None
    head_size: int
    empty_pasts: list[int]
    texts: list[list[int]]
    """Token ids. The last few of each text are fed one at a time, as in decoding."""


def probe_texts(vocabulary: int, context: int, windows: Iterable[int | None]) -> list[list[int]]:
    reached = [w + _PAST_THE_WINDOW for w in windows if w and w <= _WIDEST_PROBED_WINDOW]
    prompts = (*_SHORT_PROMPTS, max([_LONG_PROMPT, *reached]))
    lengths = [min(prompt + DECODE_STEPS, context) for prompt in prompts]
    chance = np.random.default_rng(0)
    return [chance.integers(vocabulary, size=length).tolist() for length in lengths]


def steps(length: int) -> list[tuple[int, int]]:
    """Where each forward pass over a text starts and ends."""
    prompt = max(1, length - DECODE_STEPS)
    starts = [*range(0, prompt, CHUNK_TOKENS), *range(prompt, length)]
    return list(zip(starts, [*starts[1:], length], strict=True))


def run_probe(probe: Probe, scratch: Path) -> list[Floats]:
    """The logits of each text.

    They are computed in a process of its own, whose end gives back all of the device's memory.
    """
    result = scratch / f"{probe.side}.npz"
    done = subprocess.run(
        [sys.executable, "-P", "-m", "genloop.convert.probe_process", result],
        input=msgspec.json.encode(probe),
        # It imports what this process imports, whatever the working directory holds.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=False,
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"exit status {done.returncode}"
        raise SetupError(f"The {probe.side} could not be run on the probe prompts: {cause}")
    with np.load(result) as arrays:
        return [arrays[name] for name in arrays.files]


def check_agreement(theirs: list[Floats], ours: list[Floats], precision: Precision) -> float:
    """Return the largest difference, of any text's prompt or of its decoding."""
    differences = [
        _difference(expected[rows], found[rows])
        for expected, found in zip(theirs, ours, strict=True)
        for rows in (slice(-DECODE_STEPS), slice(-DECODE_STEPS, None))
        if len(expected[rows])
    ]
    largest = float(np.max(differences))
    if not largest <= TOLERANCES[precision]:  # This holds for NaN too.
        raise MismatchError(
            f"On probe prompts, the logits of genloop's graph differ from the file's by "
            f"{largest:.2%} of their spread, and {TOLERANCES[precision]:.1%} is allowed in "
            f"{precision}."
        )
    return largest


def _difference(expected: Floats, found: Floats) -> float:
    if expected.shape != found.shape:
        return np.inf
    with np.errstate(all="ignore"):
        # Adding one number to a whole row changes no probability, so each row's mean is left out.
        return float(np.sqrt((expected - found).var(axis=1).sum() / expected.var(axis=1).sum()))
