"""Sequences, and the scheduler's choice of what they compute next."""

from dataclasses import dataclass, field
from typing import NamedTuple

from genloop.protocol.scope import DEFAULT_SCOPE, Scope
from genloop.protocol.step import Batch, BeamSpan, Draft

NO_SLOT = -1


@dataclass(eq=False, slots=True)
class Sequence:
    """Known tokens, of which the first `computed` are in the cache. Steps close the gap."""

    tokens: list[int]
    max_length: int
    """No token is drawn past this length."""
    pending: int = 0
    """Tokens that scheduled steps will draw if every draft holds, and that `tokens` still lacks."""
    computed: int = 0
    """As it will be once the scheduled steps have run."""
    slot: int = NO_SLOT
    """Its row in the worker's token table. It keeps that through a preemption."""
    blocks: list[int] = field(default_factory=list)
    scope: Scope = DEFAULT_SCOPE
    to_score: int = 0
    """How many leading positions must give logits, to score the prompt token after each."""
    scored: int = 0
    """How many of those have, once the scheduled steps have run."""
    cached_tokens: int | None = None
    """How many tokens the prefix cache held when the sequence first ran."""
    encoder_tokens: int = 0
    """The length of its encoder's input."""

    beams: list["Sequence"] = field(default_factory=list)
    """If it leads a beam search, all of the beams. It is the first of them."""
    score: float = 0.0
    """A beam's sum of log probabilities."""
    is_idle: bool = False
    """Whether it is a beam that had no candidate to take. It keeps only its slot."""
    forked_block: int | None = None
    """The block from which a new beam has yet to copy the tokens after its last full block."""

    @property
    def members(self) -> list["Sequence"]:
        """The sequences that are admitted, preempted and released with it."""
        return self.beams or [self]

    @property
    def is_scoring(self) -> bool:
        return self.scored < self.to_score


class Load(NamedTuple):
    """What could run in the next step."""

    prompts: int
    prompt_tokens: int
    """Of those prompts, the tokens that are yet to be computed."""
    decoding: int


class Span(NamedTuple):
    """A run of one sequence's tokens. What its cache holds from `start` on is discarded."""

    sequence: Sequence
    start: int
    tokens: int
    logits: int
    """How many of the span's last positions are sampled. All but the first follow drafts."""


class Copy(NamedTuple):
    """Duplicates the first `tokens` cache entries of a block, before the step's spans run."""

    source: int
    target: int
    tokens: int


@dataclass(slots=True)
class Schedule:
    """The engine's own record of a step. The worker gets a copy of it as plain data."""

    spans: list[Span] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    """Sequences that have just been given a slot, so the worker does not know them yet."""
    prompt_tokens: int = 0
    """How much of the prompt budget the spans use."""
    finishes_prompts: bool = False
    """Whether it computes prompts, and leaves none that a later step could take."""
    encoder_tokens: int = 0
    extra_steps: list[int] = field(default_factory=list)
    """For each span, how many decode steps follow it in the same call. Empty if none do."""
    scored: dict[int, int] = field(default_factory=dict)
    """By a span's index, how many of its positions score a prompt token."""
    beams: dict[int, Sequence] = field(default_factory=dict)
    """By the index of a beam's span, the beam that leads its search."""
    drafts: list[Draft] = field(default_factory=list)
    """The drafts that the engine has made itself."""
    draft_steps: list["Schedule"] = field(default_factory=list)
    """Steps of the draft model, which run first and write their drafts to the token table."""
    has_drafts: bool = False
    reused_tokens: int = 0
    preemptions: int = 0

    @property
    def rows(self) -> int:
        """The rows of logits that the spans give."""
        return sum(span.logits for span in self.spans) + sum(self.scored.values())

    @property
    def requests(self) -> list[Sequence]:
        """Each span's sequence, or for a beam the leader of its search."""
        return [self.beams.get(index, span.sequence) for index, span in enumerate(self.spans)]

    def to_batch(self) -> Batch:
        sequences, starts, tokens, logits = map(list, zip(*self.spans, strict=True))
        slots = [sequence.slot for sequence in sequences]
        blocks = [sequence.blocks.copy() for sequence in sequences]
        batch = Batch(slots, starts, tokens, logits, blocks, [*self.copies])
        adapters = [sequence.scope.adapter for sequence in sequences]
        if any(adapters):
            batch.adapters = adapters
        if self.scored:
            batch.scored = [self.scored.get(index, 0) for index in range(len(slots))]
        if self.beams:
            batch.beams = [
                BeamSpan(index, leader.slot, sequences[index].score)
                for index, leader in self.beams.items()
                if logits[index]
            ]
        return batch
