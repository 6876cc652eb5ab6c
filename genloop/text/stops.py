"""Finds stop strings in text that arrives in pieces."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Mapping

# A stop string may spell a special token that the output leaves out. Such a token is matched
# through a stand-in character. The stand-ins are surrogates, which decoded text never holds.
_STAND_INS = range(0xD800, 0xDF00)
_STAND_IN = re.compile("[\ud800-\udeff]")
KEPT_STAND_INS = range(0xDF00, 0xE000)
"""These stand for the markers of a chat's reply, and stay in the text for its parser."""


class StopMatcher:
    """Holds back only the text that could still become a stop string.

    A character costs a few calls on average, however many and however long the stop strings are.
    """

    def __init__(
        self,
        stops: tuple[str, ...],
        include_stop: bool = False,
        skipped: Mapping[int, str] | None = None,
        spelling: Callable[[str], str] | None = None,
    ) -> None:
        """`skipped` has the text of each special token that the output leaves out.

        `spelling` gives a second way in which a stop string may appear in the text.
        """
        self.stopped = False
        self.found: str | None = None
        """The stop string that has ended the text."""
        given = stops
        self.stand_ins: Mapping[int, str] = {}
        """For each skipped token that a stop string spells, what to push in its place."""
        if stops and skipped:
            stops, self.stand_ins = _with_stand_ins(stops, tuple(skipped.items()))
        if spelling:
            stops = (*stops, *map(spelling, stops))
        self._given = dict(zip(stops, itertools.cycle(given)))
        self._include_stop = include_stop
        self._held = ""
        self._stops = sorted(set(stops))
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self._by_last_character: dict[str, tuple[str, ...]] = {}
        for stop in self._stops:
            self._by_last_character[stop[-1]] = (*self._by_last_character.get(stop[-1], ()), stop)

    @property
    def held(self) -> str:
        """The text to send if the output ends here."""
        return self._shown(self._held)

    def push(self, piece: str) -> str:
        """Return the text that is now safe to send, and set `stopped` if a stop string ends."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return self._shown(piece) if self.stand_ins else piece
        text = self._held + piece
        # The stop string that ends first wins, so the result does not depend on the pieces' sizes.
        for end, character in enumerate(piece, len(self._held) + 1):
            candidates = self._by_last_character.get(character)
            if candidates and text.endswith(candidates, 0, end):
                length = max(len(stop) for stop in candidates if text.endswith(stop, 0, end))
                self._held = ""
                self.stopped = True
                self.found = self._given[text[end - length : end]]
                return self._shown(text[: end if self._include_stop else end - length])
        safe = 0
        while safe < len(text) and not self._begins_a_stop(text, safe):
            safe += 1
        self._held = text[safe:]
        return self._shown(text[:safe])

    def _begins_a_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._first_characters:
            return False
        # The list is sorted, so if any stop string begins with the tail, the one at `index` does.
        tail = text[start:]
        index = bisect.bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)

    def _shown(self, text: str) -> str:
        return _STAND_IN.sub("", text) if self.stand_ins else text


@functools.lru_cache(maxsize=16)  # All the sequences of one request have the same arguments.
def _with_stand_ins(
    stops: tuple[str, ...], skipped: tuple[tuple[int, str], ...]
) -> tuple[tuple[str, ...], dict[int, str]]:
    """Return the stop strings both as they are and with stand-ins, and each token's stand-in."""
    joined = "\0".join(stops)
    named = [(token, text) for token, text in skipped if text in joined]
    # The longest is replaced first, because one token's text may contain another's.
    named.sort(key=lambda entry: -len(entry[1]))
    rewritten = list(stops)
    stand_ins = {}
    for (token, text), code in zip(named, _STAND_INS, strict=False):
        stand_ins[token] = chr(code)
        rewritten = [stop.replace(text, chr(code)) for stop in rewritten]
    return (*stops, *rewritten), stand_ins
