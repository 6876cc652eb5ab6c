"""vLLM's /tokenize and /detokenize.

The model answers them, so a gateway needs no tokenizer, and a guard passes them on.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from genloop.client import Chunk
from genloop.client.prompts import is_ids
from genloop.client.question import Inputs, prompt_input
from genloop.gateway.answers import Answer, WholeAnswer, to_json
from genloop.gateway.keys import UnknownKeys, check_key_count
from genloop.gateway.openai_bodies import read_chat_completion
from genloop.gateway.requests import Task, build_task
from genloop.protocol.errors import InvalidRequestError

_FLAGS = ("add_special_tokens", "return_token_strs")


class _Tokenized(msgspec.Struct):
    """The keys by which the model's two answers are known."""

    count: int | None = None
    prompt: str | None = None


class Tokens(WholeAnswer):
    """Asks about a task's prompt, in place of generating from it."""

    def __init__(self, task: Task, flags: dict[str, Any] | None = None) -> None:
        asking: Inputs = {
            "describe": [True],
            "sampling_parameters": [to_json(flags or {})],
            "stream": [False],
        }
        question = task.questions[0].with_prompt(asking)
        question.n = 1
        super().__init__(replace(task, questions=[question], n=1))
        self._json = ""

    def keep_chunk(self, index: int, chunk: Chunk) -> None:
        self._json = chunk.text

    def pieces(self) -> Iterator[bytes]:
        self._checked()
        yield self._json.encode()

    def _checked(self) -> _Tokenized:
        answer = msgspec.json.decode(self._json, type=_Tokenized)
        if answer == _Tokenized():
            raise InvalidRequestError(
                f"{self.task.model} runs an older genloop, which cannot tokenize for clients. "
                "Upgrade it, or export the bundle again"
            )
        return answer


class TokenCount(Tokens):
    """Only the number, as Anthropic's and OpenAI's counting routes give it."""

    def pieces(self) -> Iterator[bytes]:
        yield to_json(self.body(self._checked().count or 0)).encode()

    def body(self, count: int) -> dict[str, Any]:
        return {"input_tokens": count}


def read_tokenize(body: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a body of /tokenize. With messages, it may be a whole body of /v1/chat/completions."""
    flags = {name: body.pop(name, None) for name in _FLAGS}
    prompt = body.get("prompt")
    if (prompt is None) == (body.get("messages") is None):
        raise InvalidRequestError("give either prompt or messages")
    if prompt is None:
        return Tokens(read_chat_completion(body, model, unknown).task, flags)
    if not isinstance(prompt, str):
        raise InvalidRequestError("prompt must be a text")
    _ignore_others(body, ("model", "prompt", "messages", *_FLAGS), unknown)
    return Tokens(_task(model, prompt, body), flags)


def read_detokenize(body: dict[str, Any], model: str, unknown: UnknownKeys) -> Answer:
    """Read a body of /detokenize."""
    _ignore_others(body, ("model", "tokens"), unknown)
    tokens: Any = body.get("tokens")
    if not is_ids(tokens):
        raise InvalidRequestError("tokens must be a list of token ids")
    return Tokens(_task(model, tokens, body))


def _task(model: str, prompt: str | list[int], body: dict[str, Any]) -> Task:
    prompts, keys = [prompt_input(prompt)], frozenset(body)
    return build_task(model, prompts, {}, stream=False, with_usage=False, keys=keys)


def _ignore_others(body: dict[str, Any], known: tuple[str, ...], unknown: UnknownKeys) -> None:
    check_key_count("The body", body)
    for key in body.keys() - known:
        unknown.ignore(key, known)
