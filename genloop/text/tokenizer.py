"""A checkpoint's tokenizer, with the ids that start and end a text."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import (
    GENERATION_CONFIG_FILE,
    MEL_FILTERS_FILE,
    TOKENIZER_FILE,
    GenerationManifest,
    Seq2Seq,
    read_manifest,
    require_file,
)
from genloop.text import token_bytes
from genloop.text.chat import ChatTemplate
from genloop.text.control_tokens import MarkedText

# No vocabulary averages nearly this many characters a token. A text that would need to do so cannot
# fit the context, so it is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64


class _WholeTexts(dict[int, str | None]):
    """Each token's text, or None if that is not whole characters. It fills as tokens are seen."""

    def __init__(self, backend: Any, decoding: token_bytes.ByteDecoding | None) -> None:
        self._backend = backend
        self._decoding = decoding

    def __missing__(self, token: int) -> str | None:
        text = None
        if self._decoding:
            with contextlib.suppress(UnicodeDecodeError):
                text = self._decoding.bytes_of(self._backend.id_to_token(token) or "").decode()
        self[token] = text
        return text


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer` together with the model's chat template and special ids."""

    def __init__(
        self,
        backend: Any,
        start_id: int | None,
        end_ids: tuple[int, ...],
        template: ChatTemplate | None = None,
        generation_config: bytes | None = None,
        seq2seq: Seq2Seq | None = None,
        mel_filters: Any = None,
    ) -> None:
        # Some checkpoints ship with these switched on, which would silently alter prompts.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.special_texts: dict[int, str] = {
            token: entry.content for token, entry in added.items() if entry.special
        }
        self.marker_ids: dict[str, int] = {
            entry.content: token
            for token, entry in added.items()
            if entry.special or (entry.content.startswith("<") and entry.content.endswith(">"))
        }
        """The added tokens that a grammar allows only by their ids, and never as text."""
        self.byte_decoding = token_bytes.byte_decoding(backend.decoder)
        self.whole_texts = _WholeTexts(backend, self.byte_decoding)
        self._start_text = added[start_id].content if start_id in added else None
        self.size: int = backend.get_vocab_size(with_added_tokens=False)
        """How many tokens a model must have. It may lack added ones, as BART lacks `<mask>`."""
        while self.size - 1 in added:
            self.size -= 1
        self.start_id = start_id
        self.end_ids = end_ids
        self.generation_config = generation_config
        """The checkpoint's generation_config.json. An older export lacks it."""
        self.seq2seq = seq2seq
        self.mel_filters = mel_filters
        """For a speech model, the weight of each frequency in each mel bin."""
        self.template = (template or ChatTemplate()).bind(backend)
        self.text_of = functools.lru_cache(maxsize=1 << 16)(self._text_of)
        self._anchor = self.encode("a", add_special_tokens=False)

    @classmethod
    def load(cls, folder: Path) -> Self:
        manifest = read_manifest(folder, GenerationManifest)
        path = require_file(folder, TOKENIZER_FILE)
        template = ChatTemplate.load(path.parent)
        config = folder / GENERATION_CONFIG_FILE
        generation_config = config.read_bytes() if config.exists() else None
        seq2seq = manifest.seq2seq
        takes_audio = seq2seq and seq2seq.speech
        mel_filters = np.load(require_file(folder, MEL_FILTERS_FILE)) if takes_audio else None
        ids = manifest.start_id, manifest.end_ids
        return cls(_read(path), *ids, template, generation_config, seq2seq, mel_filters)

    @classmethod
    def for_step_model(cls, folder: Path, end_ids: tuple[int, ...]) -> Self:
        """Load the copy that a step model keeps for its grammars. It renders no chats."""
        return cls(_read(require_file(folder, TOKENIZER_FILE)), None, end_ids)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if isinstance(text, MarkedText):
            return text.encode_with(self._backend)
        # A rendered chat template brings its own start token, and a second one harms the answer.
        if self._start_text is not None and text.startswith(self._start_text):
            add_special_tokens = False
        # Unlike `encode`, the batch form releases the GIL, so live streams keep running.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def spellings(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """The ids of each word, with a space before it and without."""
        if not words:
            return []
        texts = []
        for word in words:
            bare = word.lstrip() or word
            texts += [bare, f" {bare}"]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return list(dict.fromkeys(tuple(each.ids) for each in encodings if each.ids))

    def decode(self, tokens: list[int], skip_special: bool = False) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special))

    def piece_of(self, token: int) -> str | None:
        """Return the token as the vocabulary writes it.

        This is None for an id that the tokenizer lacks, since models often pad their vocabulary.
        """
        piece: str | None = self._backend.id_to_token(token)
        return piece

    def partial_bytes(self, token: int) -> bytes | None:
        """The token's own bytes if they are not whole UTF-8, and otherwise None."""
        if "\ufffd" not in self.text_of(token):
            return None
        return token_bytes.partial_bytes(self.piece_of(token) or "")

    def _text_of(self, token: int) -> str:
        """Return the token's text in mid-sentence, where SentencePiece keeps a leading space."""
        return self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor))


def check_same_tokens(folder: Path, draft_folder: Path) -> None:
    """Raise unless the model and its draft model have the same vocabulary.

    Added tokens may differ, because a draft that gets one wrong is merely rejected.
    """
    own = _base_vocabulary(folder)
    drafts = _base_vocabulary(draft_folder)
    if own != drafts:
        token = min(i for i in own.keys() | drafts.keys() if own.get(i) != drafts.get(i))
        raise SetupError(
            f"The draft model has another tokenizer: its token {token} is {drafts.get(token)!a}, "
            f"and the model's is {own.get(token)!a}. Use a smaller model of the same family, or "
            "--speculate ngram."
        )


def _base_vocabulary(folder: Path) -> dict[int, str]:
    backend = _read(require_file(folder, TOKENIZER_FILE))
    return {token: text for text, token in backend.get_vocab(with_added_tokens=False).items()}


def _read(path: Path) -> Any:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise SetupError(f"{path} cannot be read ({error}). Export it again.") from error
