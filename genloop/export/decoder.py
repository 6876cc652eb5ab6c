"""What a checkpoint's config says about its decoder, in terms that every family shares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from genloop.export.rotary import Rotary

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """How one layer attends."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    rotary: Rotary | None
    scale: float | None = None
    """Multiplies the scores. The default is one over the square root of the head size."""
    softcap: float | None = None
    cache_of: int | None = None
    """An earlier layer that has the same keys and values, so that one cache can serve both."""

    @property
    def qkv_sizes(self) -> list[int]:
        return [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]


@dataclass(frozen=True, kw_only=True)
class Decoder:
    config: Any = field(compare=False, repr=False)
    """transformers' config of the text model, for the fields that only one family has."""
    forward: Callable[..., Any] = field(compare=False, repr=False)
    """The family's architecture. It takes a `Network` and returns the logits."""
    prefix: str = "model."
    """Leads every name but the head's. A checkpoint may leave it out."""
    embedding: str = "model.embed_tokens"
    embedding_aliases: tuple[str, ...] = ()
    """The modules under which a checkpoint may store that table instead, since they share it."""
    head: str = "lm_head"
    vocabulary: int
    context: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]
    """Each layer's sliding window, or None where it attends to everything."""
    rotary: Rotary | None = None
    rotaries: tuple[Rotary | None, ...] = ()
    """Each layer's own in place of `rotary`, where the layers differ."""
    attention_scale: float | None = None
    attention_softcap: float | None = None
    norm: Literal["rms", "layer"] = "rms"
    gain_offset: float = 0
    """Added to every norm's stored weight. Gemma stores its gains less one."""
    epsilon: float
    activation: Activation
    biased: frozenset[Literal["qkv", "attention_out", "mlp"]] = frozenset()
    tied: bool
    """Whether the embedding and the head may be stored as one matrix."""
    dtype: str | None = None
    """The type that the config says to compute in, such as "bfloat16"."""
    overflows_fp16: bool = False
    """Whether the family's released models have activations too large for fp16."""
    is_recurrent: bool = False
    """Whether any layer keeps a recurrent state, which rules out some settings."""
    weights_file: str | None = None
    """The safetensors file or index that the config names in place of the usual ones."""
    encoder: "Decoder | None" = None
    """The other half of an encoder-decoder model, in the same terms. Its `forward` returns nothing,
    and gives its attention the keys and values that the decoder will attend to."""
    limits_context: bool = True
    """With relative positions there is no limit, and `context` is only the length in training."""

    @property
    def layers(self) -> int:
        return len(self.windows)

    def attention(self, layer: int) -> AttentionSpec:
        """A family whose layers differ in more than their windows replaces fields of this."""
        return AttentionSpec(
            layer=layer,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            window=self.windows[layer],
            rotary=self.rotaries[layer] if self.rotaries else self.rotary,
            scale=self.attention_scale,
            softcap=self.attention_softcap,
        )
