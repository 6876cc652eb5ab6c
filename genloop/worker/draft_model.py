"""Keeps generation going while the draft model is away, and brings drafts back when it returns."""

import logging
import threading
from collections.abc import Callable

from genloop.protocol.errors import SetupError
from genloop.protocol.limits import RECURRENT_LIMIT
from genloop.protocol.step import DraftModelInfo
from genloop.worker.runners.base import ModelRunner
from genloop.worker.runners.paged import PagedRunner

log = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 1
_LONGEST_DELAY_SECONDS = 16
_STARTUP_WAIT_SECONDS = 1


class DraftModel:
    """Holds the draft model's runner, and connects again after a failure.

    Connecting may be a BLS call that hangs, so it has a thread of its own.
    """

    def __init__(
        self, connect: Callable[[], PagedRunner], vocabulary: int, clock: Callable[[], float]
    ) -> None:
        """`vocabulary` is that of the model that it drafts for."""
        self._vocabulary = vocabulary
        self.runner: ModelRunner | None = None
        self._connect = connect
        self._clock = clock
        self._connections = 0
        self._delay = _FIRST_DELAY_SECONDS
        self._retry_at = 0.0
        self._attempt: threading.Thread | None = None

    def poll(self) -> DraftModelInfo | None:
        """Describe the draft model if it works, and otherwise try it again when that is due."""
        if not self._attempt:
            self._attempt = self._start_attempt()
            self._attempt.join(_STARTUP_WAIT_SECONDS)  # So that the first request has drafts too.
        runner = self.runner
        if runner:
            return DraftModelInfo(self._connections, runner.capacity)
        if not self._attempt.is_alive() and self._clock() >= self._retry_at:
            self._attempt = self._start_attempt()
        return None

    def note_success(self) -> None:
        self._delay = _FIRST_DELAY_SECONDS

    def note_failure(self, error: Exception) -> None:
        log.warning("The draft model failed, and is tried again in %d s: %s", self._delay, error)
        self._retry_at = self._clock() + self._delay
        self._delay = min(2 * self._delay, _LONGEST_DELAY_SECONDS)
        self.runner = None

    def _start_attempt(self) -> threading.Thread:
        thread = threading.Thread(target=self._try_to_connect, name="genloop-draft", daemon=True)
        thread.start()
        return thread

    def _try_to_connect(self) -> None:
        try:
            runner = self._connect()
            if runner.capacity.is_recurrent:
                raise SetupError(RECURRENT_LIMIT)
        except Exception as error:
            self.note_failure(error)
        else:
            self._connections += 1
            self.runner = runner.with_vocabulary(self._vocabulary)
