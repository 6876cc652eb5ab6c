"""Reads how an encoder-decoder checkpoint is meant to be decoded."""

import logging
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from transformers.audio_utils import mel_filter_bank

from genloop.export.files import optional_json
from genloop.protocol.errors import SetupError
from genloop.protocol.manifest import FRAMES_PER_TOKEN, MEL_FILTERS_FILE, Seq2Seq
from genloop.protocol.request import SAMPLING_RATE

_log = logging.getLogger(__name__)

_ALWAYS = ("num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size")
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# transformers' options that genloop lacks, each with the value that turns it off.
_LACKING = {
    "num_beam_groups": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "renormalize_logits": False,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
}
MEL_BINS = 80
_FFT_SIZE = 400
_HOP = 160


def save_seq2seq(source: Path, destination: Path) -> Seq2Seq:
    """Return the rules for the manifest. For a speech model, write its mel filters too."""
    config = optional_json(source / "config.json")
    # Older checkpoints have these fields only in config.json.
    path = source / "generation_config.json"
    path = path if path.exists() else source / "config.json"
    fields = {name: value for name, value in optional_json(path).items() if value is not None}
    for name, harmless in _LACKING.items():
        if fields.get(name, harmless) != harmless:
            _log.warning("The checkpoint's %s is ignored, so its outputs may differ.", name)
    is_whisper = config.get("model_type") == "whisper"
    start_id = (config | fields).get("decoder_start_token_id")
    if start_id is None:
        raise SetupError(f"{path} lacks decoder_start_token_id.")
    try:
        rules = {
            "decoder_start_id": start_id,
            "forced_first_id": fields.get("forced_bos_token_id"),
            "forced_last_id": _first(fields.get("forced_eos_token_id")),
            "suppressed": fields.get("suppress_tokens", ()),
            "suppressed_first": fields.get("begin_suppress_tokens", ()),
            "bad_sequences": [ids for ids in fields.get("bad_words_ids", ()) if ids],
            "defaults": _defaults(fields),
            "speech": _speech(config, fields, path) if is_whisper else None,
        }
        seq2seq = msgspec.convert(rules, Seq2Seq)
    except (msgspec.ValidationError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} does not say how to decode: {error}.") from error
    if is_whisper:
        np.save(destination / MEL_FILTERS_FILE, _mel_filters(config.get("num_mel_bins", MEL_BINS)))
    return seq2seq


def _defaults(fields: dict[str, Any]) -> dict[str, Any]:
    """The options, under genloop's names. transformers' lengths count the start token too."""
    defaults = {name: fields[name] for name in (*_ALWAYS, "repetition_penalty") if name in fields}
    for bound in ("min", "max"):
        if f"{bound}_new_tokens" in fields:
            defaults[f"{bound}_tokens"] = fields[f"{bound}_new_tokens"]
        elif fields.get(f"{bound}_length"):
            defaults[f"{bound}_tokens"] = fields[f"{bound}_length"] - 1
    if not fields.get("do_sample"):
        return defaults | {"temperature": 0.0}
    return defaults | {name: fields.get(name, usual) for name, usual in _WHEN_SAMPLING.items()}


def _speech(config: dict[str, Any], fields: dict[str, Any], path: Path) -> dict[str, Any]:
    is_multilingual = fields.get("is_multilingual", "lang_to_id" in fields)
    for name in ("no_timestamps_token_id", *(("lang_to_id", "task_to_id") * is_multilingual)):
        if name not in fields:
            raise SetupError(
                f"{path} lacks {name}. Copy generation_config.json from the Whisper model that "
                "this one was trained from."
            )
    languages = fields["lang_to_id"] if is_multilingual else {}
    return {
        "hop": _HOP,
        "window_frames": config.get("max_source_positions", 1500) * FRAMES_PER_TOKEN,
        "languages": {token.strip("<|>"): own for token, own in languages.items()},
        "tasks": fields["task_to_id"] if is_multilingual else {},
        "previous_text_id": fields.get("prev_sot_token_id"),
        "no_timestamps_id": fields["no_timestamps_token_id"],
        "max_initial_timestamp": fields.get("max_initial_timestamp_index", 1 << 20),
    }


def _mel_filters(bins: int) -> Any:
    frequencies = _FFT_SIZE // 2 + 1
    scale = {"norm": "slaney", "mel_scale": "slaney"}
    return mel_filter_bank(frequencies, bins, 0.0, SAMPLING_RATE / 2, SAMPLING_RATE, **scale)


def _first(ids: object) -> object:
    return ids[0] if isinstance(ids, list) and ids else ids
