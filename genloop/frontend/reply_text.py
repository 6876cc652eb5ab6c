"""A sequence's text for a client that has asked for a chat's reply in parts."""

from genloop.protocol.chat import ReplyOptions
from genloop.protocol.request import FinishReason
from genloop.text.replies import tags
from genloop.text.replies.parser import ReplyParser
from genloop.text.replies.plan import ReplyPlan


class ReplyText:
    """Turns the model's text into tagged text."""

    def __init__(self, options: ReplyOptions, plan: ReplyPlan | None) -> None:
        """Without a plan, the reply is all answer."""
        self._names_stop = options.names_stop_string
        self._parser = ReplyParser(plan) if plan else None

    @property
    def has_ended(self) -> bool:
        """Whether the reply is complete, though the model has not ended it."""
        return self._parser is not None and self._parser.has_ended

    def push(self, text: str) -> str:
        return self._parser.push(text) if self._parser else tags.escape(text)

    def finish(self, reason: FinishReason, stop_string: str | None) -> str:
        text = self._parser.finish(reason is not FinishReason.STOP) if self._parser else ""
        if stop_string and self._names_stop:
            text += tags.SEPARATOR + tags.STOP_STRING + tags.escape(stop_string)
        return text
