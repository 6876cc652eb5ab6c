"""The addresses that a server listens on."""

import contextlib
import errno
import socket
from dataclasses import dataclass, replace
from typing import Self

from genloop.errors import SetupError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Endpoints:
    """Port 0 stands for any free port, and None switches that service off."""

    host: str = LOOPBACK
    grpc: int = 0
    http: int | None = 0
    metrics: int | None = 0

    @property
    def ports(self) -> dict[str, int]:
        ports = {"grpc": self.grpc, "http": self.http, "metrics": self.metrics}
        return {service: port for service, port in ports.items() if port is not None}

    def address(self, service: str) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.ports[service]}"

    def claim(self) -> Self:
        """The same with every 0 replaced, having checked that all can be listened on together."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        claimed = {}
        with contextlib.ExitStack() as sockets:
            for service, port in self.ports.items():
                try:
                    listener = socket.create_server((self.host, port), family=family)
                except OSError as error:
                    busy = error.errno in (errno.EADDRINUSE, errno.EACCES)
                    cause = str(error.strerror).partition(" (")[0]
                    raise SetupError(
                        f"Cannot listen on {self.address(service)}: {cause}. "
                        f"Choose another {f'--{service}-port' if busy else '--host'}."
                    ) from error
                claimed[service] = sockets.enter_context(listener).getsockname()[1]
        return replace(self, **claimed)

    def are_listening(self) -> bool:
        try:
            for port in self.ports.values():
                socket.create_connection((self.host, port), timeout=1).close()
        except OSError:
            return False
        return True

    def flags(self) -> list[str]:
        flags = []
        for service in ("grpc", "http", "metrics"):
            if service not in self.ports:
                flags.append(f"--allow-{service}=false")
                continue
            # Only Triton's HTTP server takes an IPv6 address without brackets.
            host = self.host if service == "http" else self.address(service).rpartition(":")[0]
            flags += [f"--{service}-address={host}", f"--{service}-port={self.ports[service]}"]
        return flags
