"""The program of a gateway process, which `genloop.gateway.pool` starts.

Its argument is the descriptor of the Unix socket on which it is handed connections. Its settings
are the first line of standard input. SIGTERM makes it drain.
"""

import gc
import os
import socket
import sys
import threading

import msgspec

from genloop.gateway.server import Server
from genloop.gateway.settings import Settings


def main() -> None:
    launcher = socket.socket(fileno=int(sys.argv[1]))
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()

    def accept() -> socket.socket:
        _, descriptors, _, _ = socket.recv_fds(launcher, 1, 1)
        if not descriptors:
            raise ConnectionError("this process is short of descriptors, or its launcher has gone")
        return socket.socket(fileno=descriptors[0])

    server = Server(settings, launcher, accept)
    # Streams pause during a full collection, which now skips the imported modules.
    gc.freeze()
    launcher.send(b"r")  # The launcher hands out connections once it has read this.
    server.run()


def _exit_with_launcher() -> None:
    """Standard input ends when the launcher does, even if that was killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
