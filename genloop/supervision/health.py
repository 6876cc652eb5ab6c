"""The supervisor's word over HTTP, for load balancers and Kubernetes."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from genloop.supervision.supervisor import Supervisor


@contextlib.contextmanager
def serve_health(listener: socket.socket, supervisor: Supervisor) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            ready = supervisor.is_ready
            body = json.dumps({"ready": ready, "restarts": supervisor.restarts}).encode()
            self.send_response({"/live": 200, "/ready": 200 if ready else 503}.get(self.path, 404))
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """A check every second is no news."""

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: object) -> None:
            """Checkers hang up as soon as they have the status."""

    with Server(listener.getsockname(), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
