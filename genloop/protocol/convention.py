"""Works out a step model's calling convention from the names and shapes of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self, get_args

from genloop.protocol.encoder_convention import EncoderConvention, detect_encoder
from genloop.protocol.errors import SetupError
from genloop.protocol.limits import Capacity, Limits, parse_count
from genloop.protocol.manifest import Callee
from genloop.protocol.tensor import Signature, Tensor
from genloop.protocol.tensor_set import FLOAT_BYTES, INTEGERS, MASK_TYPES, TensorSet

Padding = Literal["left", "right", "none"]

PREFILL_TOKENS = 256
_DEFAULT_STREAMS = 16
DEFAULT_STREAMS_WITH_ENCODER = 32
"""These models often search with several beams, and each takes a stream."""
_DEFAULT_CONTEXT = 2048
_UNKNOWN_CONTEXT = 1024


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """Settings for a model whose tensors have unusual names, or whose signature omits a fact."""

    ids_input: str | None = None
    mask_input: str | None = None
    positions_input: str | None = None
    logits_output: str | None = None
    past_prefix: str | None = None
    present_prefix: str = "present"
    head_size: str | None = None
    padding: str | None = None
    encoder_file: str | None = None

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def parse(cls, pairs: list[str]) -> dict[str, str]:
        """Turn KEY=VALUE texts into config parameters."""
        parameters = {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
        for key, value in parameters.items():
            if key not in cls.names() or not value:
                raise SetupError(
                    f"An override is KEY=VALUE with one of {', '.join(cls.names())}; not {key!r}."
                )
        return parameters

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> Self:
        overrides = cls(**{name: parameters[name] for name in cls.names() if name in parameters})
        if overrides.padding not in (None, *get_args(Padding)):
            raise SetupError(f"padding must be left, right or none, not {overrides.padding!r}.")
        return overrides


@dataclass(frozen=True, kw_only=True)
class Convention:
    """How to call a model: which tensor plays each part.

    A model without `caches` takes the full sequence at every step. A model with them takes its KV
    cache as past inputs, and returns it as present outputs.
    """

    inputs: Signature
    ids: str
    mask: str | None
    positions: str | None
    logits: str
    last_only: bool
    """Whether the model returns logits only for the last position."""
    vocabulary: int | None
    caches: dict[str, str]
    """The name of the present output for each past input."""
    cache_switch: str | None
    """The input of optimum's merged decoder that says whether the past is to be used."""
    max_batch: int | None
    padding: str | None
    encoder: EncoderConvention | None = None

    def __str__(self) -> str:
        start = "an encoder, then " if self.encoder else ""
        if not self.caches:
            return f"{start}full sequence"
        return f"{start}past in, present out, cache tensors: {len(self.caches)}"

    def outputs_for(self, inputs: Mapping[str, Any]) -> list[str]:
        """The outputs to ask for in a call with these inputs."""
        names = [self.logits, *self.caches.values()]
        if self.encoder and self.cache_switch and not inputs[self.cache_switch][0]:
            names += self.encoder.from_first_call.values()
        return names

    @property
    def takes_prompt_chunks(self) -> bool:
        """Whether a prompt can be computed over several calls.

        That needs a cache. A merged decoder has one, but its branch with a past was traced with a
        single new token, and may lack the causal mask that several need.
        """
        return bool(self.caches) and not self.cache_switch

    @property
    def fixed_length(self) -> int | None:
        return _known(self.inputs[self.ids].dims[1])

    @property
    def cache_bytes_per_token(self) -> int:
        pasts = [self.inputs[name] for name in self.caches]
        return sum(FLOAT_BYTES[dtype] * dims[1] * dims[3] for dtype, dims in pasts)


def detect(name: str, callee: Callee, overrides: Overrides, tokenizer_size: int = 0) -> Convention:
    """Recognize the model's tensors, or raise a SetupError that says what was expected of them."""
    inputs = TensorSet(name, "input", callee.inputs)
    outputs = TensorSet(name, "output", callee.outputs)
    encoder = detect_encoder(callee.encoder, inputs, outputs)
    caches = _pair_caches(inputs, outputs, overrides)
    cache_switch = inputs.take(None, "use_cache_branch") if caches else None
    mask = inputs.take(overrides.mask_input, "attention_mask", "decoder_attention_mask")
    positions = inputs.take(overrides.positions_input, "position_ids", "cache_position")
    ids = inputs.take(overrides.ids_input, "input_ids", "decoder_input_ids")
    if not ids:
        ids = inputs.take_only("token ids", "ids_input")
    logits = outputs.take(overrides.logits_output, "logits")
    if not logits:
        logits = outputs.take_only("logits", "logits_output")
    if inputs.remaining:
        inputs.refuse("only token ids, a mask, positions and a past", inputs.remaining)

    inputs.check(ids, INTEGERS, ranks=[2], shape="[batch, tokens]")
    if positions:
        # Without a mask, a call's rows are equally long, and may share one row of positions.
        inputs.check(positions, INTEGERS, ranks=[2] if mask else [1, 2], shape="[batch, tokens]")
    if mask:
        inputs.check(mask, MASK_TYPES, ranks=[2], shape="[batch, tokens]")
    if cache_switch:
        inputs.check(cache_switch, ("BOOL",), ranks=[1], shape="[1]")
    shapes = "[batch, tokens, vocabulary] or [batch, vocabulary]"
    _, dims = outputs.check(logits, tuple(FLOAT_BYTES), ranks=[2, 3], shape=shapes)
    if 0 < dims[-1] < tokenizer_size:
        outputs.refuse(f"logits for the tokenizer's {tokenizer_size} tokens", [logits])
    last_only = dims[1:-1] in ((), (1,))
    batch, length = inputs.tensors[ids].dims
    if batch > 1 or (length > 0 and (caches or last_only)):
        inputs.refuse("token ids whose batch size and length can vary", [ids])

    head_size = parse_count("head_size", overrides.head_size) if overrides.head_size else None
    for past in (*caches, *(encoder.from_first_call if encoder else ())):
        inputs.tensors[past] = _complete_past(inputs, past, head_size or callee.head_size)
    return Convention(
        inputs=inputs.tensors,
        ids=ids,
        mask=mask,
        positions=positions,
        logits=logits,
        last_only=last_only,
        vocabulary=_known(dims[-1]),
        caches=caches,
        cache_switch=cache_switch,
        max_batch=_known(batch) or callee.max_batch,
        padding=overrides.padding if mask else "none",
        encoder=encoder,
    )


def capacity_for(convention: Convention, callee: Callee, limits: Limits) -> Capacity:
    """Size a model that keeps no cache of its own.

    Every stream gets one block, which holds a whole context. The vocabulary is 0 until it is known.
    """
    max_length = min(filter(None, (callee.context, convention.fixed_length)), default=None)
    if max_length:
        limits.check_context(max_length)
    context = limits.max_context or min(max_length or _UNKNOWN_CONTEXT, _DEFAULT_CONTEXT)
    encoder = convention.encoder
    streams = limits.max_streams or (DEFAULT_STREAMS_WITH_ENCODER if encoder else _DEFAULT_STREAMS)
    per_stream = context * convention.cache_bytes_per_token
    per_stream += encoder.bytes_per_stream(convention.inputs, context) if encoder else 0
    if limits.cache_memory and per_stream:
        if per_stream > limits.cache_memory:
            raise SetupError(
                f"A context of {context} tokens needs {per_stream:,} bytes of cache. Raise "
                "cache_memory or lower max_context."
            )
        streams = min(streams, limits.cache_memory // per_stream)
    prefill = PREFILL_TOKENS if convention.takes_prompt_chunks else context * streams
    capacity = Capacity(context, streams, streams, context, prefill, convention.vocabulary or 0)
    if not encoder:
        return capacity
    features = encoder.audio_features
    return replace(capacity, encoder_tokens=0 if features else context, audio_features=features)


def _pair_caches(inputs: TensorSet, outputs: TensorSet, overrides: Overrides) -> dict[str, str]:
    prefixes = [overrides.past_prefix] if overrides.past_prefix else ["past_key_values", "past"]
    caches = {}
    for name in list(inputs.remaining):
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
        if prefix:
            caches[name] = overrides.present_prefix + name.removeprefix(prefix)
            inputs.take(name)
            outputs.take(caches[name])
    if not caches:
        # A model may return a present and take no past.
        outputs.remaining = [
            n for n in outputs.remaining if not n.startswith(overrides.present_prefix)
        ]
    return caches


def _complete_past(inputs: TensorSet, name: str, head_size: int | None) -> Tensor:
    """Return the past input with every size filled in that is needed to make an empty one."""
    shape = "[batch, heads, past, head size]"
    dtype, (batch, heads, past, size) = inputs.check(name, tuple(FLOAT_BYTES), [4], shape)
    known_size = _known(size) or head_size
    if heads < 1 or past > 0 or not known_size:
        inputs.refuse(
            f"{shape} with fixed heads, a varying past, and a fixed head size (the override "
            "head_size gives it)",
            [name],
        )
    return Tensor(dtype, (batch, heads, past, known_size))


def _known(size: int) -> int | None:
    return size if size > 0 else None
