"""What becomes of the keys of a request that the gateway does not implement.

Clients and proxies add keys of their own, so an unknown key is ignored. It is refused if ignoring
it would give the caller something other than what they asked for: when it is a misspelled option,
another server's name for an option, or a feature that genloop lacks.
"""

import difflib
import functools
import logging
import reprlib
import threading
from collections.abc import Collection
from typing import Any

from genloop.dialects import options
from genloop.protocol.errors import InvalidRequestError

log = logging.getLogger(__name__)

MAX_KEYS = 128
MAX_LOGGED_KEYS = 256
_LONGEST_KEY = 64

# These describe the caller, and are ignored without a word.
_CALLER_KEYS = frozenset(
    ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
)
# Features that genloop lacks, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # Only chat has these four, and takes them out before it asks here.
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "reasoning_effort": ("none",),
    # OpenAI's
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "audio": (),
    "prediction": (),
    "moderation": (),
    "web_search_options": (),
    # vLLM's
    "add_special_tokens": (),
    "chat_template": (),
    "documents": ([],),
    "prompt_embeds": (),
    "logits_processors": ([],),
    "logprob_token_ids": (),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    "thinking_token_budget": (),
    "include_reasoning": (True,),
    "repetition_detection": (),
    "watermarking": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_prompt_text": (False,),
    "kv_transfer_params": (),
    # Those of transformers and of other servers
    "do_sample": (True,),
    "beam_width": (1,),
    "typical_p": (1,),
    "top_a": (0,),
    "tfs_z": (1,),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "stop_regex": (),
    "lora": ([],),
}
# Other servers' names for what genloop has, with the key to use instead.
_OTHER_NAMES = {
    "guided_json": "response_format",
    "json_schema": "response_format",
    "schema": "response_format",
    "format": "response_format",
    "guided_regex": "structured_outputs",
    "guided_choice": "structured_outputs",
    "guided_grammar": "structured_outputs",
    "grammar": "structured_outputs",
    "regex": "structured_outputs",
    "ebnf": "structured_outputs",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_length": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "num_return_sequences": "n",
    "beam_width": "num_beams",
    "temp": "temperature",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "stop_words": "stop",
    "no_stop_trim": "include_stop_str_in_output",
    "extra_args": "vllm_xargs",
    "lora_path": "model",
    "lora_request": "model",
    "adapter_id": "model",
    "extra_key": "cache_salt",
    "system": "a system message",
    "enable_thinking": "chat_template_kwargs",
    "extra_body": "its keys in the body itself",
    "sampling_params": "its keys in the body itself",
    "sampling_parameters": "its keys in the body itself",
}
_OPTIONS = {*options.TYPES, *options.UNSUPPORTED, *options.VLLM_BEAM_OPTIONS} - {"extra_args"}
# The keys that the gateway reads itself, on one route or on both.
_ROUTE_KEYS = frozenset(
    (
        *("model", "stream", "stream_options", "max_completion_tokens", "response_format"),
        *("prompt", "echo", "messages", "top_logprobs", "chat_template_kwargs"),
        *("add_generation_prompt", "continue_final_message", "vllm_xargs"),
    )
)
_BODY_KEYS = _ROUTE_KEYS | _OPTIONS
_REAL_KEYS = _BODY_KEYS | {"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"}
# These are other servers' keys, which only look like a misspelling of one of ours.
_LOOKALIKES = frozenset(("reasoning_format",))


class UnknownKeys:
    """Sorts out a gateway's unknown keys, and logs each ignored one the first time it is seen."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def known_part(
        self, body: dict[str, Any], real_keys: Collection[str] = _REAL_KEYS
    ) -> dict[str, Any]:
        """The body without its nulls and the keys that can be ignored.

        A key that is a near miss of one of `real_keys` is refused.
        """
        check_key_count("The body", body)
        known = {}
        for key, value in body.items():
            if value is None or key in _CALLER_KEYS or value in _UNSUPPORTED.get(key, ()):
                continue
            if key in _BODY_KEYS:
                known[key] = value
            elif key in _OTHER_NAMES:
                raise InvalidRequestError(f"{key} is not supported; use {_OTHER_NAMES[key]}")
            elif key in _UNSUPPORTED:
                raise InvalidRequestError(f"{key} = {reprlib.repr(value)} is not supported")
            else:
                self.ignore(key, real_keys)
        return known

    def ignore(self, key: str, real_keys: Collection[str], prefix: str = "") -> None:
        """Refuse `key` if it is a near miss of a real one, and otherwise log it."""
        key = key[:_LONGEST_KEY]
        name = prefix + key
        # Routes have different keys, so what one has ignored may be a near miss on another.
        meant = _near_miss(key, frozenset(real_keys))
        if meant:
            raise InvalidRequestError(f"{name!r} is not an option; did you mean {meant}?")
        with self._lock:
            if name not in self._logged and len(self._logged) < MAX_LOGGED_KEYS:
                self._logged.add(name)
                log.warning("The gateway ignores the unknown request key %a.", name)
                if len(self._logged) == MAX_LOGGED_KEYS:
                    log.warning("The gateway will log no more unknown keys.")


def check_key_count(name: str, fields: dict[str, Any]) -> None:
    if len(fields) > MAX_KEYS:
        raise InvalidRequestError(f"{name} has {len(fields)} keys; the limit is {MAX_KEYS}")


@functools.lru_cache(maxsize=1024)
def _near_miss(key: str, real_keys: frozenset[str]) -> str | None:
    key = key.strip().lower()
    if key in _LOOKALIKES:
        return None
    if key.endswith("_id") and key.removesuffix("_id") in real_keys:
        return None  # A label such as `prompt_id` only looks like the key that it is named for.
    # Two swapped letters in a short key, as in `sede`, fall below any useful cutoff.
    letters = sorted(key)
    swapped = [real for real in real_keys if len(real) == len(key) and sorted(real) == letters]
    matches = swapped or difflib.get_close_matches(key, real_keys, n=1, cutoff=0.8)
    return matches[0] if matches else None
