"""What two sequences must have in common to share a cached prefix."""

from typing import NamedTuple

from genloop.protocol.adapters import BASE


class Scope(NamedTuple):
    """The prefix cache's key, apart from the tokens. Different scopes never share a block."""

    adapter: int = BASE
    """A LoRA adapter changes the keys and values that the same tokens give."""
    salt: str = ""
    """It keeps a client from learning, by a request's speed, what another has asked."""


DEFAULT_SCOPE = Scope()
