"""Responses to one request of a decoupled model."""

from collections.abc import Collection
from typing import Any

import triton_python_backend_utils as pb_utils

from genloop.errors import GenloopError, InvalidRequestError, OverloadedError, UnavailableError, tag
from genloop.request import Output
from genloop.triton.tensors import to_tensors
from genloop.wire import vllm

_CODES = {
    InvalidRequestError: "INVALID_ARG",
    OverloadedError: "UNAVAILABLE",
    UnavailableError: "UNAVAILABLE",
}


def error_response(error: GenloopError) -> Any:
    code = getattr(pb_utils.TritonError, _CODES.get(type(error), "INTERNAL"))
    message = tag(error).encode(errors="backslashreplace").decode()
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(message, code))


class Responder:
    """The server can crash if two threads use one of these, or if it is used after its end.

    It can also crash on an output that was not requested, and on a FINAL flag sent by itself.
    """

    def __init__(self, request: Any, outputs: Collection[str]) -> None:
        self._sender = request.get_response_sender()
        self._outputs = outputs

    def send(self, output: Output) -> None:
        # With a device tensor this is the deferred send: the server allocates the buffer, this
        # thread fills it, and only then does the response leave and the call return.
        tensors = to_tensors(vllm.encode_output(output, self._outputs))
        self._send(pb_utils.InferenceResponse(tensors), final=output.finish_reason is not None)

    def fail(self, error: GenloopError) -> None:
        self._send(error_response(error), final=True)

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def _send(self, response: Any, final: bool) -> None:
        self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0)
