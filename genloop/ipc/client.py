"""A frontend's end: the engine in another process, as if it were in this one."""

import contextlib
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from genloop.ipc import messages
from genloop.ipc.arrays import ArrayUnpacker
from genloop.ipc.channel import Channel, addresses
from genloop.protocol.errors import UnavailableError
from genloop.protocol.messages import Abort, Add, EngineOutputs, ResultArrays
from genloop.protocol.profile import StepProfile
from genloop.protocol.report import Report

log = logging.getLogger(__name__)

_BUFFERS_PER_RETURN = 4
"""Every message wakes a thread in the engine's process, so buffers go back several at a time."""
_GONE = "the engine's process cannot be reached"


class RemoteEngineSite:
    """It implements `EngineSite` for a frontend whose engine is behind an `EngineServer`."""

    stale_reason = ""
    """Always empty, since the server itself stops its frontends when its engine is stale."""

    def __init__(self, name: str, gpu: int | None, absent_reason: str = "") -> None:
        """`absent_reason` is the error's text if no engine has this name."""
        self.profile = StepProfile()
        self._absent_reason = absent_reason or _GONE
        self._name = name
        self._unpacker = ArrayUnpacker(gpu)

    @property
    def is_stuck(self) -> bool:
        try:
            return self._status().is_stuck
        except UnavailableError:
            return True

    def start(self) -> "RemoteEngine":
        channel = self._connect()
        try:
            answer = _ask(channel, messages.Attach())
            if isinstance(answer, messages.Stopped):
                raise answer.failure.as_error()
        except BaseException:
            channel.close()
            raise
        return RemoteEngine(channel, answer, self._unpacker, self.profile)

    def report(self) -> Report:
        return self._status().report

    def close(self) -> None:
        """The engine belongs to its own process."""

    def _status(self) -> messages.Status:
        with contextlib.closing(self._connect()) as channel:
            status: messages.Status = _ask(channel, messages.AskStatus())
            return status

    def _connect(self) -> Channel:
        """To the newest engine of this name. After a reload, an older one may still be leaving."""
        found: list[tuple[float, Channel]] = []
        for address in addresses(self._name):
            connection = socket.socket(socket.AF_UNIX)
            try:
                connection.connect(address)
                channel = Channel(connection, messages.ToFrontend)
                found.append((channel.receive().started_at, channel))
            except OSError:
                connection.close()
        if not found:
            raise UnavailableError(self._absent_reason)
        *older, (_, newest) = sorted(found, key=lambda each: each[0])
        for _, channel in older:
            channel.close()
        return newest


class RemoteEngine:
    """It implements `EngineHandle`."""

    def __init__(
        self,
        channel: Channel,
        attached: messages.Attached,
        unpacker: ArrayUnpacker,
        profile: StepProfile,
    ) -> None:
        self.worker_info = attached.worker_info
        self.first_sequence_id = attached.number << messages.ID_BITS
        self._channel = channel
        self._unpacker = unpacker
        self._profile = profile
        self._returned: deque[int] = deque()

    def start(
        self, deliver: Callable[[EngineOutputs], None], on_failure: Callable[[str], None]
    ) -> None:
        self._thread = threading.Thread(
            target=self._run, args=(deliver, on_failure), name="genloop-outputs", daemon=True
        )
        self._thread.start()

    def send(self, sent: Sequence[Add] | Sequence[Abort]) -> None:
        inputs, prompt = messages.Inputs(profile=self._profile.take_changes()), None
        for message in sent:
            if isinstance(message, Abort):
                inputs.aborts.append(message.sequence_id)
            else:
                # The `n` sequences of a prompt share one list, which need travel only once.
                is_repeated = message.prompt is prompt
                inputs.adds.append(message._replace(prompt=[]) if is_repeated else message)
                prompt = message.prompt
        self._send(inputs)

    def close(self) -> None:
        self._channel.hang_up()
        self._thread.join()

    def _send(self, inputs: messages.Inputs) -> None:
        with contextlib.suppress(OSError):  # The receiving thread will notice, and report it.
            self._channel.send(inputs)

    def _run(
        self, deliver: Callable[[EngineOutputs], None], on_failure: Callable[[str], None]
    ) -> None:
        reason = _GONE
        try:
            reason = self._receive_all(deliver)
        except OSError:
            pass
        except BaseException as error:
            log.exception("The engine's outputs could not be read, so the open requests fail")
            reason = f"the engine's outputs could not be read ({error!r}); ask again"
        on_failure(reason)
        self._channel.close()

    def _receive_all(self, deliver: Callable[[EngineOutputs], None]) -> str:
        """Returns the reason for which the engine stopped."""
        returned = self._returned
        while True:
            message = self._channel.receive()
            if isinstance(message, messages.Stopped):
                return message.failure.message
            packed = message.device_ids, message.logits
            arrays = ResultArrays(*(self._unpacker.unpack(each, returned) for each in packed))
            deliver(EngineOutputs(message.updates, arrays))
            if len(returned) >= _BUFFERS_PER_RETURN:
                buffer_ids = [returned.popleft() for _ in range(len(returned))]
                self._send(messages.Inputs(returned_buffers=buffer_ids))


def _ask(channel: Channel, question: object) -> Any:
    try:
        channel.send(question)
        return channel.receive()
    except OSError as error:
        raise UnavailableError(_GONE) from error
