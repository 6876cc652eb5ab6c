"""What is chosen for each compute capability. These are functions of a number, and need no GPU."""

import subprocess
from pathlib import Path

import pytest

from genloop import SetupError
from genloop.device.capability import missing_kernels, precision_for
from genloop.device.driver import compute_capabilities
from genloop.doctor.environment import gpu_finding
from genloop.protocol.limits import Limits
from genloop.worker.runtime import sizing
from tests.unit.test_runtime import Stepper
from tests.unit.test_sizing import MIB, MODEL

SCRIPT = Path(__file__).parents[2] / "scripts/environment.sh"
RUNTIMES = {"cuda13": "1.32.0", "cuda12": "1.26.0"}


def in_bash(line, *arguments):
    command = ["bash", "-euo", "pipefail", "-c", f'source "$0"; {line}', SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize(
    ("driver", "capability", "extra"),
    [
        ("580.65.06", "9.0", "cuda13"),
        ("580.65.06", "7.5", "cuda13"),
        ("580.65.06", "7.0", "cuda12"),
        ("580.65.06", "10.0", "cuda12"),
        ("580.65.06", "5.2", "cpu"),
        ("535.183.01", "8.0", "cuda12"),
        ("470.82.01", "8.0", "cpu"),
        ("580.65.06", "[N/A]", "cpu"),
        ("", "", "cpu"),
    ],
)
def test_the_script_chooses_an_extra(driver, capability, extra):
    assert in_bash('extra_for "$1" "$2"', driver, capability) == extra


@pytest.mark.parametrize("capability", [37, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120])
def test_the_script_and_the_package_agree(capability):
    usable = [extra for extra, v in RUNTIMES.items() if not missing_kernels(capability, v)]
    assert in_bash('extra_for 580.1 "$1"', str(capability / 10)) == [*usable, "cpu"][0]


@pytest.mark.parametrize(
    ("capability", "version", "level", "text"),
    [
        (90, "1.32.0", "ok", "GPU 1 has compute capability 9.0."),
        (75, "1.32.0", "ok", "no bf16"),
        (
            70,
            "1.32.1",
            "warning",
            "no kernels for compute capability 7.0. Install genloop's cuda12",
        ),
        (100, "1.32.0", "warning", "no kernels for compute capability 10.0"),
        (100, "1.33.0", "ok", "10.0"),
        (52, "1.26.0", "warning", "6.0 or later, not 5.2. Use --device cpu"),
    ],
)
def test_doctor_explains_a_gpu(capability, version, level, text):
    finding = gpu_finding(1, capability, version)
    assert finding.level == level
    assert text in finding.text


def test_there_is_no_bf16_before_ampere():
    assert [precision_for(75, asked) for asked in (None, "fp16", "fp32")] == [
        "fp16",
        "fp16",
        "fp32",
    ]
    assert [precision_for(80, asked) for asked in (None, "bf16")] == [None, "bf16"]
    with pytest.raises(SetupError, match=r"7\.5 has no bf16.*--dtype fp16"):
        precision_for(75, "bf16")


@pytest.mark.parametrize(("capability", "budget", "by_token"), [(75, 256, True), (80, 2048, False)])
def test_prompts_avoid_the_kernel_that_copies_the_cache(capability, budget, by_token):
    profile = sizing.cuda_profile(capability)
    capacity = sizing.size_cache(MODEL, Limits(), profile, free_memory=1000 * MIB)
    assert (capacity.prefill_tokens, profile.span_per_token) == (budget, by_token)


@pytest.mark.gpu
def test_the_driver_and_the_script_read_the_capability_that_cupy_does(cuda):
    assert compute_capabilities()[0] == cuda.compute_capability
    assert in_bash("first_gpu").split()[1] == str(cuda.compute_capability / 10)


@pytest.mark.gpu
def test_the_profile_for_older_gpus_gives_the_logits_of_transformers(tiny, monkeypatch):
    """Any GPU can run it, with the kernels that an older one is left with."""
    monkeypatch.setattr(sizing, "cuda_profile", lambda *_: sizing.CUDA_BEFORE_AMPERE)
    monkeypatch.setenv("ORT_DISABLE_FLASH_ATTENTION", "1")
    # With this off too, a step that would copy the cache fails.
    monkeypatch.setenv("ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION", "1")
    stepper = Stepper(tiny(), "fp16", lengths=[8, 16, 520], fused_kernels=False)
    stepper.check((0, 0, 2, 1), (1, 0, 9, 1))
    stepper.check((2, 0, 200, 0))
    stepper.check((0, 2, 1, 1), (2, 200, 256, 3), (1, 9, 1, 1))
    stepper.check((0, 3, 1, 1), (1, 10, 1, 1), (2, 456, 1, 1))
