"""The Unix socket by which the responses to a forwarded request come back.

BLS carries the request, but is unfit for a stream of responses. Its iterator deadlocks the stub
when one call begins while another is being read. It does not say which response is the last. On
Triton 2.51 it loses an error that follows a response. And a call holds one of the server's 32
threads until its first response, so 32 unstreamed requests would stop all other streams.

So the caller listens on a socket that is named after the request's random id. A `ResponseStream`
that gets such a request connects, ends the BLS call with a receipt, and answers on the socket.
"""

import contextlib
import os
import re
import resource
import secrets
import socket
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from genloop.device.base import Array
from genloop.ipc.channel import Channel
from genloop.triton.response import FORWARDED
from genloop.triton.tensors import as_numpy, to_tensor

_REQUEST_ID = re.compile(FORWARDED + "[0-9a-f]{32}")


class _PackedArray(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray | list[bytes]
    """An array of strings is a list."""

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        data = list(array.flat) if array.dtype == object else bytearray(array.tobytes())
        return cls(array.dtype.str, array.shape, data)

    def unpack(self) -> NDArray[Any]:
        if isinstance(self.data, list):
            return np.array(self.data, object).reshape(self.shape)
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Message(msgspec.Struct, array_like=True):
    """One response. An error is always the last."""

    arrays: dict[str, _PackedArray]
    error: str | None
    is_last: bool

    def outputs(self) -> dict[str, Array]:
        return {name: array.unpack() for name, array in self.arrays.items()}


class Receiver:
    """The caller's end. A thread reads it, so that a busy event loop does not stall the callee."""

    def __init__(self, deliver: Callable[[Message | None], None]) -> None:
        """`deliver` gets each message, or None if the connection breaks before the last."""
        _allow_many_sockets()
        self.request_id = FORWARDED + secrets.token_hex(16)
        self._deliver = deliver
        self._channel: Channel | None = None
        self._is_closed = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(_address(self.request_id))
        self._listener.listen()
        threading.Thread(target=self._run, name="genloop-forwarded", daemon=True).start()

    def is_receipt(self, outputs: Mapping[str, Array]) -> bool:
        """Whether this BLS response says that the callee has connected."""
        array = next(iter(outputs.values()))
        return bool(array.dtype == object and array.tolist() == [self.request_id.encode()])

    def close(self) -> None:
        """The callee takes this for a cancellation, if it is still answering."""
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # This wakes a thread that is accepting.
        if self._channel:
            self._channel.hang_up()

    def _run(self) -> None:
        try:
            with self._listener:
                self._channel = Channel(self._listener.accept()[0], Message)
            with contextlib.closing(self._channel):
                while not self._is_closed:
                    message = self._channel.receive()
                    self._deliver(message)
                    if message.is_last:
                        return
        except OSError:
            if not self._is_closed:
                self._deliver(None)


class SocketSender:
    """The callee's end, which stands in for Triton's response sender."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._channel = Channel(connection, Message)

    def send(self, response: Any, flags: int = 0) -> None:
        error = response.error().message() if response.has_error() else None
        arrays = {t.name(): _PackedArray.of(as_numpy(t)) for t in response.output_tensors()}
        # As with Triton's sender, a response to a client that has gone is dropped.
        with contextlib.suppress(OSError):
            self._channel.send(Message(arrays, error, is_last=bool(flags)))
        if flags:
            self._channel.close()

    def is_cancelled(self) -> bool:
        """The caller writes nothing, so there is something to read only once it has hung up."""
        try:
            self._connection.recv(1, socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True


def sender_for(request: Any, requested: Collection[str]) -> Any:
    """A `SocketSender` if a model in this server has forwarded the request, or else Triton's."""
    sender, request_id = request.get_response_sender(), request.request_id()
    if not (_REQUEST_ID.fullmatch(request_id) and requested):
        return sender
    _allow_many_sockets()
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(_address(request_id))
        socket_sender = SocketSender(connection)
    except OSError:
        connection.close()
        return sender
    # Only a requested output can be sent. Triton does not check that its type is STRING.
    name = "text_output" if "text_output" in requested else min(requested)
    receipt = pb_utils.InferenceResponse([to_tensor(name, request_id)])
    sender.send(receipt, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    return socket_sender


def _address(request_id: str) -> str:
    """It is abstract, so it leaves no file. Every stub is a child of the server."""
    return f"\0{request_id}-{os.getppid()}"


def _allow_many_sockets() -> None:
    """Each open request has a socket, and the usual soft limit of 1,024 is less than a queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
