"""Whether a running server works. Triton's own health stays good with a dead stub or a stuck
frontend, so this looks at its processes and has each model generate."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from genloop.client.inspection import probe
from genloop.errors import GenloopError
from genloop.server.process import Server

_PROBE_PAUSE = 1
_SLOW_PROBE_SECONDS = 5
# Not in a row, because of several replicas only one may be failing.
_MOST_FAILURES, _RECENT_PROBES = 5, 60


class Watch:
    def __init__(self, server: Server, models: Sequence[str], patience: float) -> None:
        self._server = server
        self._patience = patience
        self._stubs = _stubs_of(server.process.pid)
        self._probes = [_Prober(server.url, name, patience) for name in models]

    @property
    def is_ready(self) -> bool:
        limit = min(self._patience, _SLOW_PROBE_SECONDS + _PROBE_PAUSE)
        return all(probe.is_well and probe.silence < limit for probe in self._probes)

    def death(self) -> str | None:
        if (status := self._server.process.poll()) is not None:
            return f"Triton exited with status {status}"
        gone = (name for pid, name in self._stubs.items() if not _is_alive(pid))
        return next((f"The process of {name} has died" for name in gone), None)

    def fault(self) -> str | None:
        for each in self._probes:
            if len(errors := [*filter(None, tuple(each.errors))]) >= _MOST_FAILURES:
                return f"{each.name} keeps failing ({errors[-1]})"
            if each.silence > self._patience:
                return f"{each.name} has not generated for {self._patience:g} s"
        return self.death()

    def stop(self) -> None:
        for each in self._probes:
            each.stopping.set()


class _Prober:
    def __init__(self, url: str, name: str, patience: float) -> None:
        self.name = name
        self.is_well = False
        self.errors: deque[str | None] = deque(maxlen=_RECENT_PROBES)
        self.stopping = threading.Event()
        self._answered = time.monotonic()
        threading.Thread(target=self._run, args=(url, patience), daemon=True).start()

    @property
    def silence(self) -> float:
        return time.monotonic() - self._answered

    def _run(self, url: str, patience: float) -> None:
        while True:
            try:
                probe(url, self.name, patience)
                self.is_well, self._answered = True, time.monotonic()
                self.errors.append(None)
            except GenloopError as error:
                self.is_well = False
                self.errors.append(str(error))
            if self.stopping.wait(_PROBE_PAUSE):
                return


def _stubs_of(server: int) -> dict[int, str]:
    stubs = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if _status(int(folder.name))[1] == str(server):
                words = (folder / "cmdline").read_text(errors="replace").split("\0")
                if words[0].endswith("backend_stub"):
                    stubs[int(folder.name)] = Path(words[1]).parts[-3]
    return stubs


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return _status(pid)[0] not in "ZX"
    return False


def _status(pid: int) -> list[str]:
    """The state, the parent's id, and so on."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
