"""The prefill kernels' sources, for one decoder."""

from genloop.worker.kernels.decoder import Decoder, Layer
from genloop.worker.kernels.source import kernel_source

THREADS = 256
VECTOR = 8
"""How many channels a thread takes."""
_KERNELS = ("take_rows", "add_and_norm", "rotate_and_cache", "gate", "finish_logits")


def head_lanes(head_size: int) -> int:
    """The threads that rotate_and_cache.cu gives each head."""
    return 1 << (head_size // VECTOR - 1).bit_length()


def layer_sources(decoder: Decoder, layer: Layer) -> dict[str, str]:
    """Each kernel's source, by its name. Layers of the same sizes get the same text."""
    sizes = layer.attention
    macros = {
        "BF16": int(decoder.is_bf16),
        "HIDDEN": decoder.hidden,
        "EPSILON": f"float({decoder.epsilon!r})",
        "HEADS": sizes.heads,
        "KV_HEADS": sizes.kv_heads,
        "HEAD_SIZE": sizes.head_size,
        "HEAD_LANES": head_lanes(sizes.head_size),
        "ROTARY_SIZE": sizes.rotary_size,
        "QK_EPSILON": f"float({sizes.qk_epsilon!r})",
        "GELU": int(layer.activation == "gelu_tanh"),
    }
    return {
        name: kernel_source(("prefill/vectors", f"prefill/{name}"), **macros) for name in _KERNELS
    }
