"""Decides whether the fused kernels run a graph's small batches, and says so in the log."""

import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from genloop.device.arrays import to_host
from genloop.device.base import Array
from genloop.device.capability import AMPERE
from genloop.protocol.limits import Capacity, Limits
from genloop.worker.kernels.decoder import Decoder, NotCoveredError
from genloop.worker.kernels.fused import BATCH_SIZES, FusedDecoder
from genloop.worker.runtime.spans import Spans

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

# How far the kernels' logits may be from the graph's, relative to their spread. Rounding moves them
# by a fraction of this, and a wrong kernel by about 1.
_TOLERANCE = {False: 0.03, True: 0.15}
_PROMPT_TOKENS = 700


class CoveredGraph(NamedTuple):
    model: "onnx.ModelProto"
    decoder: Decoder


def find_covered(graph: Path, limits: Limits, compute_capability: int) -> CoveredGraph | None:
    """The graph as the kernels see it, if they can run it here."""
    try:
        if not limits.fused_kernels:
            raise NotCoveredError("fused_kernels is off")
        if compute_capability < AMPERE:
            raise NotCoveredError("they need compute capability 8.0")
        for module, package in (("onnx", "onnx"), ("cuda", "cuda-bindings")):
            if not importlib.util.find_spec(module):
                raise NotCoveredError(f"they need the package {package}")
        from genloop.worker.kernels.matching import read_covered

        return CoveredGraph(*read_covered(graph))
    except NotCoveredError as error:
        log.info("ONNX Runtime runs every step, without the fused kernels: %s.", error)
        return None


def checked_kernels(
    compile_kernels: Callable[[], FusedDecoder],
    run_graph: Callable[[Array, Spans], Array],
    capacity: Capacity,
) -> FusedDecoder | None:
    """The kernels, if they compile and give the graph's logits. This writes to the cache."""
    try:
        fused = compile_kernels()
        error = _largest_error(fused, run_graph, capacity)
    except Exception as failure:  # CuPy's and the driver's errors share no narrower base.
        log.warning("ONNX Runtime runs every step, as the fused kernels failed: %s", failure)
        return None
    if not error <= _TOLERANCE[fused.is_bf16]:
        log.warning(
            "ONNX Runtime runs every step, as the fused kernels' logits differ from its own by "
            "%.1f%%.",
            100 * error,
        )
        return None
    log.info(
        "The fused kernels run steps of up to %d tokens. Their logits are within %.2f%% of ONNX "
        "Runtime's.",
        fused.max_tokens,
        100 * error,
    )
    return fused


def _largest_error(
    fused: FusedDecoder, run_graph: Callable[[Array, Spans], Array], capacity: Capacity
) -> float:
    """After a prompt, both run the same two tokens, in a batch for each compiled size."""
    length = min(_PROMPT_TOKENS, capacity.max_context, capacity.prefill_tokens)
    ids = np.random.default_rng(0).integers(capacity.vocabulary, size=length, dtype=np.int32)
    blocks = np.arange(-(-length // capacity.block_size), dtype=np.int32)

    def spans(rows: int, start: int, tokens: int) -> Spans:
        columns = np.array([[start], [tokens], [2]], np.int32).repeat(rows, axis=1)
        last_adapter = np.full(rows, len(capacity.adapters), np.int32)
        starts, counts, logits = columns
        return Spans(starts, counts, logits, np.tile(blocks, (rows, 1)), adapters=last_adapter)

    expected = to_host(run_graph(ids, spans(1, 0, length))).astype(np.float32)
    errors = []
    for tokens in {2, *(min(size, fused.max_tokens) for size in BATCH_SIZES)}:
        rows = tokens // 2
        logits = fused.run(np.tile(ids[-2:], rows), spans(rows, length - 2, 2))
        difference = to_host(logits).reshape(rows, 2, -1) - expected
        errors.append(difference.std(axis=2) / expected.std(axis=1))
    return float(np.concatenate(errors).max())
