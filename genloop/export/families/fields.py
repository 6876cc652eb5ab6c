"""Reads the config fields that most families name alike."""

from collections.abc import Callable, Sequence
from typing import Any

from genloop.export.decoder import Activation, Decoder
from genloop.export.refusals import refuse, require
from genloop.export.rotary import Rotary, read_rotary

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def llama_like(
    config: Any, forward: Callable[..., Any], *, partial_rotary: bool = False, **own: Any
) -> Decoder:
    """A decoder from the fields that Llama has. `own` gives those that the family has otherwise."""
    require(config, is_causal=True)
    # transformers does this again as it builds the model, and only then does a top-level
    # original_max_position_embeddings replace the one among the rope parameters.
    config.standardize_rope_params()
    size, context = _stated_head_size(config), config.max_position_embeddings
    usual: dict[str, Callable[[], Any]] = {
        "vocabulary": lambda: config.vocab_size,
        "hidden": lambda: config.hidden_size,
        "mlp": lambda: config.intermediate_size,
        "heads": lambda: config.num_attention_heads,
        "kv_heads": lambda: config.num_key_value_heads,
        "head_size": lambda: head_size(size),
        "windows": lambda: (None,) * config.num_hidden_layers,
        "epsilon": lambda: config.rms_norm_eps,
        "activation": lambda: activation(config, "hidden_act"),
        "rotary": lambda: read_rotary(
            config.rope_parameters, size, context, partial=partial_rotary
        ),
        "tied": lambda: config.tie_word_embeddings,
    }
    fields = {name: read() for name, read in usual.items() if name not in own} | own
    rotaries = filter(None, [fields["rotary"], *fields.get("rotaries", ())])
    context = min([context, *(rotary.reach for rotary in rotaries if rotary.reach)])
    return Decoder(config=config, forward=forward, context=context, **fields)


def biases(config: Any) -> frozenset[str]:
    """The parts that `attention_bias` and `mlp_bias` give a bias."""
    attention = {"qkv", "attention_out"} if config.attention_bias else set()
    return frozenset(attention | {"mlp"} if getattr(config, "mlp_bias", False) else attention)


def window(config: Any) -> int | None:
    size: int | None = config.sliding_window
    if size is not None and size < 1:
        refuse("sliding_window", size, "a positive number, or null for none")
    return size


def windows_by_layer_type(config: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": window(config)}
    if not windows.keys() >= set(config.layer_types):
        refuse("layer_types", config.layer_types, " and ".join(windows))
    return tuple(windows[kind] for kind in config.layer_types)


def rotaries_by_layer_type(config: Any, head_sizes: Sequence[int] = ()) -> tuple[Rotary, ...]:
    """Each layer's rotary embedding. `head_sizes` is for layers that differ in those too."""
    config.standardize_rope_params()
    sizes = head_sizes or [_stated_head_size(config)] * len(config.layer_types)
    return tuple(
        read_rotary(config.rope_parameters[kind], size, config.max_position_embeddings)
        for kind, size in zip(config.layer_types, sizes, strict=True)
    )


def activation(config: Any, field: str, allows_relu: bool = False) -> Activation:
    """Only the standard operators have ReLU, which no supported decoder-only family uses."""
    name = getattr(config, field)
    known: dict[str, Activation] = _ACTIVATIONS | {"relu": "relu"} if allows_relu else _ACTIVATIONS
    if name not in known:
        refuse(field, name, ", ".join(known))
    return known[name]


def head_size(size: int, multiple_of: int = 16, largest: int = 256) -> int:
    if size % multiple_of or size > largest:
        refuse("head size", size, f"multiples of {multiple_of} up to {largest}")
    return size


def _stated_head_size(config: Any) -> int:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(size)
