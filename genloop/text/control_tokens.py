"""transformers' `sanitize_control_tokens`: a control token in a message stays plain text.

Without it, a user who types `<|im_end|>` ends their own turn and can begin the system's. With it,
each control token in the request is put between two private-use characters before the template
runs. The marked ones are then encoded as ordinary text, and the template's own as tokens.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from genloop.protocol.errors import InvalidRequestError

# A template can see the marks, for example in a length, so they are the ones transformers uses.
_OPEN = "\U000f0000"
_CLOSE = "\U000f0001"


class MarkedText(str):
    """A rendered chat in which the request's control tokens are marked."""

    control_tokens: "ControlTokens"

    def encode_with(self, backend: Any) -> list[int]:
        return self.control_tokens.encode(self, backend)


class ControlTokens:
    """Marks a tokenizer's control tokens in a request, and encodes the marked ones as text."""

    def __init__(self, tokens: Collection[str]) -> None:
        # The longest come first, so that a token wins over a shorter one that it starts with.
        choices = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
        self._token = re.compile(choices)
        # A template that cuts a string can leave a lone mark. The text is split there too.
        self._mark = re.compile(f"{_OPEN}({choices}){_CLOSE}|[{_OPEN}{_CLOSE}]")

    def mark(self, value: Any, in_keys: bool = False) -> Any:
        """A copy of a JSON value with the control tokens in its strings marked.

        transformers leaves keys as they are.
        """
        if isinstance(value, dict):
            return {
                self.mark(key) if in_keys else key: self.mark(item, in_keys)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.mark(item, in_keys) for item in value]
        if isinstance(value, str):
            unmarked = value.replace(_OPEN, "").replace(_CLOSE, "")
            return self._token.sub(rf"{_OPEN}\g<0>{_CLOSE}", unmarked)
        return value

    def marked_text(self, rendered: str) -> MarkedText:
        text = MarkedText(rendered)
        text.control_tokens = self
        return text

    def encode(self, rendered: str, backend: Any) -> list[int]:
        # After the first piece, a marked token (None for a lone mark) alternates with other text.
        first, *rest = self._mark.split(rendered)
        tokens = rest[::2]
        texts = rest[1::2]
        ids, newline_ids = _encode_all(backend, [first, "\n"])
        # SentencePiece adds a space to the start of a text. So each later piece is encoded after a
        # newline, whose ids are then removed. If the two merge, the piece is encoded alone.
        distinct = list(set(texts))
        text_ids = {}
        after_newline = _encode_all(backend, (f"\n{text}" for text in distinct))
        for text, found in zip(distinct, after_newline, strict=True):
            if found[: len(newline_ids)] == newline_ids:
                text_ids[text] = found[len(newline_ids) :]
        merged = [text for text in distinct if text not in text_ids]
        text_ids.update(zip(merged, _encode_all(backend, merged), strict=True))
        token_ids = {
            token: _spell_out(backend, token, newline_ids) for token in set(tokens) if token
        }
        for token, text in zip(tokens, texts, strict=True):
            ids += token_ids.get(token, [])
            ids += text_ids[text]
        return ids


def _encode_all(backend: Any, texts: Iterable[str]) -> list[list[int]]:
    encodings = backend.encode_batch_fast(list(texts), add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def _spell_out(backend: Any, token: str, newline_ids: list[int]) -> list[int]:
    """The ids of a control token's characters in the middle of a text."""
    ids = _encode_without_added_tokens(backend, f"\n{token}")
    if ids[: len(newline_ids)] == newline_ids:
        ids = ids[len(newline_ids) :]
    else:
        ids = _encode_without_added_tokens(backend, token)
    if backend.token_to_id(token) in ids:
        raise InvalidRequestError(
            f"messages hold the control token {token!r}, which this tokenizer cannot spell as text"
        )
    return ids


def _encode_without_added_tokens(backend: Any, text: str) -> list[int]:
    if backend.normalizer is not None:
        text = backend.normalizer.normalize_str(text)
    words = [text]
    if backend.pre_tokenizer is not None:
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
    return [token.id for word in words for token in backend.model.tokenize(word)]
