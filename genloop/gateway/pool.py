"""The launcher's side of a gateway that has several processes.

The launcher keeps the listening socket, and hands each accepted connection to the next process in
turn, over a Unix socket. If the processes shared the listener, one could accept a whole burst, and
with SO_REUSEPORT another program could join the port. No request passes through the launcher.
"""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator

import msgspec

from genloop.gateway.settings import Settings
from genloop.protocol.errors import SetupError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05
_RESTART_SECONDS = 1
_START_SECONDS = 120
# After the drain, a process has this long to cancel its generations and exit.
_EXIT_SECONDS = 15


@contextlib.contextmanager
def run_pool(listener: socket.socket, settings: Settings, count: int) -> Iterator[threading.Thread]:
    """Start `count` processes and wait until they serve. On exit they drain, and none is left."""
    stopping = threading.Event()
    with contextlib.ExitStack() as stack:
        members = []
        for _ in range(count):
            members.append(_Member(settings, stopping))
            stack.callback(members[-1].close)
        for member in members:
            member.wait_until_ready()
        for member in members:
            threading.Thread(target=member.keep_running, daemon=True).start()
        thread = threading.Thread(target=_hand_out, args=(listener, members, stopping), daemon=True)
        thread.start()
        try:
            yield thread
        finally:
            stopping.set()
            # This refuses new connections, and wakes the thread that waits for one.
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            for member in members:
                member.begin_drain()
            deadline = time.monotonic() + settings.drain + _EXIT_SECONDS
            for member in members:
                member.wait_for_exit(deadline)


def _hand_out(listener: socket.socket, members: list["_Member"], stopping: threading.Event) -> None:
    turns = deque(members)

    def offer_in_turn(client: socket.socket) -> bool:
        for _ in members:
            turns.rotate()
            if turns[0].offer(client):
                return True
        return False

    listener.setblocking(True)
    while not stopping.is_set():
        try:
            client, _ = listener.accept()
        except OSError:
            # The client has left already, descriptors are short, or the gateway is stopping.
            stopping.wait(_RETRY_SECONDS)
            continue
        with client:
            while not (offer_in_turn(client) or stopping.is_set()):
                stopping.wait(_RETRY_SECONDS)


class _Member:
    """One of the pool's processes, and after its death the one that replaces it."""

    def __init__(self, settings: Settings, stopping: threading.Event) -> None:
        self._settings = settings
        self._stopping = stopping
        # Held while the process and its socket are used or replaced.
        self._lock = threading.Lock()
        self._is_ready = False
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "genloop.gateway.process", str(theirs.fileno())],
                # It imports what this process imports, whatever the working directory holds.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[theirs.fileno()],
                # A Ctrl-C must reach only the launcher, which decides when the gateway drains.
                start_new_session=True,
            )
        self._socket = ours
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(self._settings) + b"\n")

    def wait_until_ready(self) -> None:
        self._socket.settimeout(_START_SECONDS)
        with contextlib.suppress(TimeoutError):
            if self._socket.recv(1):
                self._socket.setblocking(False)
                self._is_ready = True
                return
        raise SetupError("A gateway process did not start. Its errors are on standard error.")

    def offer(self, client: socket.socket) -> bool:
        """Whether the process took the connection. One that is down or far behind does not."""
        with self._lock, contextlib.suppress(OSError):
            if self._is_ready:
                socket.send_fds(self._socket, [b"c"], [client.fileno()])
                return True
        return False

    def keep_running(self) -> None:
        """Replace the process whenever it exits, until the pool stops."""
        while True:
            status = self._process.wait()
            self.close()
            if self._stopping.is_set():
                return
            log.warning("A gateway process exited with status %d. Starting another.", status)
            time.sleep(_RESTART_SECONDS)
            try:
                with self._lock:
                    if self._stopping.is_set():
                        return
                    self._start()
                self.wait_until_ready()
            except (OSError, SetupError):
                self.close()

    def begin_drain(self) -> None:
        with self._lock:
            self._process.terminate()

    def wait_for_exit(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(deadline - time.monotonic())

    def close(self) -> None:
        with self._lock, self._process:
            self._is_ready = False
            self._socket.close()
            self._process.kill()
