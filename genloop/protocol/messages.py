"""The messages between the frontend and the engine. Each names one sequence by its id."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from genloop.protocol.errors import Failure
from genloop.protocol.profile import StepProfile
from genloop.protocol.report import Report
from genloop.protocol.request import EarlyStopping, FinishReason, Structure
from genloop.protocol.sampling import SamplingParams, TokenLogprobs
from genloop.protocol.scope import DEFAULT_SCOPE, Scope
from genloop.protocol.step import EncoderInput, WorkerInfo


class GrammarRequest(NamedTuple):
    grammar_id: int
    """The `n` sequences of a prompt have the same id, and share one compilation."""
    structure: Structure


class BeamRequest(NamedTuple):
    """The `n` sequences of a prompt share one search, and get its `n` best hypotheses."""

    sequence_ids: list[int]
    length_penalty: float
    early_stopping: EarlyStopping


class Add(NamedTuple):
    """Start a sequence."""

    sequence_id: int
    prompt: list[int]
    max_length: int
    """The most tokens in the prompt and the output together. It may leave room for no output."""
    params: SamplingParams
    grammar: GrammarRequest | None
    arrived_at: float
    """When its request reached the model, by `time.perf_counter`."""
    is_probe: bool = False
    """A probe ends as soon as a step succeeds for anyone, and is left out of the metrics."""
    scope: Scope = DEFAULT_SCOPE
    beams: BeamRequest | None = None
    encoder_input: EncoderInput | None = None
    """For an encoder-decoder model, whose `prompt` is only the decoder's first tokens."""
    is_continuation: bool = False
    """Whether it is a recording's next window, which neither queues again nor can be refused."""


class Abort(NamedTuple):
    """Stop a sequence and free what it holds. It may have ended already."""

    sequence_id: int


class TokenDetails(NamedTuple):
    """What a request may ask for beside its tokens. The lists have an entry for each token."""

    logprobs: list[TokenLogprobs]
    logit_rows: list[int]
    """Rows of `ResultArrays.logits`."""
    id_row: tuple[int, int] | None
    """A row of `ResultArrays.device_ids`, and the position at which it starts."""


class Update(NamedTuple):
    """A sequence's new tokens. Its last update has a finish reason or a failure."""

    sequence_id: int
    tokens: list[int]
    finish_reason: FinishReason | None = None
    failure: Failure | None = None
    details: TokenDetails | None = None
    cached_tokens: int = 0
    """With the first token, how many of the prompt's came from the prefix cache."""
    scores: bytes = b""
    """The packed log probabilities of the prompt's next tokens. They come before any output."""


class ResultArrays(NamedTuple):
    """The arrays of a `StepResult`, on the worker's device. The engine only passes them on."""

    device_ids: Any = None
    logits: Any = None


class EngineOutputs(NamedTuple):
    updates: list[Update]
    arrays: ResultArrays


class EngineHandle(Protocol):
    """An engine as a frontend sees it: in this process, or in another."""

    worker_info: WorkerInfo
    first_sequence_id: int
    """The frontend numbers its sequences from here."""

    def start(
        self, deliver: Callable[[EngineOutputs], None], on_failure: Callable[[str], None]
    ) -> None:
        """One thread calls both functions. `on_failure` says why no more outputs will come."""

    def send(self, messages: Sequence[Add] | Sequence[Abort], /) -> None:
        """Any thread may call this. The `Add`s of one call are the sequences of one request."""

    def close(self) -> None: ...


class EngineSite(Protocol):
    """Where engines come from. It is made while the model loads, and outlives each engine."""

    profile: StepProfile

    @property
    def stale_reason(self) -> str:
        """Empty, unless the step model has changed so much that the engine must be replaced."""

    @property
    def is_stuck(self) -> bool:
        """Whether a call has passed the step timeout, and has still not returned."""

    def start(self) -> EngineHandle:
        """Raises UnavailableError if the step model cannot be reached."""

    def report(self) -> Report: ...

    def close(self) -> None: ...
