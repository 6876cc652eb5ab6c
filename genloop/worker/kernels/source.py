"""Joins a kernel's files into the one text that NVRTC compiles."""

import functools
from importlib import resources

from genloop.worker.kernels.decoder import Attention, Decoder

_SHARED_FILES = ("instructions", "arithmetic")


@functools.cache
def kernel_source(files: tuple[str, ...], **macros: object) -> str:
    """Sizes are macros, so that the compiler can unroll the loops and keep arrays in registers."""
    folder = resources.files(__package__)
    lines = [f"#define {name} {value}\n" for name, value in macros.items()]
    texts = [folder.joinpath(f"{file}.cu").read_text("utf-8") for file in _SHARED_FILES + files]
    return "".join(lines + texts)


def decoder_macros(decoder: Decoder) -> dict[str, object]:
    return {
        "BF16": int(decoder.is_bf16),
        "HIDDEN": decoder.hidden,
        "EPSILON": f"float({decoder.epsilon!r})",
    }


def head_macros(sizes: Attention) -> dict[str, object]:
    return {
        "HEADS": sizes.heads,
        "KV_HEADS": sizes.kv_heads,
        "HEAD_SIZE": sizes.head_size,
        "ROTARY_SIZE": sizes.rotary_size,
        "SCALE": f"float({sizes.scale!r})",
        "QK_EPSILON": f"float({sizes.qk_epsilon!r})",
    }
