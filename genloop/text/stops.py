"""Stop strings, found in text that arrives in pieces."""


class StopMatcher:
    """Holds back only the text that could still become a stop string."""

    def __init__(self, stops: tuple[str, ...], include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self.held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        """The text that is now safe to send. Sets `stopped` when a stop string is complete."""
        if not self._stops:
            return piece
        text = self.held + piece
        # The first to be complete wins, so the result does not depend on how the text was cut.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.held, self.stopped = "", True
            return text[: end if self._include_stop else start]
        safe = next((i for i in range(len(text)) if self._could_begin(text[i:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _could_begin(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
