"""Compiles a grammar in a helper process first.

A long enough chain of rules overflows llguidance's stack, which would end the process and every
stream in it. And only a process can be stopped when its time is up.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from genloop.protocol.errors import InvalidRequestError, UnavailableError
from genloop.protocol.request import structure_key

SECONDS = 5
"""How long a grammar may take to compile."""
RECEIPT_SECONDS = 15
"""How long the helper may take to start and to read a grammar, which is not the grammar's fault."""
_MAX_ERROR_CHARACTERS = 600


class Trial:
    """Tries one grammar at a time. The helper starts on first use, and again after a failure."""

    def __init__(self) -> None:
        self._helper: _Helper | None = None

    def run(self, kind: str, source: str) -> str:
        """The grammar in llguidance's own form."""
        try:
            answer = _await_answer(self._hand_over(kind, source), kind)
        except BaseException:
            self.close()  # Or its late answer would be taken for the next grammar's.
            raise
        if "error" in answer:
            raise refusal(kind, answer["error"])
        return answer["grammar"]

    def close(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.close()

    def _hand_over(self, kind: str, source: str) -> "_Helper":
        try:
            if not self._helper or self._helper.process.poll() is not None:
                self.close()
                self._helper = _Helper()
            deadline = time.monotonic() + RECEIPT_SECONDS
            self._helper.write_line(json.dumps([kind, source]), deadline)
            self._helper.read_line(deadline)
        except OSError as error:
            raise UnavailableError(
                f"the process that checks grammars did not respond ({error}); try again"
            ) from error
        return self._helper


def refusal(kind: str, cause: str) -> InvalidRequestError:
    cause = cause.strip()[:_MAX_ERROR_CHARACTERS]
    return InvalidRequestError(f"{structure_key(kind)} cannot be used: {cause}")


def _await_answer(helper: "_Helper", kind: str) -> dict[str, str]:
    try:
        answer: dict[str, str] = json.loads(helper.read_line(time.monotonic() + SECONDS))
    except TimeoutError:
        raise refusal(kind, f"it did not compile within {SECONDS} s") from None
    except ConnectionError:
        raise refusal(kind, "it is nested too deeply") from None
    return answer


class _Helper:
    """The process, behind a socket: unlike a pipe, that has timeouts. It ends when that closes."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._received = bytearray()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("trial_process.py")],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # It may be a bundle's.
            )

    def write_line(self, line: str, deadline: float) -> None:
        self._wait_until(deadline)
        self._socket.sendall(line.encode() + b"\n", socket.MSG_NOSIGNAL)

    def read_line(self, deadline: float) -> bytearray:
        while b"\n" not in self._received:
            self._wait_until(deadline)
            more = self._socket.recv(1 << 20)
            if not more:
                raise ConnectionError("it ended; Triton's log may say why")
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        return line

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()

    def _wait_until(self, deadline: float) -> None:
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError("timed out")
        self._socket.settimeout(seconds)
