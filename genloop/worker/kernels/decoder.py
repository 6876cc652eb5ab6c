"""A dense Llama-like decoder as the kernels need to know it: its sizes, and its tensors' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from genloop.device.base import Array

Format = Literal["half", "int8", "int4", "fp8"]
Activation = Literal["silu", "gelu_tanh"]
BITS: dict[Format, int] = {"half": 16, "int8": 8, "int4": 4, "fp8": 8}
Tensors = Mapping[str, Array | None]
"""The weights and the caches by name. One that a model lacks is named "", which maps to None."""


class NotCoveredError(Exception):
    """The kernels cannot run this model here. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Lora:
    """The stacked matrices of all the adapters of one product."""

    rank: int
    a: str
    b: str
    own_ranks: str
    """For each adapter, a flag for each rank."""


@dataclass(frozen=True, kw_only=True)
class Linear:
    """A matrix with a row for each output. formats.cu describes how it is stored."""

    outputs: int
    inputs: int
    format: Format = "half"
    group: int = 0
    """How many of a row's weights share a scale. It is 0 if they have none."""
    weights: str
    scales: str = ""
    zero_points: str = ""
    bias: str = ""
    lora: Lora | None = None

    @property
    def weights_per_load(self) -> int:
        """How many fit in the 16 bytes that a thread loads at once."""
        return 128 // BITS[self.format]


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    scale: float
    qk_epsilon: float


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_gain: str
    qkv: Linear
    attention: Attention
    query_gain: str = ""
    key_gain: str = ""
    cos: str
    sin: str
    key_cache: str
    value_cache: str
    window: int | None = None
    attention_out: Linear
    post_attention_gain: str = ""
    """If there is one, the block's output is normalized before it joins the residual stream."""
    mlp_gain: str
    gate_and_value: Linear
    activation: Activation = "silu"
    mlp_out: Linear
    post_mlp_gain: str = ""

    @property
    def linears(self) -> list[Linear]:
        return [self.qkv, self.attention_out, self.gate_and_value, self.mlp_out]


@dataclass(frozen=True, kw_only=True)
class Decoder:
    is_bf16: bool
    epsilon: float
    embedding: str
    embedding_scale: str = ""
    layers: tuple[Layer, ...]
    final_gain: str
    head: Linear

    @property
    def hidden(self) -> int:
        return self.head.inputs

    @property
    def has_plain_weights(self) -> bool:
        """Whether none is quantized or has LoRA adapters."""
        linears = [self.head, *(linear for layer in self.layers for linear in layer.linears)]
        return all(linear.format == "half" and not linear.lora for linear in linears)
