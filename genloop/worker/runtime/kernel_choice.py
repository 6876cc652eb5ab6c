"""Decides whether genloop's own kernels run a graph's steps, and says so in the log."""

import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from genloop.device.arrays import to_host
from genloop.device.base import Array
from genloop.device.capability import AMPERE
from genloop.protocol.limits import Capacity, Limits
from genloop.worker.kernels.decoder import Decoder, NotCoveredError
from genloop.worker.kernels.fused import BATCH_SIZES, FusedDecoder
from genloop.worker.kernels.large.batch import BatchDecoder
from genloop.worker.kernels.large.prefill import PrefillDecoder
from genloop.worker.runtime.spans import Spans

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

# How far the kernels' logits may be from the graph's, relative to their spread. Rounding moves them
# by a fraction of this, and a wrong kernel by about 1.
_TOLERANCE = {False: 0.03, True: 0.15}
_PROMPT_TOKENS = 700

Step = Callable[[Array, Spans], Array]
Kernels = TypeVar("Kernels")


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


class KernelChecker:
    """Each method returns a set of kernels, if they compile and give the graph's logits.

    The checks write to the cache.
    """

    def __init__(self, run_graph: Step, capacity: Capacity, is_bf16: bool) -> None:
        self._prompt = _RandomPrompt(run_graph, capacity)
        self._tolerance = _TOLERANCE[is_bf16]

    def fused(self, compile_kernels: Callable[[], FusedDecoder]) -> FusedDecoder | None:
        def check(fused: FusedDecoder) -> tuple[str, float]:
            sizes = {2, *(min(size, fused.max_tokens) for size in BATCH_SIZES)}
            error = self._prompt.error_in_batches(fused.run, sizes)
            return f"steps of up to {fused.max_tokens} tokens", error

        return self._checked("fused", compile_kernels, check)

    def batch(self, compile_kernels: Callable[[], BatchDecoder]) -> BatchDecoder | None:
        def check(batch: BatchDecoder) -> tuple[str, float]:
            error = self._prompt.error_in_batches(batch.run, {batch.sizes[0], batch.sizes[-1]})
            return f"batches of up to {batch.sizes[-1]} tokens", error

        return self._checked("large-step", compile_kernels, check)

    def prefill(self, compile_kernels: Callable[[], PrefillDecoder]) -> PrefillDecoder | None:
        def check(prefill: PrefillDecoder) -> tuple[str, float]:
            error = self._prompt.error_beside_decoding(prefill.run)
            return f"prompts in steps of {prefill.min_tokens} tokens or more", error

        return self._checked("large-step", compile_kernels, check)

    def _checked(
        self,
        kind: str,
        compile_kernels: Callable[[], Kernels],
        check: Callable[[Kernels], tuple[str, float]],
    ) -> Kernels | None:
        """`check` says which steps the kernels run, and how far their logits are off."""
        try:
            kernels = compile_kernels()
            steps, error = check(kernels)
            if error <= self._tolerance:
                message = "The %s kernels run %s. Their logits are within %.2f%% of ONNX Runtime's."
                log.info(message, kind, steps, 100 * error)
                return kernels
            reason = f"in {steps} their logits differ from its own by {error:.1%}"
        except Exception as failure:  # CuPy's and the driver's errors share no narrower base.
            reason = f"they failed: {failure}"
        log.warning("ONNX Runtime runs steps in place of the %s kernels, as %s.", kind, reason)
        return None


class _Span(NamedTuple):
    start: int
    tokens: int
    logits: int


class _RandomPrompt:
    """A prompt in the cache's first blocks, and the graph's logits for its last two tokens."""

    def __init__(self, run_graph: Step, capacity: Capacity) -> None:
        self._length = min(_PROMPT_TOKENS, capacity.max_context, capacity.prefill_tokens)
        chance = np.random.default_rng(0)
        self._ids = chance.integers(capacity.vocabulary, size=self._length, dtype=np.int32)
        self._blocks = np.arange(-(-self._length // capacity.block_size), dtype=np.int32)
        self._last_adapter = len(capacity.adapters)
        self._whole = _Span(0, self._length, logits=2)
        self._expected = to_host(self._run(run_graph, [self._whole])).astype(np.float32)

    def error_in_batches(self, step: Step, sizes: set[int]) -> float:
        """The largest error when the last two tokens run again, in batches of these sizes."""
        last_two = _Span(self._length - 2, 2, logits=2)
        return float(np.max([self._error(step, [last_two] * (size // 2)) for size in sizes]))

    def error_beside_decoding(self, step: Step) -> float:
        """The error when the whole prompt runs again, after its last two tokens as two streams."""
        decoding = [_Span(self._length - back, 1, logits=1) for back in (2, 1)]
        return self._error(step, [*decoding, self._whole])

    def _error(self, step: Step, spans: list[_Span]) -> float:
        """How far `step` is from the graph. The spans' logits are the last two tokens', in turn."""
        logits = to_host(self._run(step, spans)).reshape(-1, *self._expected.shape)
        return float(((logits - self._expected).std(axis=2) / self._expected.std(axis=1)).max())

    def _run(self, step: Step, spans: list[_Span]) -> Array:
        starts, tokens, logits = np.array(spans, np.int32).T
        blocks = np.tile(self._blocks, (len(spans), 1))
        adapters = np.full_like(starts, self._last_adapter)
        table = Spans(starts, tokens, logits, blocks, adapters=adapters)
        return step(self._ids[table.positions], table)
