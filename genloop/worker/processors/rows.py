"""What a logits processor is told of the rows of its logits.

Nothing here waits for the GPU, and nothing is built until a processor asks for it.
"""

import functools
import operator
import reprlib
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from genloop.device.arrays import module_of
from genloop.device.base import Array, Device, Ints
from genloop.protocol.processors import decode_extra_args
from genloop.protocol.sampling import SamplingParams
from genloop.worker.token_table import TokenTable

BEFORE_START = -1
"""Stands for a token before a sequence's first."""
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class SlotRequest:
    """What the processors may know of the request in one slot."""

    def __init__(self, params: SamplingParams) -> None:
        self.prompt_length = params.prompt_length
        self._encoded_args = params.extra_args

    @functools.cached_property
    def extra_args(self) -> Mapping[str, Any]:
        return MappingProxyType(decode_extra_args(self._encoded_args))


class Rows:
    """The rows of one step's logits, in order. It is valid only while the processor runs.

    A sequence has several rows when drafts are checked, each one token longer than the one before.
    """

    def __init__(
        self,
        slots: Ints,
        lengths: Ints,
        requests: Mapping[int, SlotRequest],
        table: TokenTable,
        device: Device,
    ) -> None:
        self._slots = slots
        self._lengths = lengths
        self._requests = requests
        self._table = table
        self._device = device
        self.failures: dict[int, str] = {}
        """By row, what `Row.fail` was told."""

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> "Row":
        index = range(len(self))[operator.index(index)]
        slot = int(self._slots[index])
        tokens = self._table.ids[slot, : int(self._lengths[index])]
        return Row(index, tokens, self._requests[slot], self.failures)

    def __iter__(self) -> Iterator["Row"]:
        return map(self.__getitem__, range(len(self)))

    @property
    def xp(self) -> Any:
        """The module of the logits: `cupy` or `numpy`."""
        return module_of(self._table.ids)

    @property
    def lengths(self) -> Ints:
        """How many tokens each row has so far, with its prompt. It is a NumPy array."""
        return self._lengths.copy()

    @property
    def output_lengths(self) -> Ints:
        """The same without the prompts."""
        prompt_lengths = [request.prompt_length for request in self._row_requests()]
        return self._lengths - np.array(prompt_lengths, np.int32)

    @property
    def extra_args(self) -> list[Mapping[str, Any]]:
        """The `extra_args` of each row's request."""
        return [request.extra_args for request in self._row_requests()]

    def last_token_ids(self, count: int | None = None) -> Array:
        """Each row's last token, as a new INT32 array of [rows] beside the logits.

        With a `count` it is [rows, count], oldest first. A shorter row starts with -1.
        """
        if count is None:
            # A copy, because the table may hand out the sampler's own array.
            return self._table.gather(self._slots, self._lengths - 1).copy()
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        positions = self._lengths[:, None] + np.arange(-count, 0, dtype=np.int32)
        ids = self._table.gather(self._slots.repeat(count), positions.clip(min=0).ravel())
        ids = ids.reshape(-1, count)
        if positions.min() >= 0:
            return ids.copy()
        return self.xp.where(self.to_device(positions >= 0), ids, np.int32(BEFORE_START))

    def extra_arg(self, name: str, default: float) -> Array:
        """Each row's number of this name, as an FP32 array of [rows] beside the logits.

        A request that gave something other than a number fails, and the others go on.
        """
        values = np.full(len(self), default, np.float32)
        for index, arguments in enumerate(self.extra_args):
            value = arguments.get(name)
            if isinstance(value, int | float) and abs(value) <= _FLOAT32_MAX:
                values[index] = value
            elif value is not None:
                found = reprlib.repr(value)
                self[index].fail(f"extra_args.{name} must be a number, not {found}")
        return self.to_device(values)

    def to_device(self, values: ArrayLike) -> Array:
        """Put host values beside the logits. On a GPU the copy is queued, and nothing waits."""
        return self._device.adopt(np.asarray(values))

    def _row_requests(self) -> list[SlotRequest]:
        return [self._requests[slot] for slot in self._slots.tolist()]


class Row:
    """One row. Its ids are INT32 views of the worker's token table, and must not be written to."""

    def __init__(
        self, index: int, token_ids: Array, request: SlotRequest, failures: dict[int, str]
    ) -> None:
        if isinstance(token_ids, np.ndarray):
            token_ids.flags.writeable = False  # CuPy has no such flag.
        self.token_ids = token_ids
        """The prompt and the output so far."""
        self._index = index
        self._request = request
        self._failures = failures

    @property
    def prompt_token_ids(self) -> Array:
        return self.token_ids[: self._request.prompt_length]

    @property
    def output_token_ids(self) -> Array:
        return self.token_ids[self._request.prompt_length :]

    @property
    def extra_args(self) -> Mapping[str, Any]:
        return self._request.extra_args

    def fail(self, message: str) -> None:
        """End this row's request with an error. Unlike an exception, it spares the other rows."""
        self._failures.setdefault(self._index, message)
