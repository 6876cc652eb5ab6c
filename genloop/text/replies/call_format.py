"""What a format of tool calls has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from genloop.protocol.chat import Tool
from genloop.text.replies.lark import Lark
from genloop.text.replies.reply import Reply
from genloop.text.replies.source import Reading


class CallFormat(ABC):
    """A way of writing calls among the text of an answer."""

    opener: str
    """The marker that begins a call."""
    markers: tuple[str, ...]
    """All of its markers that a tokenizer may have tokens for."""
    only_at_start = False
    """Whether a call cannot follow text."""

    def triggers(self, reply: Reply) -> tuple[str, ...]:
        """The texts at which `read` is tried."""
        return (reply.markers[self.opener],)

    @abstractmethod
    def read(self, reply: Reply) -> Reading[None]:
        """Read from the opener on. If this starts no call, what it has read counts as text."""

    @abstractmethod
    def after_opener(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        """The grammar of what follows the opener."""

    def forced(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        """The grammar of an answer that is only calls."""
        call = lark.rule(
            f"{lark.marker(self.opener)} {self.after_opener(lark, tools, is_parallel)}"
        )
        # Some models end each call with a line end, which must not commit them to another.
        more = f' ("\\n"? {call})*' if is_parallel else ""
        return f'" "? {call}{more} "\\n"?'

    def free(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        """The grammar of any text, with or without calls."""
        call = f"{lark.text_through(self.opener)} {self.after_opener(lark, tools, is_parallel)}"
        return f"({call})* TEXT"
