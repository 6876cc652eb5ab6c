"""What a sampler is given and what it promises."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from genloop.device.base import Array, Ints
from genloop.device.kernel_call import Launcher
from genloop.protocol.sampling import SamplingParams, TokenLogprobs

NO_TOKEN = -1
"""The result for a row that holds NaN or +inf, or no finite score."""


class SampleRows(NamedTuple):
    """Columns, with an entry for each row of logits."""

    slots: Ints
    positions: Ints
    """Where each token goes in its slot. The ids before it are what the penalties see."""
    is_drafted: NDArray[np.bool_]
    """Whether the token table holds a draft at that position, which later rows have built on."""


class Masks(NamedTuple):
    """The tokens that grammars allow."""

    rows: list[int]
    """The rows of logits that have a grammar."""
    bits: NDArray[np.uint32]
    """A row for each of those, with a bit set for each token that is allowed."""


class SamplerOutput(Protocol):
    """A token for each row. On a GPU the methods wait for the kernel, which uses this object's
    memory: keep it until one of them has returned."""

    on_device: Array
    """The tokens, with 0 for NO_TOKEN, since they may be a step's input before they are read."""

    def tokens(self) -> Ints: ...

    def confirmed(self) -> NDArray[np.bool_]:
        """For each row, whether it chose the token that had been drafted."""

    def logprobs(self) -> dict[int, TokenLogprobs]:
        """By row, for the slots that ask for them."""


class Scores(Protocol):
    """The log probabilities of given tokens. On a GPU, keep it as long as a `SamplerOutput`."""

    def records(self) -> NDArray[np.void]:
        """One for each row, with at least the fields of `score_dtype(MAX_LOGPROBS)`."""


class Sampler(Protocol):
    def add(self, slot: int, params: SamplingParams) -> None:
        """Use these parameters for the slot's rows from now on."""

    def __call__(
        self,
        logits: Array,
        rows: SampleRows,
        table: Array,
        masks: Masks | None = None,
        with_logprobs: bool = True,
        launch: Launcher | None = None,
    ) -> SamplerOutput:
        """Choose a token for each row of `logits`, and write it to `table[slot, position]`.

        On a GPU, `launch` takes the sampler's kernel and queues it behind the step that it holds.
        """

    def score(self, logits: Array, rows: Ints, tokens: Array, tops: Ints) -> Scores:
        """For each of `rows`, report on `tokens[row]`, and on as many likely tokens as `tops` says.

        In a row that holds NaN or +inf, no log probability is above LOWEST_LOGPROB.
        """
