"""Runs a model that takes its KV cache as past tensors and returns it as present tensors."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from genloop.device.arrays import is_on_gpu, to_host
from genloop.device.base import Array, Device
from genloop.protocol.convention import Convention
from genloop.protocol.errors import GenerationError, ModelError
from genloop.protocol.limits import Capacity
from genloop.protocol.step import Fork
from genloop.protocol.tensor import NUMPY_TYPES
from genloop.worker.runners.base import Infer
from genloop.worker.runners.columns import Move
from genloop.worker.runners.encoder import Encoder
from genloop.worker.runners.padded import (
    batches,
    has_every_position,
    in_step_order,
    pick_logits,
    rounded,
    rows_of,
    token_inputs,
)
from genloop.worker.runners.past_cache import PastCache
from genloop.worker.runtime.recurring import RecurringCall
from genloop.worker.step import Span, Step
from genloop.worker.token_table import TokenTable

log = logging.getLogger(__name__)

# How far padding may move the logits, as a fraction of their standard deviation. Padding on the
# wrong side moves them by tens of percent.
_TOLERANCE = {"FP32": 0.003, "FP16": 0.02, "BF16": 0.06}
_NARROWEST = 64
_USUAL_START_TOKENS = 4
"""After an encoder, a decoder's prompt is only a few special tokens, unless the user adds text."""


class _Row(NamedTuple):
    """A sequence in a call: its slot, and how many of its tokens are in the cache."""

    slot: int
    length: int


class _Present(NamedTuple):
    rows: list[_Row]
    width: int
    tensors: dict[str, Array]


class PastKvRunner:
    """Spreads a step over calls of the model, and keeps each sequence's cache between them.

    Decoding sequences share a call. A prompt gets calls of its own, because those need no padding,
    and every exporter's attention accepts only that form. After an encoder, prompts are short and
    alike, and those of equal length share their first call.

    On a GPU, a decoding call's rows and columns are padded to round sizes. Shapes then repeat, so
    the model's host can replay a CUDA graph.
    """

    is_paged = False

    def __init__(
        self,
        infer: Infer,
        convention: Convention,
        capacity: Capacity,
        device: Device,
        is_async: bool = False,
        encoder: Encoder | None = None,
    ) -> None:
        self.encoder = encoder
        self._infer = infer
        self._convention = convention
        self._padding = convention.padding
        self._cache = PastCache(device, capacity)
        self._last: _Present | None = None
        self.capacity = capacity
        self.is_async = is_async
        self.gives_every_position = not convention.last_only

    def connect(self) -> Self:
        """Try the model, to learn its vocabulary and its padding side."""
        if self.encoder:
            self.encoder.add_probe(range(min(2, self.capacity.max_streams)))
        logits = self._call([_Row(0, 0)], np.array([[3, 1, 2]], np.int32))
        self.capacity = replace(self.capacity, vocabulary=logits.shape[1])
        if not self._padding:
            self._find_padding(short=_Row(0, 3))
        return self

    def forward(self, step: Step, table: TokenTable) -> Array:
        if self.encoder:
            self.encoder.start_step()
        all_spans = step.spans
        results = []
        for spans in self._group(all_spans):
            # The spare rows of a rounded batch repeat its last.
            called = spans + [spans[-1]] * (self._batch_size(len(spans)) - len(spans))
            ids = table.gather_runs([(span.slot, span.start, span.tokens) for span in called])
            rows = [_Row(span.slot, span.start) for span in called]
            count = rows_of(spans[0])  # Only a prompt wants several, and it is alone in its call.
            logits = self._call(rows, ids.reshape(len(rows), -1), count)
            results.append((spans, logits[: len(spans) * count]))
        return in_step_order(all_spans, results)

    def fork(self, forks: Sequence[Fork]) -> None:
        moves = [Move(f.parent, 0, f.slot, 0, f.length) for f in forks if f.parent != f.slot]
        if moves:
            self._cache.copy_rows(moves)
            self._last = None

    def release(self, slot: int) -> None:
        """The slot's next sequence overwrites its row of the cache."""
        if self.encoder:
            self.encoder.release(slot)

    @property
    def _rounds_shapes(self) -> bool:
        return self._cache.is_on_gpu and self._padding in ("left", "right")

    def _batch_size(self, rows: int) -> int:
        limit = min(self.capacity.max_streams, self._convention.max_batch or rows * 2)
        return rounded(rows, limit) if self._rounds_shapes else rows

    def _width(self, rows: list[_Row], tokens: int) -> int:
        """The columns of a call's mask and present."""
        longest = max(row.length for row in rows)
        if longest and tokens == 1 and self._rounds_shapes:
            return rounded(max(longest + 1, _NARROWEST), self.capacity.max_context)
        return longest + tokens

    def _group(self, spans: list[Span]) -> Iterator[list[Span]]:
        groups = defaultdict(list)
        for span in spans:
            encoded = self.encoder.shape_of(span.slot) if self.encoder else 0
            if span.tokens == 1 and span.start:
                # A model that cannot be padded only batches sequences of equal length.
                groups[span.start if self._padding == "none" else 1, 1, encoded].append(span)
            elif self.encoder and not span.start:
                groups[0, span.tokens, encoded].append(span)
            else:
                yield [span]
        for alike in groups.values():
            yield from batches(alike, self._convention.max_batch)

    def _call(self, rows: list[_Row], ids: Array, count: int = 1) -> Array:
        """Call the model, extend the cache, and return each row's last `count` logits."""
        convention = self._convention
        batch, tokens = ids.shape
        lengths = np.array([row.length for row in rows])[:, None]
        width = self._width(rows, tokens)
        columns = np.arange(width)
        mask = (columns if self._padding == "right" else columns[::-1]) < lengths + tokens
        inputs = token_inputs(convention, ids, mask, lengths + np.arange(tokens))
        if convention.cache_switch:
            inputs[convention.cache_switch] = np.array([width > tokens])
        gathered = self._past(rows, width - tokens)
        slots, is_first_call = [row.slot for row in rows], width == tokens
        if self.encoder:
            gathered |= self.encoder.decoder_inputs(slots, is_first_call)
        inputs |= gathered
        most_tokens = _USUAL_START_TOKENS if self.encoder and is_first_call else 1
        if self._rounds_shapes and tokens <= most_tokens:
            inputs = RecurringCall(inputs, [name for name in gathered if is_on_gpu(inputs[name])])
        outputs = self._infer(inputs)
        if self.encoder and is_first_call:
            self.encoder.note_first_call(slots, outputs)

        tensors = {name: outputs[present] for name, present in convention.caches.items()}
        for name, tensor in tensors.items():
            if (tensor.shape[0], tensor.shape[2]) != (batch, width):
                raise GenerationError(
                    f"{convention.caches[name]} has the shape {tensor.shape}; expected a batch of "
                    f"{batch} and the past with the new tokens, {width} in all"
                )
        moves = [
            Move(index, self._first_column(length, width - tokens) + length, slot, length, tokens)
            for index, (slot, length) in enumerate(dict.fromkeys(rows))
        ]
        self._cache.store(tensors, moves)
        if not self._rounds_shapes:
            extended = [_Row(slot, length + tokens) for slot, length in rows]
            self._last = _Present(extended, width, tensors)
        logits = outputs[convention.logits]
        self.gives_every_position &= has_every_position(logits, ids)
        return pick_logits(logits, ids, [tokens] * batch, [count] * batch)

    def _past(self, rows: list[_Row], width: int) -> dict[str, Array]:
        last, self._last = self._last, None
        if not width:
            encoder = self._convention.encoder
            names = [*self._convention.caches, *(encoder.from_first_call if encoder else ())]
            return {name: self._empty_past(name, len(rows)) for name in names}
        if last and (last.rows, last.width) == (rows, width):
            return dict(last.tensors)  # The batch is unchanged, so nothing needs copying.
        moves = [
            Move(slot, 0, index, self._first_column(length, width), length)
            for index, (slot, length) in enumerate(rows)
        ]
        return self._cache.gather(moves, width)

    def _first_column(self, length: int, width: int) -> int:
        return 0 if self._padding == "right" else width - length

    def _empty_past(self, name: str, batch: int) -> Array:
        dtype, (_, heads, _, size) = self._convention.inputs[name]
        return np.empty((batch, heads, 0, size), NUMPY_TYPES.get(dtype, np.float32))

    def _find_padding(self, short: _Row) -> None:
        """Find the side on which the model accepts padding.

        Graphs that append to the past want it on the left, and GroupQueryAttention wants it on the
        right. No signature says which. So run a short row beside a long one, and see which side
        gives the logits that the short row has alone.
        """

        def two_steps(rows: list[_Row]) -> Array:
            for token in (4, 5):
                logits = self._call(rows, np.full((len(rows), 1), token, np.int32))
                rows = [_Row(slot, length + 1) for slot, length in rows]
            return to_host(logits)[-1].astype(np.float32)

        long = _Row(1, min(24, self.capacity.max_context - 2))
        can_batch = self._convention.max_batch != 1 and self.capacity.max_streams > 1
        if long.length > short.length and can_batch:
            self._call([_Row(long.slot, 0)], np.arange(long.length, dtype=np.int32)[None] % 10)
            alone = two_steps([short])
            dtype = self._convention.inputs[next(iter(self._convention.caches))].dtype
            for side in ("left", "right"):
                self._padding = side
                try:
                    change = (two_steps([long, short]) - alone).std()
                    if change <= _TOLERANCE[dtype] * alone.std():
                        return
                except (ModelError, GenerationError) as error:
                    log.info("Padding on the %s was refused: %s", self._padding, error)
            log.warning(
                "Padding changes this model's logits, so only streams of equal length share a call."
            )
        self._padding = "none"
