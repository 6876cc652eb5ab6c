"""The messages between the engine and the worker: a plan goes in, and a reply comes out.

The worker keeps its own state for each slot, so a plan holds only what has changed. The two may be
in different processes. docs/architecture.md describes the exchange.
"""

import enum
from typing import Any, Protocol

from msgspec import Struct

from genloop.protocol.errors import Failure
from genloop.protocol.limits import Capacity
from genloop.protocol.request import Structure
from genloop.protocol.sampling import SamplingParams, TokenLogprobs

MAX_STEPS = 8
"""The most decode steps that one plan runs."""


class Placement(enum.StrEnum):
    """Where the worker runs."""

    STEP_MODEL = "step_model"
    """With the graph, in the step model. The BLS call carries a plan in and ids out."""
    GENERATION_MODEL = "generation_model"
    """With the engine. The BLS call carries device ids in and device logits out."""
    IN_PROCESS = "in_process"
    """With the engine and the graph, so there is no BLS call."""


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """What the engine must know of its worker."""

    capacity: Capacity
    is_paged: bool = True
    """Whether sequences share one cache of blocks. Prefix caching and drafts need that."""
    runs_ahead: bool = False
    """Whether to send each plan before the last one's result is read. A sequence that draws an
    end id then costs a few needless rows, which only a GPU has to spare."""
    max_steps: int = 1
    on_gpu: bool = False
    logits_processors: tuple[str, ...] = ()
    """Their names, in the order in which they run."""
    gives_every_position: bool = True
    """Whether a span may ask for the logits of more than its last position."""


class EncoderInput(Struct, frozen=True, array_like=True):
    """What an encoder reads: token ids, or the features of a window of audio."""

    key: int
    """The sequences of a request have the same key, and share one run of the encoder."""
    ids: list[int] = []
    features: bytes = b""
    """FP32 values, in the shape `Capacity.audio_features`."""


class NewSequence(Struct, array_like=True):
    """Puts a sequence in a slot. It stays there until the slot is released."""

    slot: int
    tokens: list[int]
    """The prompt. After a reset, the output so far follows it."""
    params: SamplingParams
    grammar: int | None = None
    """The id of a grammar that the worker has reported as compiled."""
    encoder_key: int | None = None
    """The key of one of the plan's `encoder_inputs`."""


class Fork(Struct, array_like=True):
    """Makes a slot's sequence that of another slot, or of itself, with one more token."""

    parent: int
    slot: int
    length: int
    """The parent's, before the new token."""
    token: int


class BeamSpan(Struct, array_like=True):
    """Says that a span's row of logits continues a beam."""

    span: int
    search: int
    """The beams of one search have the same number, and are next to each other in the batch."""
    score: float
    """The sum of the log probabilities of the beam's tokens."""


class Batch(Struct, array_like=True):
    """The input of one forward pass, as columns with an entry for each span.

    A span is a run of one sequence's tokens. Their ids are in the worker's token table.
    """

    slots: list[int]
    starts: list[int]
    """The first position of each span. What the cache holds from there on is discarded."""
    tokens: list[int]
    logits: list[int]
    """How many of each span's last positions are sampled. All but the first follow drafts."""
    blocks: list[list[int]]
    copies: list[tuple[int, int, int]] = []
    """A source block, a target block and a token count. These are copied first, in order."""
    adapters: list[int] = []
    """Each span's LoRA adapter. Empty if none has one."""
    scored: list[int] = []
    """For each span, how many positions before the sampled ones score the prompt token that
    follows them. Empty if none do."""
    beams: list[BeamSpan] = []


class Draft(Struct, array_like=True):
    """Guessed tokens, to be written to a slot from `start` on."""

    slot: int
    start: int
    tokens: list[int]


class StepPlan(Struct, kw_only=True, omit_defaults=True):
    """One call of the worker, which acts on the fields in this order."""

    number: int
    reset: bool = False
    """Forget every slot, grammar and unread result."""
    dropped_grammars: list[int] = []
    new_grammars: dict[int, Structure] = {}
    """To compile in the background, by id."""
    forks: list[Fork] = []
    released_slots: list[int] = []
    encoder_inputs: list[EncoderInput] = []
    new_sequences: list[NewSequence] = []
    drafts: list[Draft] = []
    draft_batches: list[Batch] = []
    """Forward passes of the draft model, whose samples become drafts."""
    batch: Batch | None = None
    extra_steps: list[int] = []
    """For each span of the batch, how many decode steps follow it. Empty if none do."""
    fetch: int | None = None
    """The number of the plan whose result the reply waits for and carries."""


class StepResult(Struct, kw_only=True, omit_defaults=True):
    """What came of one plan's batch. The dicts are keyed by a span's index in the batch."""

    number: int
    failure: Failure | None = None
    """If the step failed, there is nothing else, and the cache cannot be trusted."""
    has_placeholder_drafts: bool = False
    """The draft model failed, so its drafts were made up. The tokens are right all the same."""
    tokens: list[list[int]] = []
    """Each span's new tokens, up to and including the first that differs from its draft."""
    errors: dict[int, str] = {}
    """Why a span could draw no token after those that it has."""
    candidates: dict[int, list[tuple[int, float]]] = {}
    """For a beam, those of its next tokens that are among its search's best, with their scores.
    The best comes first. A beam's entry in `tokens` means nothing."""
    logprobs: dict[int, list[TokenLogprobs]] = {}
    scores: dict[int, bytes] = {}
    """The packed log probabilities of the prompt tokens that the span has scored."""
    logit_rows: dict[int, list[int]] = {}
    """For each new token, its row of `logits`."""
    id_rows: dict[int, tuple[int, int]] = {}
    """The span's row of `device_ids`, and the position in the sequence at which that row starts."""
    seconds: float = 0.0
    """The time that the device took."""
    host_fallbacks: int = 0
    """Steps whose logits had to be uploaded, because the server returned them in host memory."""

    # These two are arrays on the worker's device. Between processes they travel as tensors.
    logits: Any = None
    device_ids: Any = None
    """A row holds a sequence's latest ids, old ones too, so that a response that merges several
    results can still be sent from one piece of memory."""


class DraftModelInfo(Struct, frozen=True):
    connection: int
    """It changes whenever the draft model starts again with an empty cache."""
    capacity: Capacity


class StepReply(Struct, kw_only=True, omit_defaults=True):
    result: StepResult | None = None
    grammars: dict[int, Failure | None] = {}
    """The grammars whose compiling has ended since the last reply, each with its failure if any."""
    draft_model: DraftModelInfo | None = None
    """None while there is no draft model that works."""
    profile: dict[str, float] = {}
    """The worker's seconds in each phase since the last reply."""
    seconds: float = 0.0
    """How long the worker took to reply."""


class WorkerHandle(Protocol):
    """A worker as the engine sees it: in this process, or behind a BLS call."""

    info: WorkerInfo

    def execute(self, plan: StepPlan) -> StepReply:
        """Start the plan, and wait for the result that it asks for. One thread calls this."""
