"""Joins a frontend to an engine, and owns the threads of its senders."""

import logging
import threading
from collections.abc import Sequence

from genloop.frontend.frontend import Frontend
from genloop.frontend.sender import Sender, Sink
from genloop.protocol.errors import UnavailableError
from genloop.protocol.messages import EngineHandle
from genloop.protocol.profile import StepProfile
from genloop.protocol.request import Options, Request
from genloop.protocol.settings import Settings
from genloop.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_PROBE = Request([0], Options(max_tokens=1, temperature=0), is_probe=True)


class Pipeline:
    """Serves every stream of one process. Its methods may be called from any thread."""

    def __init__(
        self,
        engine: EngineHandle,
        tokenizer: Tokenizer,
        settings: Settings,
        profile: StepProfile,
        *,
        sender_count: int = 1,
        device_ids: bool = False,
    ) -> None:
        self.has_failed = False
        """Whether its engine or one of its senders has failed. It must then be replaced."""
        self.capacity = engine.worker_info.capacity
        self._engine = engine
        self._frontend = Frontend(
            tokenizer, engine, settings, profile, sender_count=sender_count, device_ids=device_ids
        )
        self._threads = [
            threading.Thread(None, self._run_sender, "genloop-sender", [sender], daemon=True)
            for sender in self._frontend.senders
        ]
        for thread in self._threads:
            thread.start()
        engine.start(self._frontend.deliver, self._fail)

    @property
    def is_idle(self) -> bool:
        return self._frontend.is_idle

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """Accept all and end `sink` in due course, or raise and leave `sink` untouched."""
        self._frontend.submit(requests, sink)

    def probe(self, sink: Sink) -> None:
        """End `sink` well once a step has succeeded for anyone, however full the queue is."""
        self._frontend.submit([_PROBE], sink)

    def cancel(self, key: str) -> None:
        self._frontend.cancel(key)

    def close(self) -> None:
        """End the open requests with an error, and wait for the threads."""
        self._frontend.stop("the model is shutting down")
        self._frontend.close()
        for thread in self._threads:
            thread.join()
        self._engine.close()

    def _fail(self, reason: str) -> None:
        self.has_failed = True
        self._frontend.stop(reason)

    def _run_sender(self, sender: Sender) -> None:
        try:
            sender.run()
        except BaseException as error:
            log.exception("A sender failed, so the open requests fail")
            self._fail(f"a sender failed with {error!r}; ask again")
        sender.fail_open_streams(UnavailableError(self._frontend.stop_reason))
