"""Errors, split by whose fault they are."""

import re
from typing import ClassVar, NamedTuple


class GenloopError(Exception):
    """The base of every error that genloop raises."""

    kind: ClassVar[str] = "error"


class InvalidRequestError(GenloopError):
    """The request is at fault, and would be refused again."""

    kind = "invalid_request"


class OverloadedError(GenloopError):
    """The queue is full. The same request may succeed later."""

    kind = "overloaded"


class GenerationError(GenloopError):
    """The server accepted the request and could not finish it."""

    kind = "generation_failed"


class UnavailableError(GenloopError):
    """The server or the model cannot be reached, or is shutting down."""

    kind = "unavailable"


class SetupError(GenloopError):
    """The checkpoint, the environment or the configuration is at fault."""

    kind = "bad_setup"


class CacheLostError(GenloopError):
    """A step model was called before anyone had claimed its cache, as after a reload."""

    kind = "cache_lost"


class ModelError(GenloopError):
    """A call to another model in the server failed."""

    kind = "model_failed"

    def __init__(self, message: str, model: str = "") -> None:
        super().__init__(message)
        self.model = model


class ModelTimeoutError(ModelError, TimeoutError):
    """Another model in the server did not answer in time."""


_KINDS = {error.kind: error for error in GenloopError.__subclasses__()}
_TAGGED = re.compile(rf"\[({'|'.join(_KINDS)})\] (.*)")


class Failure(NamedTuple):
    """An error as plain data, so that it can be put in a message."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind = error.kind if isinstance(error, GenloopError) else GenerationError.kind
        return cls(kind, str(error))

    def as_error(self) -> GenloopError:
        return _KINDS.get(self.kind, GenerationError)(self.message)


def lacks_audio(error: GenloopError) -> bool:
    """Whether a speech model has refused a request because it held only text."""
    return str(error).endswith("the request has no audio")


def tag(error: GenloopError) -> str:
    """Format the error as one line with its kind, since gRPC streams and logs carry only text."""
    return f"[{error.kind}] {' '.join(str(error).splitlines())}"


def untag(text: str) -> GenloopError | None:
    """Return the first tagged error in `text`, if there is one."""
    found = _TAGGED.search(text)
    return _KINDS[found[1]](found[2]) if found else None
