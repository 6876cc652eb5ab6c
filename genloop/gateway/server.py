"""uvicorn, serving the connections that the gateway accepts."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from genloop.gateway import connections
from genloop.gateway.access import ID_HEADERS, Access
from genloop.gateway.app import Gateway
from genloop.gateway.connections import Connection, Connections
from genloop.gateway.settings import Options, Settings


class Server(uvicorn.Server):
    """Gives each request its `Connection`, as `request.state.connection`."""

    def __init__(
        self, settings: Settings, listener: socket.socket, accept: Callable[[], socket.socket]
    ) -> None:
        """When `listener` is readable, `accept` returns a client's socket."""
        app = _with_middleware(Gateway(settings).app, settings.options)

        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            with scope["state"]["connection"].handling_request():
                await app(scope, receive, send)

        config = uvicorn.Config(
            tracked,
            log_level="warning",
            access_log=False,
            ws="none",
            # httptools is a little faster, but with it uvicorn sets no limit on the headers' size.
            http="h11",
            timeout_graceful_shutdown=round(settings.drain),
            timeout_keep_alive=connections.KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._listener = listener
        self._accept = accept

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # Given an empty list, uvicorn listens on nothing.
        await super().startup(sockets=[])
        accepting = Connections().accept(self._listener, self._accept, self._protocol)
        self._accepting = asyncio.create_task(accepting)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets=[self._listener])

    def _protocol(self, connection: Connection) -> Any:
        protocol_class: Any = self.config.http_protocol_class
        return protocol_class(
            config=self.config,
            server_state=self.server_state,
            app_state={"connection": connection},
        )


def _with_middleware(app: ASGIApp, options: Options) -> ASGIApp:
    """These wrap the whole application, so that every error has their headers too."""
    if options.origins:
        # It answers a preflight itself, which is as well, since a browser sends no key with one.
        app = CORSMiddleware(
            app,
            allow_origins=options.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=(*ID_HEADERS, "retry-after"),
        )
    return Access(app, options.access_log)
