"""Questions about a running model."""

import contextlib
import queue
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import tritonclient.grpc as triton

from genloop.client.exchange import CHANNEL_OPTIONS
from genloop.protocol.errors import UnavailableError
from genloop.protocol.report import Report

_TIMEOUT_SECONDS = 60


def model_config(url: str, name: str) -> Any:
    with _connected(url, name) as client:
        return client.get_model_config(name, client_timeout=_TIMEOUT_SECONDS).config


def describe(url: str, name: str) -> Report:
    return msgspec.json.decode(_ask(url, name, "describe", _TIMEOUT_SECONDS), type=Report)


def continues_prompts(url: str, name: str) -> bool:
    """Whether the model's output continues its prompt, as that of an encoder-decoder does not."""
    # A user's model may describe nothing. If the server is away, the request itself will say so.
    with contextlib.suppress(UnavailableError, msgspec.DecodeError):
        return not describe(url, name).has_encoder
    return True


def adapters_of(url: str, name: str, timeout: float) -> tuple[str, ...]:
    """The names of a model's LoRA adapters."""

    def ask() -> tuple[str, ...] | None:
        return msgspec.json.decode(_ask(url, name, "describe", timeout), type=Report).adapters

    adapters = ask()
    if adapters is None:
        probe(url, name, timeout)  # It starts the engine, which learns them from the step model.
        adapters = ask()
    return adapters or ()


def probe(url: str, name: str, timeout: float) -> None:
    """Returns once the model has shown that it generates."""
    _ask(url, name, "probe", timeout)


def _ask(url: str, name: str, flag: str, timeout: float) -> bytes:
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with _connected(url, name) as client:
        batched = client.get_model_config(name, client_timeout=timeout).config.max_batch_size
        value = np.ones([1, 1] if batched else [1], bool)
        question = triton.InferInput(flag, value.shape, "BOOL").set_data_from_numpy(value)
        client.start_stream(lambda result, error: answers.put(error or result), timeout)
        client.async_stream_infer(name, [question])
        client.stop_stream()
        if answers.empty():
            raise UnavailableError(f"{name} at {url} did not answer")
        if isinstance(answer := answers.get(), Exception):
            raise answer
    return bytes(answer.as_numpy("text_output")[0])


@contextlib.contextmanager
def _connected(url: str, name: str) -> Iterator[Any]:
    try:
        with triton.InferenceServerClient(url, channel_args=CHANNEL_OPTIONS) as client:
            yield client
    except triton.InferenceServerException as error:
        raise UnavailableError(f"{name} at {url} did not answer: {error.message()}") from error
