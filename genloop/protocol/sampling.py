"""How a sequence chooses its tokens, and what the sampler reports about each."""

from typing import Annotated, Any, NamedTuple, Self

from msgspec import Meta, Struct

from genloop.protocol.processors import MAX_EXTRA_ARGS_CHARACTERS, encode_extra_args
from genloop.protocol.request import MAX_BEAMS, MAX_BIASES, MAX_LOGPROBS, MAX_NGRAM_SIZE, Options

_INT32_MAX = 2**31 - 1


class TimestampRules(Struct, frozen=True, kw_only=True):
    """Whisper's timestamps come in pairs around each segment's text, and never go back in time."""

    first_id: int
    """The timestamp of 0 s. Each later id is one step later."""
    text_ids: int
    """The ids below this one are text. It is the end id."""
    max_initial: int
    """The most steps before the first segment may start."""


class TokenRules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Bans that depend on the position or on the tokens so far, as transformers' processors do."""

    forced: dict[int, Annotated[tuple[int, ...], Meta(min_length=1)]] = {}
    """By position, the ids of which the likeliest is taken, whatever the other rules say."""
    text_start: int = 0
    """The position after the prompt, and after any forced tokens that only complete it."""
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    """These are banned only at `text_start`."""
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=MAX_NGRAM_SIZE)] = 0
    timestamps: TimestampRules | None = None


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of a request's options that the worker needs, with every text turned into ids."""

    seed: int = 0
    """Unsigned, 64 bits. With the position it fixes a draw, whatever else is in the batch."""
    prompt_length: int = 0
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    """0 is greedy."""
    top_k: Annotated[int, Meta(ge=0)] = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    end_ids: tuple[int, ...] = ()
    min_length: int = 0
    """The end ids are banned until the prompt and the output together are this long."""
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_BIASES)] = {}
    bad_sequences: tuple[Annotated[tuple[int, ...], Meta(min_length=1)], ...] = ()
    """The last id of each is banned wherever it would complete that sequence."""
    rules: TokenRules | None = None
    num_beams: Annotated[int, Meta(ge=1, le=MAX_BEAMS)] = 1
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    return_logits: bool = False
    return_device_ids: bool = False
    """Whether the client's `token_ids` are to be sent from device memory."""
    extra_args: Annotated[str, Meta(max_length=MAX_EXTRA_ARGS_CHARACTERS)] = ""
    """The request's arguments for the logits processors, as JSON. Empty if it has none."""
    is_probe: bool = False
    """The logits processors do not see a probe, nor a sequence that returns no token."""

    @classmethod
    def from_options(cls, options: Options, prompt_length: int, **fields: Any) -> Self:
        """`fields` are those that do not follow from the options alone, such as the seed."""
        fields.setdefault("min_length", min(prompt_length + options.min_tokens, _INT32_MAX))
        return cls(
            prompt_length=prompt_length,
            temperature=0.0 if options.greedy or options.num_beams > 1 else options.temperature,
            top_k=options.top_k if 0 < options.top_k <= _INT32_MAX else 0,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=options.logit_bias,
            num_beams=options.num_beams,
            logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
            extra_args=encode_extra_args(options.extra_args),
            **fields,
        )

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class TokenLogprobs(NamedTuple):
    """One position's log probabilities, from the logits before any option changed them."""

    logprob: float
    """The chosen token's."""
    rank: int
    top: list[tuple[int, float]]
    """The likeliest tokens, each with its log probability."""
