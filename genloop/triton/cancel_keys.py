"""Finds the forwarded calls that a client's `cancel` request means.

A call is forwarded under a key of its own. So cutting it spares other requests that share the
client's key, and a router need not know where a cancel should go.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable

# A cancel can arrive while its request is still being screened, and so before it is forwarded.
_REMEMBERED_CANCELS = 4096


class CancelKeys:
    """The clients' keys in this process. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: defaultdict[str, set[Callable[[], None]]] = defaultdict(set)
        self._cancelled_at: OrderedDict[str, float] = OrderedDict()

    def listen(self, keys: Iterable[str], since: float, on_cancel: Callable[[], None]) -> None:
        """Call `on_cancel` if any of these keys is cancelled, or has been after `since`."""
        with self._lock:
            for key in keys:
                self._listeners[key].add(on_cancel)
                if self._cancelled_at.get(key, 0) >= since:
                    on_cancel()

    def forget(self, keys: Iterable[str], on_cancel: Callable[[], None]) -> None:
        with self._lock:
            for key in keys:
                self._listeners[key].discard(on_cancel)
                if not self._listeners[key]:
                    del self._listeners[key]

    def cancel(self, key: str, arrived_at: float) -> None:
        with self._lock:
            self._cancelled_at[key] = arrived_at
            self._cancelled_at.move_to_end(key)
            if len(self._cancelled_at) > _REMEMBERED_CANCELS:
                self._cancelled_at.popitem(last=False)
            for on_cancel in self._listeners.get(key, ()):
                on_cancel()
