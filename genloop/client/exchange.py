"""One generation's conversation with the server, without the I/O. Both clients drive this.

A gRPC cancel that races a stream's normal end can deadlock Triton 2.51. So a client never makes
one: it sends a second request that names the first one's secret key, half-closes once the first
has ended, and reads until the server closes the stream.
"""

import contextlib
import json
import operator
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import grpc
import numpy as np
from tritonclient.grpc import InferResult

from genloop.client.protobuf import infer_request
from genloop.client.results import Chunk, Completion
from genloop.errors import GenloopError, InvalidRequestError, UnavailableError, untag
from genloop.request import FinishReason
from genloop.wire import vllm

DEFAULT_URL = "127.0.0.1:8001"
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]
# A server that takes longer to confirm a cancellation is not going to.
CLOSE_SECONDS = 10

Prompt = str | Sequence[int]
Event = Chunk | GenloopError

_CANCEL_ID = "cancel"
_OUTPUTS = ("text_output", "token_ids", "num_input_tokens", "finish_reason")


class SamplingOptions(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`. docs/reference.md describes them."""

    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool


class Exchange:
    def __init__(
        self,
        model: str,
        prompt: Prompt,
        options: Mapping[str, object],
        streaming: bool,
        write: Callable[[Any], None],
        deliver: Callable[[Event], None],
    ) -> None:
        """`write` queues a request, or None to half-close. `deliver` queues for the reader."""
        self._model = model
        self._write = write
        self._deliver = deliver
        self._key = secrets.token_urlsafe(24)
        self._cancelled = False
        self._last: Event | None = None
        inputs = {
            **_prompt_input(prompt),
            "sampling_parameters": [json.dumps(options, default=_plain)],
            "stream": [streaming],
            "exclude_input_in_output": [True],
            "cancel_key": [self._key],
            **{f"return_{name}": [True] for name in _OUTPUTS[1:]},
        }
        write(self._request("generate", inputs))

    def cancel(self) -> None:
        if not self._cancelled and not self._last:
            self._cancelled = True
            self._write(self._request(_CANCEL_ID, {"cancel": [self._key]}))

    def on_response(self, message: Any) -> None:
        if message.infer_response.id == _CANCEL_ID or self._last:
            return
        event = _error(message.error_message) if message.error_message else _chunk(message)
        if isinstance(event, Chunk) and not event.finish_reason:
            self._deliver(event)
        else:
            self._last = event
            self._write(None)

    @contextlib.contextmanager
    def reading(self, url: str) -> Iterator[None]:
        """Wraps the reading of the stream. The last event is delivered only when that is over,
        since a program that has it may exit at once."""
        cause = "the stream ended early"
        try:
            yield
        except grpc.RpcError as error:
            cause = error.details()
        except Exception as error:
            cause = f"a response was not understood ({error!r})"
        finally:
            self._write(None)
            self._last = self._last or UnavailableError(f"the call to {url} failed: {cause}")
            self._deliver(self._last)

    def _request(self, request_id: str, inputs: Mapping[str, list[Any]]) -> Any:
        request = infer_request(self._model, vllm.INPUTS, inputs, _OUTPUTS)
        request.id = request_id
        return request


def is_last(event: Event) -> bool:
    return isinstance(event, GenloopError) or event.finish_reason is not None


def completion(only: Chunk) -> Completion:
    """The result of a request that was not streamed, from its one chunk."""
    assert only.finish_reason
    return Completion(
        text=only.text,
        token_ids=only.token_ids,
        num_input_tokens=only.num_input_tokens,
        finish_reason=only.finish_reason,
    )


def _prompt_input(prompt: Prompt) -> dict[str, list[Any]]:
    try:
        if isinstance(prompt, str):
            return {"text_input": [prompt.encode()]}
        if isinstance(prompt, bytes | bytearray):
            raise TypeError("bytes must be decoded first")
        ids = [operator.index(token) for token in prompt]
    except (TypeError, UnicodeError) as error:
        raise InvalidRequestError(f"the prompt must be text or token ids: {error}") from None
    if (largest := max(ids, key=abs, default=0)).bit_length() > 31:
        raise InvalidRequestError(f"input_ids holds the token id {largest}, which is not an INT32")
    return {"input_ids": ids}


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise InvalidRequestError(f"an option cannot be a {type(value).__name__}")


def _chunk(message: Any) -> Chunk:
    text, token_ids, counts, reasons = map(InferResult(message.infer_response).as_numpy, _OUTPUTS)
    reason = reasons[0].decode()
    return Chunk(
        text=text[0].decode(),
        token_ids=token_ids.tolist(),
        num_input_tokens=int(counts[0]),
        finish_reason=None if reason == vllm.MID_STREAM else FinishReason(reason),
    )


def _error(text: str) -> GenloopError:
    # What has no tag came from Triton itself, before the model saw the request.
    return untag(text) or UnavailableError(text)
