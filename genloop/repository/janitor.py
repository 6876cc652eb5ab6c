"""Cleans up after the launcher in a process of its own, which no signal to the launcher stops."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

# The script waits for its standard input to close, which happens when the launcher finishes or
# dies. A line that comes before that names a process group. It ignores signals, because a service
# manager sends them to every process. The pause lets killed processes finish writing.
_CLEAN_UP = """
trap '' HUP INT TERM
read -r group && read -r end
if [ -n "$group" ] && kill -9 "-$group"; then sleep 0.5; fi
rm -rf "$1" "/dev/shm/${1##*/}"_*
"""
# A new process tells the janitor its id before it becomes the command. If the launcher did that,
# it could be killed between starting the process and naming it.
_REPORT_AND_RUN = 'echo $$ >&0 && exec "$@" </dev/null'


class Janitor:
    """Cleans up however its `with` block ends, even if this process is killed.

    That removes `scratch`, and the shared memory named after it.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _CLEAN_UP, "genloop-janitor", self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Start a command in a process group that the clean-up kills. Call this once at most.

        It gets its own session, so that a Ctrl-C reaches only the launcher, which then stops
        Triton and its stubs in order.
        """
        return subprocess.Popen(
            # Unlike sh, bash passes on variables with names such as my.setting.
            ["bash", "--norc", "-c", _REPORT_AND_RUN, "genloop", *command],
            stdin=self._process.stdin,
            start_new_session=True,
            **options,
        )
