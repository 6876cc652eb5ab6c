"""A generation's request and options, and the outputs that it produces."""

import builtins
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from genloop.protocol.chat import ReplyOptions
from genloop.protocol.errors import InvalidRequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BIASES = 1024
MAX_BAD_WORDS = 1024
MAX_LOGPROBS = 20
MAX_N = 128
MAX_BEAMS = 32
MAX_NGRAM_SIZE = 64
MAX_SALT_LENGTH = 1024
MAX_STRUCTURE_CHARACTERS = 128 << 10
MAX_REPLY_STRUCTURE_CHARACTERS = 1 << 20
SAMPLING_RATE = 16_000
MAX_AUDIO_SECONDS = 30 * 60
UNLIMITED = 2**63 - 1
LOWEST_LOGPROB = -9999.0
"""Any lower log probability is reported as this, since JSON has no infinity."""

_REPLY_KINDS = {"tools": "tools", "answer": "structured_outputs"}
_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, MAX_N),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "max_tokens": (0, UNLIMITED),
    "min_tokens": (0, 2**63 - 1),
    "temperature": (0, 1e6),
    "top_k": (-1, 2**63 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (-(2**63), 2**64 - 1),
    "num_beams": (1, MAX_BEAMS),
    "length_penalty": (-10, 10),
    "no_repeat_ngram_size": (0, MAX_NGRAM_SIZE),
}
# A temperature below this counts as greedy. Dividing by it could overflow float32, and would not
# change which token is drawn.
_GREEDY_BELOW = 1e-5


EarlyStopping = bool | Literal["never"]
StopRule = Callable[[tuple[int, ...], str], object]
"""Given an output's token ids and text so far, it returns something true to end that output."""


class FinishReason(enum.StrEnum):
    """Why a generation ended."""

    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"
    TOOL_CALLS = "tool_calls"
    """Only a client gives this reason, to a chat that has stopped after its calls."""


@dataclass(frozen=True, slots=True)
class Structure:
    """The form that an output must have."""

    kind: Literal["json", "regex", "choice", "grammar", "tools", "answer"]
    text: str
    """A JSON Schema, a pattern, a JSON list of strings, or a grammar in Lark or GBNF.

    No client sends the last two kinds, which the frontend makes for a chat's whole reply. Their
    text is JSON, with a grammar in `lark` and the kind and text of each of its `parts`.
    """

    def __post_init__(self) -> None:
        is_reply = self.kind in _REPLY_KINDS
        limit = MAX_REPLY_STRUCTURE_CHARACTERS if is_reply else MAX_STRUCTURE_CHARACTERS
        if len(self.text) > limit:
            size = f"{len(self.text)} characters" + (" as a grammar" if is_reply else "")
            raise InvalidRequestError(
                f"{structure_key(self.kind)} has {size}; the limit is {limit}"
            )


def structure_key(kind: str) -> str:
    """The part of a request that a `Structure` of this kind comes from, for error messages."""
    return _REPLY_KINDS.get(kind, f"structured_outputs.{kind}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """How to sample and when to stop, under vLLM's names and with its defaults."""

    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    bad_words: tuple[str, ...] = ()
    structured_outputs: Structure | None = None
    extra_args: dict[str, Any] = field(default_factory=dict)
    """For the logits processors."""
    lora_name: str | None = None
    cache_salt: str | None = None
    """Only requests with the same salt share what the prefix cache holds."""
    # These four are transformers', with its defaults.
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: EarlyStopping = False
    no_repeat_ngram_size: int = 0

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}")
        if self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})"
            )
        if self.structured_outputs and (self.ignore_eos or self.min_tokens):
            raise InvalidRequestError(
                f"{'ignore_eos' if self.ignore_eos else 'min_tokens'} cannot go with "
                "structured_outputs, whose grammar says where the text ends"
            )
        if self.num_beams > 1 and (conflict := self.conflict_with_beams(self.num_beams)):
            raise InvalidRequestError(f"{conflict} cannot go with num_beams = {self.num_beams}")
        if self.cache_salt == "":
            raise InvalidRequestError("cache_salt is empty; leave it out to share the cache")
        for what, size, limit in (
            ("the number of strings in stop", len(self.stop), MAX_STOP_STRINGS),
            ("the length of a stop string", _max_length(self.stop), MAX_STOP_LENGTH),
            ("the number of stop_token_ids", len(self.stop_token_ids), MAX_STOP_TOKEN_IDS),
            ("the number of entries in logit_bias", len(self.logit_bias), MAX_BIASES),
            ("the number of bad_words", len(self.bad_words), MAX_BAD_WORDS),
            ("the length of one of bad_words", _max_length(self.bad_words), MAX_STOP_LENGTH),
            ("the length of cache_salt", len(self.cache_salt or ""), MAX_SALT_LENGTH),
        ):
            if size > limit:
                raise InvalidRequestError(f"{what} is {size}; the limit is {limit}")
        for bias in self.logit_bias.values():
            if not -100 <= bias <= 100:
                raise InvalidRequestError(f"logit_bias must be from -100 to 100, not {bias}")

    def conflict_with_beams(self, num_beams: int) -> str | None:
        """The option, if any, that a search with this many beams could not honour."""
        conflicts = {
            f"n = {self.n}": self.n > num_beams,
            "structured_outputs": self.structured_outputs is not None,
            "prompt_logprobs": self.prompt_logprobs is not None,
            "logprobs above 0": bool(self.logprobs),
            "max_tokens = 0": not self.max_tokens,
        }
        return next((name for name, is_conflict in conflicts.items() if is_conflict), None)

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_p == 0


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages that the checkpoint's chat template has yet to turn into a prompt."""

    messages: list[dict[str, Any]]
    variables: dict[str, Any] = field(default_factory=dict)
    reply: ReplyOptions | None = None
    """With these, the output's text is tagged as in `genloop.text.replies.tags`."""


@dataclass(frozen=True, slots=True)
class Audio:
    """A recording for a speech model, and what to make of it."""

    samples: Any
    """A one-dimensional FP32 array of one channel, at `SAMPLING_RATE`."""
    language: str | None = None
    """A code such as "de". Without one, the model detects the language."""
    task: str = "transcribe"
    timestamps: bool = False
    """Whether to split the text into timed segments. A recording of several windows always is."""
    previous_text: str = ""
    """The model takes this for what was said before, and follows its spelling and style."""


@dataclass(frozen=True, slots=True)
class Segment:
    """A timed piece of a transcript. Its times are seconds from the recording's start."""

    start: float
    end: float
    text: str
    token_ids: list[int]


@dataclass(frozen=True, slots=True)
class Transcript:
    """What an output says of a recording beside its text."""

    language: str | None
    segments: list[Segment]
    """Those that have ended since the last output."""


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt and what to do with it, whichever dialect it arrived in."""

    prompt: str | list[int] | Chat | Audio
    options: Options = field(default_factory=Options)
    streaming: bool = False
    echo_prompt: bool = False
    cancel_key: str | None = None
    end_ids: tuple[int, ...] | None = None
    """If these are given, they replace the model's own end ids."""
    return_logits: bool = False
    return_token_ids: bool = False
    is_probe: bool = False
    stop_rules: tuple[StopRule, ...] = ()
    """Only code in the server can give these. They never leave the frontend."""

    @property
    def may_stop_on_text(self) -> bool:
        """Whether the frontend may end it before the engine would."""
        return bool(self.options.stop or self.stop_rules or (self.reply and self.reply.tools))

    @property
    def reply(self) -> ReplyOptions | None:
        return self.prompt.reply if isinstance(self.prompt, Chat) else None


@dataclass(frozen=True, slots=True)
class Tokenize:
    """Asks for the token ids of a text or a chat, or for the text of token ids."""

    prompt: str | list[int] | Chat
    add_special_tokens: bool
    return_token_strs: bool


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability after any logits processors, and before any option changed it."""

    token_id: int
    text: str
    logprob: float
    rank: int
    """The likeliest token has rank 1."""
    top: tuple["Logprob", ...] = ()
    """For a chosen token, the likeliest ones at its position."""
    bytes: builtins.bytes | None = None
    """The token's own bytes where they are not whole UTF-8, and `text` has U+FFFD instead."""


@dataclass(slots=True)
class Output:
    """What a sequence has generated since its last output."""

    text: str
    token_ids: Any
    """An INT32 array. With a worker on a GPU, it is in device memory if the request returns it."""
    prompt_length: int
    finish_reason: FinishReason | None
    """Set on a sequence's last output, and on no other."""
    index: int = 0
    logprobs: list[Logprob] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    logits: list[Any] = field(default_factory=list)
    """One FP32 row for each token, on the worker's device."""
    prompt_logprobs: list[Logprob | None] = field(default_factory=list)
    """For the prompt's next tokens. The very first is None, since nothing comes before it."""
    first_prompt_token: Logprob | None = None
    """Beside that None, the token itself, with a logprob and a rank of 0."""
    num_cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache. The first token brings it."""
    transcript: Transcript | None = None


def _max_length(texts: tuple[str, ...]) -> int:
    return max(map(len, texts), default=0)
