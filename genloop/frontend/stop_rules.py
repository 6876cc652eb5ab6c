"""Asks a user's Python functions, after each token, whether a sequence should end."""

import logging
from collections.abc import Sequence

from genloop.protocol.errors import GenerationError
from genloop.protocol.request import StopRule

log = logging.getLogger(__name__)


class StopRules:
    """One sequence's rules, with its output so far."""

    def __init__(self, rules: Sequence[StopRule]) -> None:
        self._rules = rules
        self._token_ids: tuple[int, ...] = ()
        self._text = ""

    def push(self, token: int, piece: str) -> None:
        self._token_ids += (token,)
        self._text += piece

    def should_stop(self) -> bool:
        """Raises GenerationError if a rule raises anything."""
        for rule in self._rules:
            try:
                if rule(self._token_ids, self._text):
                    return True
            except BaseException as error:  # Not even sys.exit() may end the sender.
                name = getattr(rule, "__name__", type(rule).__name__)
                log.exception("The stop rule %s failed", name)
                raised = f"{type(error).__name__}: {error}"
                raise GenerationError(f"the stop rule {name} raised {raised}") from error
        return False
