"""What the fused kernels and the large-step kernels share in launching attention.cu."""

from typing import NamedTuple

import numpy as np

from genloop.device.base import Array
from genloop.worker.kernels.decoder import Attention, Layer, Tensors
from genloop.worker.kernels.source import head_macros
from genloop.worker.kernels.tiling import WARP

MAX_SPLITS = 16
_NO_WINDOW = 2**30


class Tiling(NamedTuple):
    warps: int
    blocks_per_sm: int
    split_tiles: int
    """Merging splits takes a few microseconds, so each must have this many of a context's tiles."""
    large_step: bool

    @property
    def threads(self) -> int:
        return WARP * self.warps


def choose_tiling(sizes: Attention, is_large_step: bool) -> Tiling:
    """A few tokens need many warps each to fill the GPU, and a large batch does not."""
    if sizes.head_size > 128:  # It needs twice the registers.
        return Tiling(4, 2, 32 if is_large_step else 4, is_large_step)
    return Tiling(4, 4, 32, True) if is_large_step else Tiling(8, 2, 16, False)


def head_groups(sizes: Attention) -> int:
    """A block has up to 8 query heads that share a key head."""
    return sizes.kv_heads * -(-sizes.heads // sizes.kv_heads // 8)


def macros(sizes: Attention, block_size: int, tiling: Tiling) -> dict[str, object]:
    own = {name.upper(): int(value) for name, value in tiling._asdict().items()}
    return head_macros(sizes) | own | {"BLOCK_SIZE": block_size}


def layer_arguments(layer: Layer, tensors: Tensors) -> list[Array | None]:
    """The kernel's arguments from `bias` to `window`."""
    names = (layer.qkv.bias, layer.key_cache, layer.value_cache, layer.cos, layer.sin)
    arrays = [tensors[name] for name in (*names, layer.query_gain, layer.key_gain)]
    return [*arrays, np.int32(layer.window or _NO_WINDOW)]
