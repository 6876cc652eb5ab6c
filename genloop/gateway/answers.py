"""Chunks as OpenAI's objects."""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from genloop.client import Chunk, Completion
from genloop.gateway.requests import Task
from genloop.request import Logprob

Json = dict[str, Any]


class Answer:
    """One request's answer. Its choices are numbered through each prompt's `n` in turn."""

    def __init__(self, task: Task, model: str) -> None:
        self._task = task
        self._head = {
            "id": f"{'chatcmpl' if task.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens: dict[int, int] = {}
        self._output_tokens = 0
        self._characters: Counter[int] = Counter()

    def whole(self, completions: Iterable[Completion]) -> Json:
        choices = [
            self._choice(prompt, variant, each, "message")
            for prompt, first in enumerate(completions)
            for variant, each in enumerate([first, *first.alternatives])
        ]
        return self._object("chat.completion", choices, usage=self._usage())

    def event(self, prompt: int, chunk: Chunk) -> Json:
        choice, task = self._choice(prompt, chunk.index, chunk, "delta"), self._task
        usage = self._usage() if task.usage_throughout else None
        more = {"usage": usage} if task.usage_at_end or usage else {}
        return self._object("chat.completion.chunk", [choice], **more)

    def last_events(self) -> Iterator[Json]:
        if self._task.usage_at_end:
            yield self._object("chat.completion.chunk", [], usage=self._usage())

    def _object(self, chat_kind: str, choices: list[Json], **more: Any) -> Json:
        kind = chat_kind if self._task.is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, **more}

    def _usage(self) -> Json:
        prompt, output = sum(self._prompt_tokens.values()), self._output_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }

    def _choice(self, prompt: int, variant: int, chunk: Chunk | Completion, chat_key: str) -> Json:
        task, index = self._task, prompt * self._task.n + variant
        is_first = index not in self._characters
        self._characters[index] += 0
        self._prompt_tokens[prompt] = chunk.num_input_tokens
        self._output_tokens += chunk.num_output_tokens
        choice: Json = {"index": index, "finish_reason": chunk.finish_reason, "logprobs": None}
        if task.is_chat:
            choice[chat_key] = {
                **({"role": "assistant"} if is_first else {}),
                "content": chunk.text,
            }
        else:
            choice["text"] = f"{task.prompts[prompt] if task.echo and is_first else ''}{chunk.text}"
        if chunk.logprobs is not None and task.is_chat:
            choice["logprobs"] = {"content": [_chat_entry(token) for token in chunk.logprobs]}
        elif chunk.logprobs is not None:
            choice["logprobs"] = self._text_logprobs(index, chunk.logprobs)
        return choice

    def _text_logprobs(self, index: int, tokens: list[Logprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._characters[index])
            self._characters[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{t.text: t.logprob for t in (*each.top, each)} for each in tokens],
            "text_offset": offsets,
        }


def _chat_entry(chosen: Logprob) -> Json:
    def entry(token: Logprob) -> Json:
        # A token that is part of a character has no text of its own to take bytes from.
        data = None if "\ufffd" in token.text else list(token.text.encode())
        return {"token": token.text, "logprob": token.logprob, "bytes": data}

    return entry(chosen) | {"top_logprobs": [*map(entry, chosen.top)]}
