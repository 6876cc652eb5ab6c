"""Runs the gateway: on a thread of this process, or in several processes of its own."""

import contextlib
import importlib.util
import os
import socket
import threading
from collections.abc import Iterator, Sequence

from genloop.gateway.pool import run_pool
from genloop.gateway.settings import Options, Settings, name_models
from genloop.protocol.errors import SetupError

_CORES_PER_PROCESS = 4
_MAX_DEFAULT_PROCESSES = 4


def check_gateway(api_key: str | None) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise SetupError("The gateway needs starlette and uvicorn. Install genloop's openai extra.")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise SetupError("The API key is empty, or has a space or a line end at one of its ends.")


def default_process_count() -> int:
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores // _CORES_PER_PROCESS, _MAX_DEFAULT_PROCESSES))


def run_gateway(
    listener: socket.socket,
    url: str,
    models: Sequence[str],
    api_key: str | None,
    drain: float,
    processes: int | None = 1,
    options: Options | None = None,
) -> contextlib.AbstractContextManager[threading.Thread]:
    """Serve `listener` within a `with` block, which gets a thread that runs as long as it serves.

    On exit, open requests have `drain` seconds to end. With `processes` at 1 the gateway is a
    thread of this process, and with None the number follows the usable cores.
    """
    options = options or Options()
    settings = Settings(url, name_models(models, options.served_names), api_key, drain, options)
    count = processes or default_process_count()
    if count == 1:
        return _run_thread(listener, settings)
    return run_pool(listener, settings, count)


@contextlib.contextmanager
def _run_thread(listener: socket.socket, settings: Settings) -> Iterator[threading.Thread]:
    # Imported here, because starlette and uvicorn are optional.
    from genloop.gateway.server import Server

    server = Server(settings, listener, accept=lambda: listener.accept()[0])
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
