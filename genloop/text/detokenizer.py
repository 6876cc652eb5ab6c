"""Text from tokens, one token at a time."""

from genloop.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
# A character cut short has at most three bytes, and a decoder may replace each of them.
_MOST_HELD = 3
_LONGEST_CONTEXT = 8


class Detokenizer:
    """Gives out text once it is certain, and never takes any back.

    A token's text depends on its neighbours: it may end in mid-character, and SentencePiece drops
    the space that leads a text. So new tokens are decoded behind a few older ones, the context,
    whose own text is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._settle(self._context_from(prompt))

    def push(self, token: int) -> str:
        if self._tokenizer.is_silent(token, self._skip_special):
            return ""
        self._pending.append(token)
        text = self._pending_text()
        held = min(_MOST_HELD, len(text) - len(text.rstrip(_REPLACEMENT)))
        delta = text[self._given : len(text) - held]
        if held:
            self._given += len(delta)
        else:
            self._settle(self._pending)
        return delta

    def extend(self, tokens: list[int]) -> str:
        """What `push` gives for each, joined. Whole characters take one decode for all."""
        if not self._pending:
            text = self._tokenizer.decode(self._context + tokens, self._skip_special)
            if text.startswith(self._context_text) and _REPLACEMENT not in text:
                before = len(self._context_text)
                self._settle(self._context_from(self._context + tokens))
                return text[before:]
        return "".join(map(self.push, tokens))

    def flush(self) -> str:
        """What is still held, with U+FFFD for a character that was cut short."""
        return self._pending_text()[self._given :] if self._pending else ""

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # One bad byte makes a byte-fallback decoder replace its whole run, context included.
        return self._tokenizer.decode(self._pending)

    def _settle(self, context: list[int]) -> None:
        self._context = context
        self._context_text = self._tokenizer.decode(context)
        self._pending: list[int] = []
        self._given = 0

    def _context_from(self, prompt: list[int]) -> list[int]:
        """The shortest end of the prompt that is made of whole characters."""
        context: list[int] = []
        for token in reversed(prompt):
            if not self._tokenizer.is_silent(token, self._skip_special):
                context.insert(0, token)
                if _REPLACEMENT not in self._tokenizer.decode(context):
                    return context
                if len(context) == _LONGEST_CONTEXT:
                    break
        return []
