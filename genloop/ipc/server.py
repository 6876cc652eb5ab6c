"""The engine's end: it serves the frontends of one replica."""

import contextlib
import itertools
import logging
import socket
import threading
import time
from collections import defaultdict

from genloop.frontend.admission import Admission, Ticket
from genloop.frontend.logits_budget import logits_bytes
from genloop.ipc import messages
from genloop.ipc.arrays import ArrayPacker
from genloop.ipc.channel import Channel, addresses
from genloop.protocol.errors import Failure, GenloopError, SetupError, UnavailableError
from genloop.protocol.messages import Abort, Add, EngineHandle, EngineOutputs, EngineSite, Update
from genloop.protocol.settings import Settings

log = logging.getLogger(__name__)


class EngineServer:
    """Accepts connections, and gives each a thread. It replaces an engine that has stopped."""

    def __init__(self, name: str, site: EngineSite, settings: Settings) -> None:
        self._site = site
        self._settings = settings
        self._started_at = time.monotonic()
        self._packer = ArrayPacker()
        self._lock = threading.Lock()
        self._router: _Router | None = None
        self._listener = _listen(name)
        self._thread = threading.Thread(target=self._accept, name="genloop-accept", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        with self._lock:
            self._close_router()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # It is raised when the listener is shut down.
            while True:
                connection, _ = self._listener.accept()
                arguments = [connection]
                threading.Thread(
                    None, self._serve, "genloop-inputs", arguments, daemon=True
                ).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with contextlib.closing(Channel(connection, messages.ToEngine)) as channel:
                channel.send(messages.Hello(self._started_at))
                if isinstance(channel.receive(), messages.AskStatus):
                    channel.send(messages.Status(self._site.report(), self._site.is_stuck))
                else:
                    self._serve_frontend(channel)
        except OSError:
            pass  # The frontend has gone, or was only looking for the newest engine.
        except Exception:
            log.exception("A frontend's connection failed, so its open requests fail")

    def _serve_frontend(self, channel: Channel) -> None:
        try:
            with self._lock:
                if self._router and self._router.has_stopped:
                    self._close_router()
                router = self._router or _Router(self._site, self._settings, self._packer)
                self._router = router
        except GenloopError as error:
            return channel.send(messages.Stopped(Failure.of(error)))
        router.serve(channel)

    def _close_router(self) -> None:
        router, self._router = self._router, None
        if router:
            router.close()


class _Router:
    """One engine, and the frontends that are attached to it.

    The limits on open requests hold for a replica, so they are checked here for all frontends.
    """

    def __init__(self, site: EngineSite, settings: Settings, packer: ArrayPacker) -> None:
        self.has_stopped = False
        self._site = site
        self._packer = packer
        self._engine: EngineHandle = site.start()
        self._capacity = self._engine.worker_info.capacity
        self._lock = threading.Lock()
        self._admission = Admission(self._capacity.max_streams + settings.max_queue)
        self._tickets: dict[int, Ticket] = {}
        """Each open sequence's, by its id."""
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._engine.start(self._deliver, self._stop)

    def serve(self, channel: Channel) -> None:
        """Returns, or raises OSError, when this frontend's connection ends."""
        number = next(self._numbers)
        channel.send(messages.Attached(self._engine.worker_info, number))
        self._channels[number] = channel
        try:
            while not self.has_stopped:
                inputs: messages.Inputs = channel.receive()
                self._packer.give_back(inputs.returned_buffers)
                self._site.profile.merge(inputs.profile)
                if inputs.adds:
                    self._add(inputs.adds, channel)
                if inputs.aborts:
                    self._abort(inputs.aborts)
        finally:
            del self._channels[number]
            self._abort([each for each in list(self._tickets) if _frontend_of(each) == number])

    def close(self) -> None:
        self._stop("the model is shutting down")
        self._engine.close()

    def _add(self, adds: list[Add], channel: Channel) -> None:
        for index, add in enumerate(adds):
            if not add.prompt:
                adds[index] = add._replace(prompt=adds[index - 1].prompt)
        try:
            self._admit(adds)
        except GenloopError as error:
            refusals = [Update(add.sequence_id, [], failure=Failure.of(error)) for add in adds]
            channel.send(messages.Outputs(refusals))
        else:
            self._engine.send(adds)

    def _admit(self, adds: list[Add]) -> None:
        logits_size = logits_bytes(adds, self._capacity.vocabulary)
        with self._lock:
            ticket = self._admission.reserve(
                len(adds), is_probe=adds[0].is_probe or adds[0].is_continuation
            )
            try:
                self._admission.reserve_logits(ticket, logits_size)
            except GenloopError:
                self._admission.give_back(ticket, len(adds))
                raise
            self._tickets.update((add.sequence_id, ticket) for add in adds)

    def _abort(self, sequence_ids: list[int]) -> None:
        self._give_back_places(sequence_ids)
        self._engine.send([*map(Abort, sequence_ids)])

    def _give_back_places(self, sequence_ids: list[int]) -> None:
        with self._lock:
            for sequence_id in sequence_ids:
                if sequence_id in self._tickets:
                    self._admission.give_back(self._tickets.pop(sequence_id), 1)

    def _deliver(self, outputs: EngineOutputs) -> None:
        """The engine's thread calls this."""
        if self._site.stale_reason:
            return self._stop(self._site.stale_reason)
        by_frontend: defaultdict[int, list[Update]] = defaultdict(list)
        ended = []
        for update in outputs.updates:
            by_frontend[_frontend_of(update.sequence_id)].append(update)
            if update.finish_reason or update.failure:
                ended.append(update.sequence_id)
        if ended:
            self._give_back_places(ended)
        channels = {n: channel for n, channel in self._channels.copy().items() if n in by_frontend}
        ids, logits = (
            None if array is None or not channels else self._packer.pack(array, len(channels))
            for array in outputs.arrays
        )
        for number, channel in channels.items():
            with contextlib.suppress(OSError):  # Its own thread will notice, and clean up.
                channel.send(messages.Outputs(by_frontend[number], ids, logits))

    def _stop(self, reason: str) -> None:
        """Have every frontend fail its open requests, and attach again for its next."""
        self.has_stopped = True
        for channel in self._channels.copy().values():
            with contextlib.suppress(OSError):
                channel.send(messages.Stopped(Failure(UnavailableError.kind, reason)))
            channel.hang_up()


def _frontend_of(sequence_id: int) -> int:
    return sequence_id >> messages.ID_BITS


def _listen(name: str) -> socket.socket:
    for address in addresses(name):
        with contextlib.suppress(OSError):
            return socket.create_server(address, family=socket.AF_UNIX)
    raise SetupError(f"Too many versions of {name} are loaded at once.")
