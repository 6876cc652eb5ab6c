"""One generation's conversation with the server, without the I/O. Both clients drive this.

A gRPC cancel that races a stream's normal end can deadlock Triton 2.51. So a client never makes
one: it sends a second request that names the first one's secret key, half-closes once the first
has ended, and reads until the server closes the stream.
"""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from genloop.client.protobuf import infer_request
from genloop.client.question import Inputs, Question
from genloop.client.results import Chunk
from genloop.protocol.errors import (
    GenloopError,
    InvalidRequestError,
    SetupError,
    UnavailableError,
    untag,
)
from genloop.protocol.model_config import signature_of
from genloop.protocol.tensor import Signature

DEFAULT_URL = "127.0.0.1:8001"
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # By default the pause between tries grows to two minutes, long after a server is back.
    ("grpc.max_reconnect_backoff_ms", 1000),
]
# A server that takes longer to confirm a cancellation, or to give its config, is not going to.
CLOSE_SECONDS = 10

Event = Chunk | GenloopError | None
"""An error or None comes last."""

_CANCEL_ID = "cancel"


def is_http(url: str) -> bool:
    """Whether this is a URL such as that of OpenAI's routes. A gRPC address has no such scheme."""
    return url.lower().startswith(("http://", "https://"))


def check_address(url: str) -> None:
    if is_http(url):
        raise SetupError(
            f"{url} is an HTTP address. Give Triton's gRPC address, such as {DEFAULT_URL}."
        )


class Model:
    """The model that a client calls. Its config, which is fetched once, gives its dialect."""

    def __init__(self, url: str, name: str) -> None:
        check_address(url)
        self.url = url
        self.name = name
        self.config_request = service_pb2.ModelConfigRequest(name=name)
        self.signatures: tuple[Signature, Signature] | None = None

    def learn(self, response: Any) -> tuple[Signature, Signature]:
        config = response.config
        inputs, outputs = signature_of(config, config.input), signature_of(config, config.output)
        if "cancel_key" not in inputs:
            raise UnavailableError(f"{self.name} is not one of genloop's generation models")
        self.signatures = inputs, outputs
        return inputs, outputs


class Exchange:
    def __init__(
        self,
        model: Model,
        question: Question,
        write: Callable[[Any], None],
        deliver: Callable[[Event], None],
        ends_early: bool = False,
    ) -> None:
        """`write` queues a request, or None to half-close. `deliver` queues for the reader.

        With `ends_early`, the last events do not wait for the server to close the stream. That
        saves a round trip, and suits only a program that closes its channel before it exits.
        """
        self._ends_early = ends_early
        self._has_delivered_ending = False
        self._model = model
        self._question = question
        self._write = write
        self._deliver = deliver
        self._key = secrets.token_urlsafe(24)
        # Reentrant, because the garbage collector may cancel at any moment.
        self._lock = threading.RLock()
        self._signature: Signature | None = None
        self._cancelled = False
        self._ending: list[Event] = []

    def begin(self, inputs: Signature, outputs: Signature) -> None:
        question = self._question
        indexed = ["sequence_index"] if question.n > 1 and "sequence_index" in outputs else []
        asked = [name for name in question.outputs if name in outputs]  # An older model has fewer.
        question.check_model(self._model.name, inputs, outputs)
        flags = {f"return_{name}": [True] for name in asked if name != "text_output"}
        values = question.take_inputs() | flags | {"cancel_key": [self._key]}
        self._write(self._request("generate", inputs, values, asked + indexed))
        with self._lock:
            self._signature = inputs
            if self._cancelled:
                self._send_cancel(inputs)

    def cancel(self) -> None:
        with self._lock:
            if self._signature and not self._cancelled and not self._ending:
                self._send_cancel(self._signature)
            self._cancelled = True

    def on_response(self, message: Any) -> None:
        response = message.infer_response
        if response.id == _CANCEL_ID or self._ending:
            return
        if message.error_message:
            self._ending = [self._error(message.error_message)]
        else:
            chunks = self._question.chunks(response)
            if not self._question.is_answered:
                for chunk in chunks:
                    self._deliver(chunk)
                return
            self._ending = [*chunks, None]
        self._write(None)
        if self._ends_early:
            self._deliver_ending()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps the reading of the stream. By default the last events are delivered only when that
        is over, since a program that has them may exit at once."""
        cause = "the stream ended early"
        try:
            yield
        except grpc.RpcError as error:
            cause = error.details()
        except (InvalidRequestError, SetupError) as error:
            self._ending = self._ending or [error]
        except GenloopError as error:
            cause = str(error)
        except Exception as error:
            cause = f"a response was not understood ({error!r})"
        finally:
            self._write(None)
            failure = f"the call to {self._model.url} failed: {cause}"
            self._ending = self._ending or [self._error(failure)]
            self._deliver_ending()

    def _deliver_ending(self) -> None:
        if not self._has_delivered_ending:
            self._has_delivered_ending = True
            for event in self._ending:
                self._deliver(event)

    def _send_cancel(self, signature: Signature) -> None:
        self._write(self._request(_CANCEL_ID, signature, {"cancel": [self._key]}, ["text_output"]))

    def _request(self, name: str, signature: Signature, values: Inputs, outputs: list[str]) -> Any:
        request = infer_request(self._model.name, signature, values, outputs)
        request.id = name
        return request

    def _error(self, text: str) -> GenloopError:
        if error := untag(text):
            return error
        # What has no tag did not come from the model, which may be another when it is back.
        self._model.signatures = None
        return UnavailableError(text)
