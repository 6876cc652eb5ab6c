"""Applies each sequence's `TokenRules` to its row of scores, on the device."""

import functools
from collections import defaultdict

import numpy as np
from msgspec.structs import astuple

from genloop.device.arrays import module_of
from genloop.device.base import Array, Device, Ints
from genloop.protocol.sampling import TokenRules
from genloop.worker.sampling.base import SampleRows
from genloop.worker.token_table import TokenTable

_BANNED_BITS = np.float32(-np.inf).view(np.int32)


class RuleEnforcer:
    """The host decides which rule holds for which row. Only the device reads the tokens so far."""

    def __init__(self, table: TokenTable, device: Device) -> None:
        self._table = table
        self._device = device
        self._rules: dict[int, TokenRules] = {}

    def add(self, slot: int, rules: TokenRules | None) -> None:
        if rules:
            self._rules[slot] = rules

    def release(self, slot: int) -> None:
        self._rules.pop(slot, None)

    def rules_of(self, rows: SampleRows) -> dict[int, TokenRules]:
        """By row, for the rows that have any."""
        slots = rows.slots.tolist() if self._rules else ()
        return {row: self._rules[slot] for row, slot in enumerate(slots) if slot in self._rules}

    def __call__(self, scores: Array, rows: SampleRows, by_row: dict[int, TokenRules]) -> None:
        """Change the dense FP32 `scores` in place. A banned token gets minus infinity."""
        positions = rows.positions.tolist()
        banned: list[Ints] = []
        by_ngram_size: defaultdict[int, list[int]] = defaultdict(list)
        with_timestamps: dict[int, TokenRules] = {}
        for row, rules in by_row.items():
            position = positions[row]
            if position in rules.forced:
                self._force(scores[row], rules.forced[position])
                continue
            first = rules.suppressed_first if position == rules.text_start else ()
            banned.append(_as_array(rules.suppressed + first) + row * scores.shape[1])
            if 0 < rules.no_repeat_ngram_size <= position:
                by_ngram_size[rules.no_repeat_ngram_size].append(row)
            if rules.timestamps:
                with_timestamps[row] = rules
        if any(map(len, banned)):
            places = np.concatenate(banned, dtype=np.int32)
            self._device.put(scores.view(np.int32), places, np.full_like(places, _BANNED_BITS))
        for size, alike in by_ngram_size.items():
            self._ban_repeats(scores, rows, alike, size)
        if with_timestamps:
            self._order_timestamps(scores, rows, with_timestamps)

    def _force(self, scores: Array, choices: tuple[int, ...]) -> None:
        """Leave only the likeliest of the choices, and make it certain."""
        xp = module_of(scores)
        ids = self._device.adopt(np.array(choices, np.intp))
        best = ids[scores[ids].argmax(keepdims=True)]
        # A row that holds NaN keeps it, so that its request fails.
        scores[:] = xp.where(xp.isnan(scores), scores, np.float32(-np.inf))
        scores[best] = 0

    def _ban_repeats(self, scores: Array, rows: SampleRows, chosen: list[int], size: int) -> None:
        """Ban each token that would complete an n-gram of this size for the second time."""
        xp, adopt = module_of(scores), self._device.adopt
        lengths = rows.positions[chosen]
        history = self._history(rows, chosen)
        each = adopt(np.arange(len(chosen))[:, None])
        last_tokens = history[each, adopt(lengths[:, None] + np.arange(1 - size, 0))]
        starts = history.shape[1] - size + 1
        is_repeat = adopt(np.arange(starts) + size <= lengths[:, None])
        for offset in range(size - 1):
            is_repeat &= history[:, offset : offset + starts] == last_tokens[:, offset, None]
        # The n-grams that do not match all ban one spare column.
        vocabulary = scores.shape[1]
        banned = xp.zeros((len(chosen), vocabulary + 1), np.bool_)
        banned[each, xp.where(is_repeat, history[:, size - 1 :], vocabulary)] = True
        on_device = adopt(np.array(chosen))
        scores[on_device] = _without(scores[on_device], banned[:, :vocabulary])

    def _order_timestamps(
        self, scores: Array, rows: SampleRows, by_row: dict[int, TokenRules]
    ) -> None:
        """Whisper's rules. Each array below has a row for each sequence, and broadcasts."""
        xp, adopt = module_of(scores), self._device.adopt
        chosen = list(by_row)
        facts = [
            (row, rules.text_start, *astuple(rules.timestamps))
            for row, rules in by_row.items()
            if rules.timestamps
        ]
        row, start, first_id, text_ids, max_initial = adopt(np.array(facts).T[:, :, None])
        length = adopt(rows.positions[chosen, None])
        history = self._history(rows, chosen)
        places = xp.arange(history.shape[1])
        is_stamp = (history >= first_id) & (places >= start) & (places < length)
        after_stamp = (is_stamp & (places == length - 1)).any(axis=1, keepdims=True)
        after_two = (is_stamp & (places == length - 2)).any(axis=1, keepdims=True)
        segment_has_begun = after_stamp & (after_two | (length - start < 2))
        segment_has_ended = after_stamp & ~segment_has_begun
        # The next segment may begin when the last one ended, but none may be empty.
        latest = xp.where(is_stamp, history, -1).max(axis=1, keepdims=True)
        earliest = xp.where(segment_has_ended, latest, latest + 1)

        ids = xp.arange(scores.shape[1])
        stamps = ids >= first_id
        banned = stamps & (segment_has_begun | (ids < earliest))
        banned |= segment_has_ended & (ids < text_ids)
        banned |= (length == start) & (~stamps | (ids > first_id + max_initial))
        own = _without(scores[row[:, 0]], banned)
        # If the timestamps together are likelier than any other token, one of them is taken.
        weights = xp.exp(own - own.max(axis=1, keepdims=True))
        stamp_weight = (weights * stamps).sum(axis=1, keepdims=True)
        other_weight = (weights * ~stamps).max(axis=1, keepdims=True)
        scores[row[:, 0]] = _without(own, ~stamps & (stamp_weight > other_weight))

    def _history(self, rows: SampleRows, chosen: list[int]) -> Array:
        """The tokens so far of these rows. A shorter row has any valid ids after its own."""
        longest = int(rows.positions[chosen].max())
        return self._table.ids[self._device.adopt(rows.slots[chosen]), :longest]


@functools.lru_cache(16)
def _as_array(ids: tuple[int, ...]) -> Ints:
    """A model suppresses the same ids for every row in every step."""
    return np.array(ids, np.int32)


def _without(scores: Array, banned: Array) -> Array:
    return module_of(scores).where(banned, np.float32(-np.inf), scores)
