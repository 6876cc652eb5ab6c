"""Bounds what open requests may hold: places in the queue, logits, scores and audio."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from genloop.frontend.logits_budget import check_logits_fit
from genloop.frontend.scores_budget import check_scores_fit
from genloop.protocol.errors import InvalidRequestError, OverloadedError

_MAX_PROBES = 64
"""Probes may exceed the queue's limit by this many, so that a full server still shows it works."""
_MAX_AUDIO_SECONDS = 4 * 3600
"""Over all open requests. With their features, these samples take 1.4 GB."""


@dataclass(eq=False, slots=True)
class Ticket:
    """What one request holds, from before it is tokenized until its last sequence ends."""

    places: int
    cancel_keys: set[str]
    audio_seconds: int = 0
    taken_at: float = field(default_factory=time.perf_counter)
    logits_bytes: int = 0
    score_entries: int = 0
    cancelled_keys: set[str] = field(default_factory=set)
    """A cancellation can come while the request is still being tokenized."""
    sequence_ids: list[int] = field(default_factory=list)


class Admission:
    """The caller holds a lock around every method."""

    def __init__(self, max_places: int) -> None:
        self._max_places = max_places
        self._places = 0
        self._logits_bytes = 0
        self._score_entries = 0
        self._audio_seconds = 0
        self._by_cancel_key: dict[str, set[Ticket]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._places

    def reserve(
        self,
        count: int,
        cancel_keys: Iterable[str] = (),
        is_probe: bool = False,
        audio_seconds: int = 0,
    ) -> Ticket:
        """Take a place for each of a request's `count` sequences."""
        limit = f"the limit is {self._max_places} (max_streams + max_queue)"
        if count > self._max_places:
            raise InvalidRequestError(f"the request has {count} sequences, counting n; {limit}")
        allowed = self._max_places + (_MAX_PROBES if is_probe else 0)
        if self._places + count > allowed:
            raise OverloadedError(
                f"{self._places} requests are running or queued, and {limit}; try again later"
            )
        if self._audio_seconds + audio_seconds > _MAX_AUDIO_SECONDS:
            raise OverloadedError(
                f"open requests hold {self._audio_seconds} s of audio, and the limit is "
                f"{_MAX_AUDIO_SECONDS} s; try again later"
            )
        self._places += count
        self._audio_seconds += audio_seconds
        ticket = Ticket(count, set(cancel_keys), audio_seconds)
        for key in ticket.cancel_keys:
            self._by_cancel_key.setdefault(key, set()).add(ticket)
        return ticket

    def reserve_logits(self, ticket: Ticket, size: int) -> None:
        if size:
            check_logits_fit(size, self._logits_bytes)
            self._logits_bytes += size
            ticket.logits_bytes = size

    def reserve_scores(self, ticket: Ticket, entries: int) -> None:
        if entries:
            check_scores_fit(entries, self._score_entries)
            self._score_entries += entries
            ticket.score_entries = entries

    def tickets_with(self, cancel_key: str) -> set[Ticket]:
        return self._by_cancel_key.get(cancel_key, set())

    def give_back(self, ticket: Ticket, places: int) -> None:
        self._places -= places
        ticket.places -= places
        if ticket.places:
            return
        self._logits_bytes -= ticket.logits_bytes
        self._score_entries -= ticket.score_entries
        self._audio_seconds -= ticket.audio_seconds
        for key in ticket.cancel_keys:
            self._by_cancel_key[key].remove(ticket)
            if not self._by_cancel_key[key]:
                del self._by_cancel_key[key]
