"""The inputs that tell PagedAttention where a step's tokens belong."""

import bisect
from collections.abc import Sequence

import numpy as np

from genloop.device.base import Ints
from genloop.worker.runtime.spans import Spans

Layout = dict[str, Ints]

SHORT_CONTEXT = 512
"""Past this context, attention splits a stream's keys across thread blocks."""


def by_span(spans: Spans, spare_block: int) -> Layout:
    return {
        "span_offsets": spans.offsets,
        "span_starts": spans.starts,
        "positions": spans.positions,
        "logit_rows": wanted_rows(spans),
        "block_table": np.where(spans.blocks < 0, spare_block, spans.blocks),
    }


def wanted_rows(spans: Spans) -> Ints:
    """The tokens to compute logits for."""
    rows = spans.logit_rows
    # A prompt's early chunks want none. One row costs little, and no kernel sees a zero.
    return rows if rows.size else np.zeros(1, np.int32)


def by_token(spans: Spans, spare_block: int, batch_size: int, width: int) -> Layout:
    """Each token as a span of its own, padded to a CUDA graph's fixed shapes.

    The operator stores all new keys before it attends, so a token still sees those before it in
    its span. That lets the graphs for decoding run drafts and short prompts too.
    """
    offsets = np.arange(batch_size + 1, dtype=np.int32)
    starts, blocks, logit_rows = spans.starts, spans.blocks[:, :width], offsets[:-1]
    is_decode = len(starts) == spans.tokens.sum() == spans.logits.sum()
    if not is_decode or spans.ranks is not None:
        starts, blocks = spans.positions, blocks.repeat(spans.tokens, axis=0)
        logit_rows = _padded(spans.logit_rows, batch_size)
    starts = _padded(starts, batch_size)
    table = np.full((batch_size, width), spare_block, np.int32)
    np.copyto(table[: len(blocks), : blocks.shape[1]], blocks, where=blocks >= 0)
    return {
        "span_offsets": offsets,
        "span_starts": starts,
        "positions": starts,
        "logit_rows": logit_rows,
        "block_table": table,
    }


def length_bounds(layout: Layout, context: int) -> Ints:
    """What the operator chooses its kernel by, for steps in which no span ends past `context`."""
    longest_span = np.diff(layout["span_offsets"]).max()
    least_context = SHORT_CONTEXT + 1 if context > SHORT_CONTEXT else 0
    return np.array([longest_span, context, least_context], np.int32)


def round_up(size: int, sizes: Sequence[int]) -> int:
    """The smallest of the ascending `sizes` that is large enough."""
    return sizes[bisect.bisect_left(sizes, size)]


def _padded(values: Ints, size: int) -> Ints:
    padded = np.zeros(size, np.int32)
    padded[: len(values)] = values
    return padded
