"""The markers, such as `<think>`, that set apart the parts of a reply."""

from collections.abc import Iterable, Mapping

from genloop.text.stops import KEPT_STAND_INS


class Markers:
    """Where the tokenizer has a token for a marker, only that token is the marker.

    The parser then sees a stand-in character for it. So it is found even if special tokens are
    skipped, and the same characters stay text when the model spells them out to quote someone.
    """

    def __init__(self, names: Iterable[str], token_ids: Mapping[str, int]) -> None:
        self.ids = {name: token_ids[name] for name in names if name in token_ids}
        self._stand_ins = dict(zip(self.ids, map(chr, KEPT_STAND_INS), strict=False))
        self._names = {ord(stand_in): name for name, stand_in in self._stand_ins.items()}
        self._by_id = {token: name for name, token in self.ids.items()}

    def __getitem__(self, name: str) -> str:
        """The marker as the parser sees it."""
        return self._stand_ins.get(name, name)

    def in_piece(self, token: int, piece: str) -> str:
        """A token's piece of the text as the parser sees it."""
        name = self._by_id.get(token)
        return piece if name is None else piece.removesuffix(name) + self._stand_ins[name]

    def in_text(self, text: str) -> str:
        """The text as the parser would see it if each marker in it were its token."""
        for name, stand_in in self._stand_ins.items():
            text = text.replace(name, stand_in)
        return text

    def restore(self, text: str) -> str:
        """Spell out the markers that have turned up where they mark nothing."""
        return text if text.isascii() else text.translate(self._names)
