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
    inputs_ahead: int = 4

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
    if tokens <= 16:
        tiling = Tiling(1, 1, 8, 8 if linear.format == "half" else 4, 2)
    else:
        tiling = Tiling(2, 1, 8, 2, 1)
    # A narrow matrix would leave most warps without a turn.
    steps = -(-linear.inputs // (4 * linear.weights_per_load))
    while tiling.depth > 1 and tiling.depth * tiling.column_warps >= 2 * steps:
        tiling = tiling._replace(depth=tiling.depth // 2)
    return tiling
