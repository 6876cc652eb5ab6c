"""Sampling in NumPy. This is the CPU's sampler, and it defines what the CUDA kernel must return.

The order is vLLM's: biases, penalties, temperature, min-p, top-k, top-p. A filter keeps or drops
tokens of equal score together, so no result depends on how a sort breaks ties.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from genloop.device.arrays import module_of, to_host
from genloop.device.base import Array, Indices, Ints
from genloop.device.kernel_call import Launcher
from genloop.protocol.request import LOWEST_LOGPROB, MAX_LOGPROBS
from genloop.protocol.sampling import SamplingParams, TokenLogprobs
from genloop.protocol.scores import score_dtype
from genloop.worker.sampling.bad_words import BadWordIndex
from genloop.worker.sampling.base import NO_TOKEN, Masks, SamplerOutput, SampleRows, Scores

Floats = NDArray[np.float32]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LAST_BELOW_ONE = np.float32(1 - 2**-24)


# The `n` sequences of a request have the same bad words, and indexing them takes milliseconds.
_index_bad_words = functools.lru_cache(maxsize=8)(BadWordIndex)


@dataclass
class _Output:
    """A `SamplerOutput` that is already on the host."""

    on_device: Array
    _tokens: Ints
    _confirmed: NDArray[np.bool_]
    _logprobs: dict[int, TokenLogprobs]

    def tokens(self) -> Ints:
        return self._tokens

    def confirmed(self) -> NDArray[np.bool_]:
        return self._confirmed

    def logprobs(self) -> dict[int, TokenLogprobs]:
        return self._logprobs


@dataclass
class _Scores:
    _records: NDArray[np.void]

    def records(self) -> NDArray[np.void]:
        return self._records


class ReferenceSampler:
    """A `Sampler` that works on one row at a time."""

    def __init__(self) -> None:
        self._by_slot: dict[int, ScoreAdjuster] = {}

    def add(self, slot: int, params: SamplingParams) -> None:
        self._by_slot[slot] = ScoreAdjuster(params)

    def __call__(
        self,
        logits: Array,
        rows: SampleRows,
        table: Array,
        masks: Masks | None = None,
        with_logprobs: bool = True,
        launch: Launcher | None = None,
    ) -> SamplerOutput:
        allowed = dict(zip(masks.rows, masks.bits, strict=True)) if masks else {}
        drafts = table[rows.slots, rows.positions]
        tokens = np.empty(len(logits), np.int32)
        logprobs = {}
        places = zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)
        for row, (slot, position) in enumerate(places):
            adjust = self._by_slot[slot]
            scores = adjust(logits[row], table[slot, :position])
            if row in allowed:
                bits = np.unpackbits(allowed[row].view(np.uint8), bitorder="little")
                scores = np.where(bits[: scores.size], scores, np.float32(-np.inf))
            token = _choose(scores, adjust.params, position)
            tokens[row] = token
            table[slot, position] = max(token, 0)
            count = adjust.params.logprobs
            if with_logprobs and count is not None and token != NO_TOKEN:
                logprobs[row] = _logprobs(logits[row].astype(np.float32), token, count)
        return _Output(tokens.clip(min=0), tokens, rows.is_drafted & (tokens == drafts), logprobs)

    def score(self, logits: Array, rows: Ints, tokens: Array, tops: Ints) -> Scores:
        records = np.zeros(len(rows), score_dtype(MAX_LOGPROBS))
        records["logprob"] = records["top_logprobs"] = LOWEST_LOGPROB
        for record, row, top in zip(records, rows.tolist(), tops.tolist(), strict=True):
            values = logits[row].astype(np.float32, copy=False)
            if np.isfinite(values.max()):
                record["logprob"], record["rank"], likeliest = _logprobs(values, tokens[row], top)
                for place, (token, logprob) in enumerate(likeliest):
                    record["top_ids"][place] = token
                    record["top_logprobs"][place] = logprob
        return _Scores(records)


class ScoreAdjuster:
    """Applies one sequence's biases, penalties and bans. Their lists are converted only once."""

    def __init__(self, params: SamplingParams, place: Callable[[Array], Array] = to_host) -> None:
        """`place` puts a host array where the scores will be."""
        self.params = params
        self._place = place
        self._biased = place(np.array(list(params.logit_bias), np.intp))
        self._biases = place(np.array(list(params.logit_bias.values()), np.float32))
        self._end_ids = place(np.array(params.end_ids, np.intp))
        self._bad_words = _index_bad_words(params.bad_sequences) if params.bad_sequences else None

    def __call__(self, logits: Array, history: Ints) -> Floats:
        """Turn a row of logits into float32 scores, given all the ids before its position."""
        scores: Floats = logits.astype(np.float32)
        self.apply(scores, history)
        return scores

    def apply(self, scores: Array, history: Array) -> None:
        """The same in place. Beam search calls this for rows that may be on a GPU."""
        params, xp = self.params, module_of(scores)
        if params.logit_bias:
            scores[self._biased] += self._biases
        if params.repetition_penalty != 1:
            # A token that occurs twice is given the same value twice, so it is penalized once.
            seen = scores[history]
            penalty = np.float32(params.repetition_penalty)
            scores[history] = xp.where(seen > 0, seen / penalty, seen * penalty)
        if params.frequency_penalty or params.presence_penalty:
            output = to_host(history[params.prompt_length :])
            generated, counts = map(self._place, np.unique(output, return_counts=True))
            scores[generated] -= counts.astype(np.float32) * np.float32(params.frequency_penalty)
            scores[generated] -= np.float32(params.presence_penalty)
        if len(history) < params.min_length:
            scores[self._end_ids] = -np.inf
        if self._bad_words:
            for banned in self._bad_words.banned_after(to_host(history)):
                scores[self._place(banned)] = -np.inf


def _logprobs(logits: Floats, token: int, count: int) -> TokenLogprobs:
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), LOWEST_LOGPROB)
    top: list[int] = []
    count = min(count, logits.size)
    if count:
        likely = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = likely[np.argsort(-logits[likely], kind="stable")[:count]].tolist()
    rank = 1 + int((logits > logits[token]).sum())
    return TokenLogprobs(float(logprobs[token]), rank, [(i, float(logprobs[i])) for i in top])


def candidates(scores: Floats, params: SamplingParams) -> tuple[Indices, Floats]:
    """Return the tokens that pass every filter, and their log weights, which peak at 0."""
    best = scores.max()
    temperature = np.float32(params.temperature)
    # Each filter raises the floor, which is the lowest score that may still be drawn.
    floor = np.finfo(np.float32).min
    if params.min_p:
        floor = best + np.float32(min_p_margin(params))
    if 0 < params.top_k < scores.size:
        floor = max(floor, np.partition(scores, -params.top_k)[-params.top_k])
    if params.top_p < 1:
        descending = np.sort(scores[scores >= floor])[::-1]
        mass = np.cumsum(np.exp((descending - best) / temperature), dtype=np.float64)
        floor = descending[np.searchsorted(mass, params.top_p * mass[-1])]
    tokens = np.flatnonzero(scores >= floor)
    return tokens, (scores[tokens] - best) / temperature


def min_p_margin(params: SamplingParams) -> float:
    """How far below the best score min-p still keeps a token, as a number from -inf to 0."""
    return params.temperature * float(np.log(params.min_p)) if params.min_p else -np.inf


def _choose(scores: Floats, params: SamplingParams, position: int) -> int:
    best = int(scores.argmax())  # NaN wins an argmax, so one check covers the row.
    if not np.isfinite(scores[best]):
        return NO_TOKEN
    if params.temperature == 0:
        return best
    with np.errstate(over="ignore"):
        tokens, log_weights = candidates(scores, params)
    return int(tokens[(log_weights + _gumbel(params.seed, position, tokens)).argmax()])


def _gumbel(seed: int, position: int, tokens: Indices) -> Floats:
    """Return Gumbel noise. The token with the largest log weight plus noise is a fair sample."""
    key = _hash(_hash(np.array([seed], np.uint64)) + np.uint64(position))
    bits = _hash(key + tokens.astype(np.uint64) * _GOLDEN) >> np.uint64(32)
    uniform = (bits.astype(np.float32) + np.float32(0.5)) * np.float32(2**-32)
    # A rare token wins only when its uniform is near 0, which is where float32 is most precise.
    noise: Floats = -np.log(-np.log1p(-np.minimum(uniform, _LAST_BELOW_ONE)))
    return noise


def _hash(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One round of SplitMix64."""
    x = x + _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
