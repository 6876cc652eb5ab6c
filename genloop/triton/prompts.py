"""Reads the prompt of a request, for a model that screens or rewrites it."""

import functools
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from genloop.dialects import forwarding
from genloop.protocol.errors import InvalidRequestError, SetupError


def is_control(tensors: forwarding.Tensors) -> bool:
    return forwarding.read_control(tensors) is not None


def read_text(tensors: forwarding.Tensors, model_name: str | None) -> str:
    if is_control(tensors):
        return ""
    prompts: list[Any] = forwarding.read_prompts(tensors)
    if "messages" in tensors:
        return "\n".join(message["content"] for messages in prompts for message in messages)
    if "input_ids" in tensors:
        return "\n".join(_decode(ids, model_name) for ids in prompts)
    return "\n".join(prompts)


def read_messages(tensors: forwarding.Tensors) -> list[dict[str, Any]] | None:
    if "messages" not in tensors or is_control(tensors):
        return None
    prompts: list[Any] = forwarding.read_prompts(tensors)
    if len(prompts) > 1:
        raise InvalidRequestError(
            f"this model takes one conversation at a time, not a batch of {len(prompts)}"
        )
    return list(prompts[0])


def _decode(ids: list[int], model_name: str | None) -> str:
    if not model_name:
        raise InvalidRequestError("input_ids cannot be read by this model; give the prompt as text")
    if min(ids, default=0) < 0:
        raise InvalidRequestError(f"input_ids holds the negative id {min(ids)}")
    return str(_tokenizer_of(model_name).decode(ids))


@functools.cache
def _tokenizer_of(model_name: str) -> Any:
    # Imported here, because the rest of the toolkit needs no tokenizers package.
    from genloop.text.tokenizer import Tokenizer

    # The backend gives the calling model's version folder.
    model = Path(pb_utils.get_model_dir()).parents[1] / model_name
    versions = [path for path in model.glob("*/") if path.name.isdecimal()]
    if not versions:
        raise SetupError(f"{model_name} is not in this repository, so its tokenizer is not known.")
    return Tokenizer.load(max(versions, key=lambda path: int(path.name)))
