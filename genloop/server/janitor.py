"""Cleans up after a launcher that was killed outright, and so could not."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

# Its standard input closes when the launcher dies. An orderly launcher writes a line first.
_SCRIPT = """
read -r line && exit
if [ -n "$2" ]; then kill -9 "-$2"; sleep 0.5; fi
rm -rf "$1" "/dev/shm/${1##*/}"_*
"""


@contextlib.contextmanager
def janitor(scratch: Path, group: int | None = None) -> Iterator[None]:
    """Stands by to kill the process group, and to remove `scratch` and the shared memory that is
    named after it."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "genloop-janitor", scratch, str(group or "")],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            yield
        finally:
            process.communicate(b"\n")
