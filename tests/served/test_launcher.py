"""What `genloop serve` takes from a repository, where its log goes, and interrupted shutdowns."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.served.test_command import GENLOOP, genloop, refusal
from tests.served.test_supervision import is_running
from tests.support.launcher import PORTS, launched, started
from tests.support.serving import edit, eventually, export

# The command, which stops as soon as it has made Triton's process, and prints that process's id.
PAUSING = """
import subprocess
from genloop.cli import main

class Popen(subprocess.Popen):
    def __init__(self, command, **options):
        super().__init__(command, **options)
        if "--model-repository" in str(command):
            print(self.pid, flush=True)
            input()

subprocess.Popen = Popen
main()
"""


def test_the_supervisor_follows_a_repositorys_step_timeout(tiny, tmp_path):
    repository = export(tiny(), tmp_path, step_timeout=2, in_process=True)
    with started([*GENLOOP, "serve", repository, *PORTS]) as launcher:
        launcher.triton.suspend()
        eventually(lambda: "Restarting Triton" in launcher.output)
        assert "genloop has not generated for 17 s" in launcher.output


def test_a_signal_while_triton_stops_leaves_nothing_behind(tiny, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    with launched(tiny(), "--in-process", TMPDIR=scratch) as launcher:
        processes = psutil.Process(launcher.process.pid).children(recursive=True)
        regions = [p for d in scratch.iterdir() for p in Path("/dev/shm").glob(f"{d.name}*")]
        triton = launcher.triton
        launcher.process.terminate()
        eventually(lambda: "Draining" in launcher.output)
        triton.suspend()  # So that the launcher is still waiting for it at the second signal.
        eventually(lambda: "Stopping Triton" in launcher.output)
        # As a service manager does, signal the launcher's helpers too.
        for janitor in (p for p in processes if is_running(p) and p.name() == "sh"):
            janitor.terminate()
        launcher.process.terminate()
        launcher.process.wait(60)
    assert regions
    assert [path for path in (*regions, *scratch.iterdir()) if path.exists()] == []
    eventually(lambda: not any(map(is_running, processes)))


def test_a_launcher_that_is_killed_while_it_starts_triton_leaves_nothing_behind(tiny, tmp_path):
    command = [sys.executable, "-c", PAUSING, "serve", export(tiny(), tmp_path / "models"), *PORTS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(tmp_path), "my.setting": "1"}
    with subprocess.Popen(command, env=environment, **pipes) as launcher:
        triton = psutil.Process(int(launcher.stdout.readline()))
        # Before its models have loaded, it might exit only because their files are removed.
        eventually(lambda: any(c.status == psutil.CONN_LISTEN for c in triton.net_connections()))
        assert list(tmp_path.glob("genloop-*"))
        assert triton.environ()["my.setting"] == "1"
        launcher.kill()
    try:
        eventually(lambda: not is_running(triton))
        eventually(lambda: not list(tmp_path.glob("genloop-*")))
    finally:
        if is_running(triton):
            os.killpg(triton.pid, signal.SIGKILL)


@pytest.mark.parametrize("log", ["-", "/dev/stdout"])
def test_a_failed_start_with_the_log_on_standard_output(tiny, tmp_path, log):
    edit(
        export(tiny(), tmp_path) / "genloop_step/config.pbtxt", 'name: "genloop_step"', 'name: "a"'
    )
    shutil.rmtree(tmp_path / "genloop")
    result = genloop("serve", tmp_path, f"--log-file={log}", *PORTS)
    assert result.returncode == 1
    assert "directory name must equal model name" in result.stdout
    assert "genloop: Triton did not start. Triton's log is " in result.stderr


def test_a_python_model_without_its_file_is_refused_before_triton_hangs_on_it(tiny, tmp_path):
    (export(tiny(), tmp_path) / "genloop_step/1/model.py").unlink()
    assert "genloop_step/1/model.py is missing" in refusal("serve", tmp_path, *PORTS)
