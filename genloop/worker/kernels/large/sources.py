"""The sources and the grids of the large-step kernels."""

from genloop.worker.kernels import attention
from genloop.worker.kernels.decoder import Attention, Decoder
from genloop.worker.kernels.source import decoder_macros, head_macros, kernel_source

THREADS = 256
VECTOR = 8
"""How many channels a thread takes."""
_FORWARD_KERNELS = ("take_rows", "add_and_norm", "gate", "finish_logits")


def row_grid(rows: int, threads_per_row: int) -> tuple[int, int, int]:
    return rows, -(-threads_per_row // THREADS), 1


def head_lanes(head_size: int) -> int:
    """The threads that rotate_and_cache.cu gives each head."""
    return 1 << (head_size // VECTOR - 1).bit_length()


def forward_sources(decoder: Decoder) -> dict[str, str]:
    """The kernels that prompts and large batches share, by name."""
    return {name: _source(name, **decoder_macros(decoder)) for name in _FORWARD_KERNELS}


def rotation_source(decoder: Decoder, sizes: Attention) -> str:
    macros = decoder_macros(decoder) | head_macros(sizes)
    return _source("rotate_and_cache", HEAD_LANES=head_lanes(sizes.head_size), **macros)


def attention_source(decoder: Decoder, sizes: Attention, block_size: int, max_blocks: int) -> str:
    tiling = attention.choose_tiling(sizes, is_large_step=True)
    macros = decoder_macros(decoder) | attention.macros(sizes, block_size, tiling)
    # Only staged activations depend on TOKENS, and a large step has none.
    return kernel_source(("activations", "attention"), TOKENS=8, MAX_BLOCKS=max_blocks, **macros)


def _source(name: str, **macros: object) -> str:
    return kernel_source(("large/vectors", f"large/{name}"), **macros)
