"""How a product's work is spread over blocks and warps. product.cu explains the terms."""

from typing import NamedTuple

from genloop.worker.kernels.decoder import Linear

WARP = 32


class Tiling(NamedTuple):
    tiles: int
    row_warps: int
    column_warps: int
    depth: int
    blocks_per_sm: int
    inputs_ahead: int

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.column_warps

    @property
    def rows(self) -> int:
        """The matrix rows of a block."""
        return 16 * self.tiles * self.row_warps

    def shared_bytes(self, tokens: int) -> int:
        return 4 * self.column_warps * tokens * (self.rows + 4)


def choose_tiling(linear: Linear, tokens: int, multiprocessors: int) -> Tiling:
    """These were the fastest, or nearly, for Llama's 1B and 8B shapes on an H100."""
    is_half = linear.format == "half"
    has_many_rows = linear.outputs > 32 * multiprocessors
    if tokens <= 16 and linear.format == "int4" and has_many_rows:
        tiling = Tiling(2, 1, 8, 2, 2, inputs_ahead=4)
    elif tokens <= 16:
        tiling = Tiling(1, 1, 8, 4, 2, inputs_ahead=4 if is_half else 8)
    elif tokens <= 32 and (is_half or not has_many_rows):
        tiling = Tiling(1, 1, 8, 4, 2, inputs_ahead=8)
    # With more tokens, reading the input costs as much as the weights, unless tiles share it.
    elif tokens <= 32:
        tiling = Tiling(2, 1, 4, 2, 4, inputs_ahead=4)
    elif is_half:
        tiling = Tiling(1, 2, 4, 2, 2, 8) if has_many_rows else Tiling(1, 1, 8, 2, 2, 4)
    elif has_many_rows:
        tiling = Tiling(2, 2, 4, 1, 1, inputs_ahead=8)
    else:
        tiling = Tiling(2, 1, 8, 1, 1, inputs_ahead=8)
    # A narrow matrix would leave most warps without a turn.
    steps = -(-linear.inputs // (4 * linear.weights_per_load))
    while tiling.depth > 1 and tiling.depth * tiling.column_warps >= 2 * steps:
        tiling = tiling._replace(depth=tiling.depth // 2)
    return tiling
