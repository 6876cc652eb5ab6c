"""Compiles a grammar in another process first.

A long enough chain of rules overflows llguidance's stack, which would end the stub and every
stream in it. And only a process can be stopped when its time is up.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
from pathlib import Path

from genloop.errors import InvalidRequestError
from genloop.request import Structure

SECONDS = 5
_MOST_ERROR_CHARACTERS = 600


class Trial:
    """One grammar at a time. The process starts at the first, and ends if this one does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self, structure: Structure) -> str:
        """The grammar in llguidance's own form."""
        if not self._process or self._process.poll() is not None:
            self.close()
            self._process = _start()
        questions, answers = self._process.stdin, self._process.stdout
        assert questions
        assert answers
        questions.write(json.dumps([structure.kind, structure.text]).encode() + b"\n")
        questions.flush()
        waiting = select.poll()
        waiting.register(answers, select.POLLIN)
        in_time = waiting.poll(1000 * SECONDS)
        if not (in_time and (line := answers.readline())):
            self.close()
            late = f"it did not compile within {SECONDS} s"
            raise refusal(structure, "it is nested too deeply" if in_time else late)
        answer: dict[str, str] = json.loads(line)
        if "error" in answer:
            raise refusal(structure, answer["error"])
        return answer["grammar"]

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def refusal(structure: Structure, cause: str) -> InvalidRequestError:
    cause = cause.strip()[:_MOST_ERROR_CHARACTERS]
    return InvalidRequestError(f"structured_outputs.{structure.kind} cannot be used: {cause}")


def _start() -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("trial_process.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # It may be a bundle's.
    )
    assert process.stdout
    if not process.stdout.readline():
        raise RuntimeError(f"{sys.executable} could not start llguidance; Triton's log says why")
    return process
