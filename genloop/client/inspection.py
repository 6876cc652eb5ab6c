"""Questions about a running model."""

import contextlib
import queue
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import tritonclient.grpc as triton

from genloop.errors import UnavailableError
from genloop.wire.report import Report

_TIMEOUT_SECONDS = 60


def model_config(url: str, name: str) -> Any:
    with _connected(url, name) as client:
        return client.get_model_config(name, client_timeout=_TIMEOUT_SECONDS).config


def describe(url: str, name: str) -> Report:
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    shape = [1, 1] if model_config(url, name).max_batch_size else [1]
    question = triton.InferInput("describe", shape, "BOOL").set_data_from_numpy(
        np.ones(shape, bool)
    )
    with _connected(url, name) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        client.async_stream_infer(name, [question])
        client.stop_stream()
        if isinstance(answer := answers.get(), Exception):
            raise answer
    return msgspec.json.decode(answer.as_numpy("text_output")[0], type=Report)


@contextlib.contextmanager
def _connected(url: str, name: str) -> Iterator[Any]:
    try:
        with triton.InferenceServerClient(url) as client:
            yield client
    except triton.InferenceServerException as error:
        raise UnavailableError(f"{name} at {url} did not answer: {error.message()}") from error
