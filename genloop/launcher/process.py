"""Starts and stops a tritonserver process."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from genloop.launcher.endpoints import Endpoints
from genloop.launcher.installation import Installation
from genloop.protocol.drain import STATE_VARIABLE, DrainState
from genloop.protocol.errors import SetupError, untag
from genloop.repository.janitor import Janitor

STANDARD_OUTPUT = Path("-")
"""As a log file, this stands for the launcher's own standard output."""

_BAD_FLAG = "unrecognized option|invalid option|option '--|Unexpected argument|Bad option"
_START_SECONDS = 900
_EXIT_SECONDS = 5
# The Python backend puts paths in a shell command unquoted, and its stub reads them as ASCII.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./-]+")


@dataclass(frozen=True)
class Server:
    """A running tritonserver."""

    endpoints: Endpoints
    log: Path
    process: "subprocess.Popen[bytes]"
    drain: DrainState

    def kill(self) -> None:
        # Kill the whole process group, because the Python stubs outlive a server that has crashed.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def url(self) -> str:
        return self.endpoints.address("grpc")


@contextlib.contextmanager
def run_server(
    installation: Installation,
    repository: Path,
    endpoints: Endpoints,
    log: Path,
    flags: Sequence[str] = (),
    use_gpu: bool = True,
) -> Iterator[Server]:
    """Start a server and wait until its models are ready. On exit, nothing of it is left."""
    parent = None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"
    with (
        endpoints.reserved() as endpoints,
        tempfile.TemporaryDirectory(prefix="genloop-", dir=parent) as name,
        Janitor(Path(name)) as janitor,
    ):
        scratch = Path(name)
        command, environment = installation.prepare(scratch)
        (scratch / "models").symlink_to(repository.absolute())
        command += [
            f"--model-repository={scratch / 'models'}",
            f"--backend-config=python,shm-region-prefix-name={scratch.name}_",
            f"--exit-timeout-secs={_EXIT_SECONDS}",
            *endpoints.flags(),
            *flags,
        ]
        drain = DrainState(scratch / "state")
        drain.folder.mkdir()
        environment[STATE_VARIABLE] = str(drain.folder)
        if not use_gpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        start = log.stat().st_size if _is_readable(log) else 0
        with _open_log(log) as output:
            process = janitor.start(
                command, env=environment, cwd=scratch, stdout=output, stderr=output
            )
        server = Server(endpoints, log, process, drain)
        try:
            _wait_until_ready(server, start)
            yield server
        finally:
            _stop(server)


def log_name(log: Path) -> str:
    return "on standard output" if log == STANDARD_OUTPUT else str(log)


def _open_log(log: Path) -> BinaryIO:
    if log == STANDARD_OUTPUT:
        # Opening /dev/stdout can be denied in a container that does not run as root.
        return os.fdopen(os.dup(1), "wb")
    return log.open("ab")


def _is_readable(log: Path) -> bool:
    """Whether what is written there can be read back, which a pipe or a terminal cannot."""
    return log != STANDARD_OUTPUT and log.is_file()


def _wait_until_ready(server: Server, log_start: int) -> None:
    """Triton opens its ports once every model has loaded, and exits if one fails to."""
    deadline = time.monotonic() + _START_SECONDS
    while not server.endpoints.are_listening():
        if server.process.poll() is not None:
            cause = "Triton did not start."
            if _is_readable(server.log):
                cause = _cause(server.log.read_bytes()[log_start:].decode(errors="replace"))
            raise SetupError(f"{cause} Triton's log is {log_name(server.log)}")
        if time.monotonic() > deadline:
            raise SetupError(
                f"Triton was not ready after {_START_SECONDS} s. Its log is {log_name(server.log)}"
            )
        time.sleep(0.02)


def _cause(log: str) -> str:
    """Find in Triton's log why it did not start."""
    log = re.sub(r'(Bad option: ".*")\.\n', r"\1: ", log)  # The reason is on the next line.
    # Triton writes each message as a JSON string, with its line ends escaped.
    lines = log.replace("\\n", "\n").replace('\\"', '"')
    error = untag(lines)
    if error:
        return str(error).rstrip('"')
    found = re.search(rf"(failed to load '|Poll failed|Error parsing|{_BAD_FLAG}).*", lines)
    cause = found[0] if found else lines.strip().rpartition("\n")[2]
    cause = cause.rstrip('".')
    return f"Triton did not start: {cause}."


def _stop(server: Server) -> None:
    try:
        server.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(2 * _EXIT_SECONDS)
    finally:
        server.kill()
