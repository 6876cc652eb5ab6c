"""Helpers for the past-KV and full-sequence runners, whose models take `[batch, tokens]` ids."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from genloop.device.arrays import is_on_gpu, module_of, to_host
from genloop.device.base import Array
from genloop.protocol.convention import Convention
from genloop.protocol.errors import GenerationError
from genloop.protocol.tensor import NUMPY_TYPES
from genloop.worker.runtime.spans import ranges
from genloop.worker.step import Span

T = TypeVar("T")


def token_inputs(
    convention: Convention, ids: Array, mask: NDArray[Any], positions: NDArray[Any]
) -> dict[str, Array]:
    """Name those of these inputs that the model takes, and cast them, since Triton never does."""
    if convention.positions and len(convention.inputs[convention.positions].dims) == 1:
        positions = positions[0]
    named = ((convention.ids, ids), (convention.mask, mask), (convention.positions, positions))
    return {
        name: array.astype(NUMPY_TYPES[convention.inputs[name].dtype], copy=False)
        for name, array in named
        if name
    }


def has_every_position(logits: Array, ids: Array) -> bool:
    """Whether a model's logits for `ids` are for all of them, and not only for each row's last."""
    return bool(logits.size == ids.size * logits.shape[-1])


def rows_of(span: Span) -> int:
    """The rows of logits that a call gives for a span. It gives one even if none is wanted."""
    return max(span.logits, 1)


def pick_logits(logits: Array, ids: Array, ends: Sequence[int], counts: Sequence[int]) -> Array:
    """From each row, take the logits of so many positions before its end.

    They are a dense copy, which frees the server's buffer.
    """
    rows, tokens = ids.shape
    if logits.shape[:-1] in ((rows,), (rows, 1)):
        return logits.reshape(rows, -1)
    # A config's reshape can fold the batch and the tokens into one dimension.
    if logits.shape[:-1] not in ((rows, tokens), (rows * tokens,)):
        raise GenerationError(f"the logits for {ids.shape} ids have the shape {logits.shape}")
    flat = ranges(np.arange(rows) * tokens + ends - counts, np.array(counts))
    return logits.reshape(rows * tokens, -1).take(module_of(logits).asarray(flat), axis=0)


def in_step_order(spans: Sequence[Span], results: Iterable[tuple[list[Span], Array]]) -> Array:
    """Gather the logits that `spans` ask for, in order, from the calls that computed them."""
    called, parts = zip(*results, strict=True)
    if not all(map(is_on_gpu, parts)):
        parts = tuple(map(to_host, parts))
    xp = module_of(parts[0])
    logits = xp.concatenate(parts) if len(parts) > 1 else parts[0]
    first_rows, count = {}, 0
    for span in itertools.chain(*called):
        first_rows[span.slot] = count
        count += rows_of(span)
    rows = [first_rows[span.slot] + row for span in spans for row in range(span.logits)]
    if rows == list(range(len(logits))):
        return logits
    return logits.take(xp.asarray(rows, int), axis=0)


def longest_first(
    items: Iterable[T], length: Callable[[T], int], fits: Callable[[list[T], T], bool]
) -> Iterator[list[T]]:
    """Split the items into calls. They are sorted by length, so that each call pads little."""
    call: list[T] = []
    for item in sorted(items, key=length, reverse=True):
        if call and not fits(call, item):
            yield call
            call = []
        call.append(item)
    if call:
        yield call


def batches(items: list[T], max_size: int | None) -> Iterator[list[T]]:
    size = max_size or len(items)
    return (items[first : first + size] for first in range(0, len(items), size))


def rounded(size: int, limit: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, which wastes a third at most."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return min(-(-size // step) * step, limit)
