"""A checkpoint's tokenizer, and what its configs say about any model that uses it."""

import json
from pathlib import Path
from typing import Any

import transformers
from msgspec.structs import replace

from genloop.export.files import has_encoder, optional_json, with_plain_json
from genloop.export.seq2seq import MEL_BINS, save_seq2seq
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import (
    GENERATION_CONFIG_FILE,
    TOKENIZER_FILE,
    Callee,
    GenerationManifest,
)

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tekken.json")
_JSON_FILES = (
    "added_tokens.json",
    "config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def save_tokenizer(source: Path, destination: Path) -> GenerationManifest:
    """Write the tokenizer, chat templates and sampling defaults. Returns the start and end ids."""
    # With no files at all, transformers would return an empty tokenizer without a word.
    if not _vocabulary_files(source):
        raise SetupError(f"{source} has no tokenizer: none of {', '.join(_VOCABULARY_FILES)}.")
    with with_plain_json(source, _JSON_FILES) as plain:
        tokenizer = _load(plain, source)
        # Beside a vision tower, the template may be stored only with the image processor.
        if not tokenizer.chat_template:
            tokenizer.chat_template = _processor_template(source)
        tokenizer.save_pretrained((destination / TOKENIZER_FILE).parent)
    generation_config = optional_json(source / "generation_config.json")
    (destination / GENERATION_CONFIG_FILE).write_text(json.dumps(generation_config, indent=2))
    start_ids = _special_ids(source, tokenizer, "bos_token_id")
    end_ids = _special_ids(source, tokenizer, "eos_token_id")
    is_seq2seq = has_encoder(optional_json(source / "config.json"))
    return GenerationManifest(
        start_id=start_ids[0] if start_ids else None,
        end_ids=tuple(sorted(set(end_ids))),
        seq2seq=save_seq2seq(source, destination) if is_seq2seq else None,
    )


def model_hints(*folders: Path) -> dict[str, int | None]:
    """The context and head size that the first config.json in these folders gives."""
    fields = next(filter(None, (optional_json(folder / "config.json") for folder in folders)), {})
    hidden, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
    # T5's n_positions is only the length in training.
    names = ("max_target_positions", "max_position_embeddings", "n_positions")
    contexts = (fields.get(name) for name in names[: 2 if has_encoder(fields) else 3])
    return {
        "context": next(filter(None, contexts), None),
        "head_size": fields.get("head_dim") or (hidden // heads if hidden and heads else None),
    }


def with_encoder(
    manifest: GenerationManifest, decoder: Callee, encoder: Callee | None, source: Path
) -> GenerationManifest:
    """The manifest for these graphs. `source` is where its tokenizer came from."""
    seq2seq = manifest.seq2seq
    if encoder and not seq2seq:
        raise SetupError(
            f"{source} has no config.json of an encoder-decoder model, so the decoder's start "
            "token is not known. Give --tokenizer the checkpoint that the model was exported from."
        )
    if seq2seq and not encoder and "last_hidden_state" in decoder.outputs:
        raise SetupError(
            "This is one half of an encoder-decoder model. Give the decoder instead, which optimum "
            "calls decoder_model_merged.onnx."
        )
    if encoder and seq2seq and seq2seq.speech:
        bins = optional_json(source / "config.json").get("num_mel_bins", MEL_BINS)
        encoder = replace(encoder, audio_features=(bins, seq2seq.speech.window_frames))
    callee = replace(decoder, encoder=encoder)
    return replace(manifest, callee=callee, seq2seq=seq2seq if encoder else None)


def _special_ids(folder: Path, tokenizer: Any, field: str) -> list[int]:
    """The ids that transformers' `generate` would use, and then the tokenizer's own.

    config.json counts only where there is no generation_config.json, because its ids are often
    left over from another vocabulary. The tokenizer's id is added, as vLLM does, because many
    chat models name the token that ends a turn nowhere else.
    """
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    fields = optional_json(path)
    given = fields.get(field)
    if given is None and isinstance(fields.get("text_config"), dict):
        given = fields["text_config"].get(field)
    listed = given if isinstance(given, list) else [given]
    ids = [token for token in (*listed, getattr(tokenizer, field)) if token is not None]
    if any(type(token) is not int for token in ids):
        raise SetupError(f"{field} in {path} must be a token id or a list of them, not {given!r}.")
    return [token for token in ids if 0 <= token < len(tokenizer)]


def _processor_template(folder: Path) -> str | None:
    template = optional_json(folder / "chat_template.json").get("chat_template")
    return template if isinstance(template, str) else None


def _vocabulary_files(folder: Path) -> list[str]:
    return [name for name in _VOCABULARY_FILES if (folder / name).exists()]


def _load(plain: Path, source: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(plain, trust_remote_code=False)
    except Exception as error:  # tokenizers raises bare Exceptions.
        if _vocabulary_files(source) == ["tokenizer.model"] and "tiktoken" in str(error):
            # Whenever sentencepiece fails, transformers tries tiktoken and reports only that.
            raise SetupError(
                f"{source} has no tokenizer.json, and its tokenizer.model cannot be read. That "
                "needs the sentencepiece package, in the version that genloop's export extra "
                "installs. If you have it, the file is damaged or is not SentencePiece's."
            ) from error
        cause = str(error).replace(str(plain), str(source))
        raise SetupError(f"The tokenizer in {source} cannot be read: {cause}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError(f"The tokenizer {type(tokenizer).__name__} has no tokenizer.json form.")
    return tokenizer
