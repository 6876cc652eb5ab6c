"""Checks the flags that a user passes on to tritonserver."""

import re
from collections.abc import Iterator, Sequence

from genloop.protocol.errors import SetupError

_OPENS_A_PORT = "It opens a port on every network interface, whatever --host says."
_USE_HOST = "genloop sets it. Use --host, with --expose-http for Triton's HTTP port."
_USE_REPOSITORY = "genloop sets the repository. Give yours as MODEL."
_NEEDS_PLAIN_GRPC = "genloop's probes and gateway call Triton without TLS. End TLS in a proxy."
_REFUSED = {
    **{f"--{name}-address": _USE_HOST for name in ("http", "grpc", "metrics")},
    **{
        flag: f"genloop sets it. Give --{name}-port before the --."
        for name in ("http", "grpc", "metrics")
        for flag in (f"--{name}-port", f"--allow-{name}")
    },
    "--allow-sagemaker": _OPENS_A_PORT,
    "--allow-vertex-ai": _OPENS_A_PORT,
    "--model-repository": _USE_REPOSITORY,
    "--model-store": _USE_REPOSITORY,
    "--backend-directory": "genloop sets it. Give --backend-directory before the --.",
    "--log-file": "genloop reads Triton's log. Give --log-file before the --.",
    "--exit-timeout-secs": "genloop sets it. Use --drain-timeout.",
    "--grpc-use-ssl": _NEEDS_PLAIN_GRPC,
    "--grpc-use-ssl-mutual": _NEEDS_PLAIN_GRPC,
    "--model-control-mode": "genloop would take an unloaded model for a crash, and restart Triton.",
}
# For each flag that can name a path, what comes before the path in its value.
_PATHS = {
    "--trace-file": "",
    "--trace-config": "triton,file=",
    "--repoagent-directory": "",
    "--cache-directory": "",
}


def check_triton_flags(arguments: Sequence[str]) -> None:
    """Refuse what would undo one of genloop's own flags, or listen beyond --host."""
    for flag, value in _pairs(arguments):
        for known, reason in _REFUSED.items():
            # Triton takes the start of a flag for the whole flag.
            if known.startswith(flag):
                raise SetupError(f"{known} cannot be passed on to tritonserver. {reason}")
        if "--backend-config".startswith(flag) and "shm-region-prefix-name" in value:
            raise SetupError(
                "shm-region-prefix-name cannot be passed on to tritonserver. genloop sets it, so "
                "that it can clear /dev/shm after a crash."
            )
        for known, start in _PATHS.items():
            if known.startswith(flag) and re.match(f"{start}[^/]", value):
                raise SetupError(
                    f"{known} needs an absolute path, because Triton runs in a temporary folder."
                )


def _pairs(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag with its value, which follows either an equals sign or a space."""
    if arguments and not arguments[0].startswith("--"):
        raise SetupError(
            f"{arguments[0]!r} is not a flag. serve takes one MODEL, and after -- the flags for "
            "tritonserver, such as --log-verbose=1."
        )
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("--") and argument != "--":
            flag, equals, value = argument.partition("=")
            yield flag, value if equals else following
