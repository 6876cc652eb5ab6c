"""Runs the gateway on a thread of its own."""

import contextlib
import importlib.util
import socket
import threading
from collections.abc import Iterator, Sequence

from genloop.errors import SetupError


def check_gateway(api_key: str | None) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise SetupError("The gateway needs starlette and uvicorn. Install genloop's openai extra.")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise SetupError("The API key is empty, or has a space or a line end at one of its ends.")


@contextlib.contextmanager
def run_gateway(
    listener: socket.socket, url: str, models: Sequence[str], api_key: str | None, drain: float
) -> Iterator[threading.Thread]:
    """On exit, open requests have `drain` seconds to end."""
    import uvicorn

    from genloop.gateway.app import Gateway

    config = uvicorn.Config(
        Gateway(url, models, api_key).app,
        log_level="warning",
        ws="none",
        timeout_graceful_shutdown=round(drain),
        # Longer than the idle time of usual load balancers, which would reuse a closed connection.
        timeout_keep_alive=75,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
