"""The `genloop` command, as a process."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from genloop import SetupError
from genloop.launcher.installation import Installation
from genloop.protocol.manifest import Target
from genloop.repository.cache import cached_export
from tests.support.oracle import Oracle
from tests.support.serving import export

GENLOOP = [sys.executable, "-m", "genloop"]
ANY_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]


def genloop(*arguments, typed="", **environment):
    command, environment = [*GENLOOP, *map(str, arguments)], os.environ | environment
    return subprocess.run(command, input=typed, capture_output=True, text=True, env=environment)


def refusal(*arguments, **environment):
    """The one line that explains why the command failed."""
    result = genloop(*arguments, **environment)
    assert (result.returncode, result.stdout) == (1, "")
    *progress, line = result.stderr.splitlines()
    assert all(text.startswith(("Fetching", "Starting")) for text in progress)
    return line


@pytest.fixture
def checkpoint(tiny):
    cached_export(str(tiny()), Target("cpu"))
    return tiny()


def test_generate_prints_the_text_and_nothing_else(checkpoint, device):
    result = genloop(
        "generate",
        "Hello",
        "--model",
        checkpoint,
        "--max-tokens=1",
        "--temperature=0",
        "--device",
        device,
    )
    oracle = Oracle(checkpoint)
    expected = oracle.tokenizer.decode(oracle.greedy(oracle.tokenizer.encode("Hello"), 1))
    assert (result.returncode, result.stdout) == (0, f"Hello{expected}\n")
    assert "successfully unloaded" in Path(re.search("log is (.+)", result.stderr)[1]).read_text()


def test_awkward_paths_work(tiny, tmp_path):
    folder = tmp_path / "my (new) dönér 語"
    (folder / "tmp").mkdir(parents=True)
    (folder / "model").symlink_to(tiny())
    environment = {"GENLOOP_CACHE": str(folder), "TMPDIR": str(folder / "tmp")}
    result = genloop("generate", "é", "--model", folder / "model", "--device=cpu", **environment)
    assert result.returncode == 0, result.stderr
    assert not list((folder / "tmp").glob("genloop*"))


def test_a_repository_keeps_its_own_settings(tiny, tmp_path):
    repository = export(tiny(), tmp_path, name="mine")
    assert "config.pbtxt" in refusal("serve", repository, "--max-streams=2", *ANY_PORTS)


def test_a_busy_port_is_named(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("serve", checkpoint, *ANY_PORTS, f"--grpc-port={port}")
    assert re.fullmatch(
        f"genloop: Cannot listen on 127.0.0.1:{port}: .* another --grpc-port.", line
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such/model"], "no-such/model is not a folder, and the Hugging Face Hub did not"),
        (["./no/such/folder"], "is neither a checkpoint's folder nor a name"),
        (["--device=cuda"], "No NVIDIA GPU is visible. Use --device cpu"),
        (["--tritonserver=/no/such/file"], "not an executable file"),
        (["--host=::1"], "--host '::1' is not an IPv4 address"),
        (["--name=a b"], "The name 'a b' will not do"),
        (["--device=cpu", "--gpus=0,1"], "--gpus needs --device cuda"),
        (["--step-timeout=0"], "--step-timeout must be a number of seconds above 0"),
        (["--api-key=a"], "--api-key guards only the gateway"),
        (["--cache-memory=lots"], "--cache-memory must be a size"),
    ],
)
def test_a_bad_set_up_gets_one_line_with_the_remedy(arguments, message):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    assert message in refusal("serve", *ANY_PORTS, *arguments, **hidden)


def test_a_precision_that_the_cpu_lacks_gets_one_line(checkpoint):
    line = refusal("serve", checkpoint, *ANY_PORTS, "--device=cpu", "--dtype=fp16")
    assert "--dtype can be fp32" in line


def test_a_limit_that_the_model_cannot_meet_gets_one_line(checkpoint):
    line = refusal("serve", checkpoint, *ANY_PORTS, "--device=cpu", "--max-context=9999")
    assert line == "genloop: max_context must be from 2 to the model's 4096, not 9999."
    line = refusal("serve", checkpoint, *ANY_PORTS, "--device=cpu", "--cache-memory=1kB")
    assert re.match(r"genloop: A context .* Raise cache_memory.* Triton's log is /", line)


def test_a_bad_option_is_refused_before_anything_starts():
    assert genloop("generate", "a", "--top-p=2").stderr.startswith("genloop: top_p must be from")


def test_numpy_2_is_refused_with_the_bundled_server(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(np, "__version__", "2.3.0")
    with pytest.raises(SetupError, match=r"NumPy 2\.3\.0\. Run `pip install 'numpy<2'`"):
        Installation.find()


def test_a_given_server_comes_before_one_on_path_which_comes_before_the_bundled(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    bundled = Installation.find()
    assert bundled.is_bundled
    (tmp_path / "tritonserver").touch(0o755)
    assert Installation.find().binary == tmp_path / "tritonserver"
    assert Installation.find(bundled.binary) == bundled
