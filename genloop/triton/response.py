"""A response to a forwarded request."""

from collections.abc import Mapping

from genloop.device.base import Array
from genloop.protocol.errors import InvalidRequestError

FORWARDED = "genloop-forwarded-"
"""The id of a forwarded request starts with this."""


class Response(dict[str, Array]):
    """One response of the other model: its arrays by name, which may be changed before sending."""

    def __init__(
        self, outputs: Mapping[str, Array], is_last: bool, text: str, answers: list[str]
    ) -> None:
        super().__init__(outputs)
        self.is_last = is_last
        self.was_sent = False
        self._text = text
        self._answers = answers

    @property
    def text(self) -> str:
        """The text that is new in this response, for all of its sequences together."""
        self._check_has_text()
        return self._text

    @property
    def answers(self) -> list[str]:
        """The whole text so far, this response's included, of each sequence in this response."""
        self._check_has_text()
        return self._answers

    def _check_has_text(self) -> None:
        # Otherwise a client could get past a guard by asking only for token_ids.
        if self and "text_output" not in self:
            raise InvalidRequestError("this model reads the answer, so request text_output too")
