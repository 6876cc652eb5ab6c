"""The `logprobs` of /v1/completions, which with `echo` begin with those of the prompt."""

from dataclasses import replace
from typing import Any

from genloop.client import Chunk
from genloop.gateway.offsets import TextOffsets
from genloop.gateway.requests import Task
from genloop.protocol.request import Logprob


class TextLogprobs:
    """Turns the chunks of one choice into the next items of its four lists."""

    def __init__(self, task: Task) -> None:
        self._offsets = TextOffsets(task.stop)
        self._echoed_top = task.echoed_logprobs

    def read(self, chunk: Chunk) -> dict[str, list[Any]]:
        tokens = chunk.logprobs or []
        if self._echoed_top is not None and chunk.prompt_logprobs:
            # The model gives more of the likeliest tokens if `prompt_logprobs` asks for more.
            scores = filter(None, chunk.prompt_logprobs)
            tokens = [replace(each, top=each.top[: self._echoed_top]) for each in scores] + tokens
        placed = self._offsets.place(chunk.text, tokens, chunk.finish_reason is not None)
        # The prompt's first token has no rank, since nothing comes before it.
        return {
            "tokens": [token.text for token, _ in placed],
            "token_logprobs": [token.logprob if token.rank else None for token, _ in placed],
            "top_logprobs": [self._likeliest(token) if token.rank else None for token, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }

    def _likeliest(self, token: Logprob) -> dict[str, float]:
        if self._echoed_top is None:
            return {each.text: each.logprob for each in (*token.top, token)}
        # Parts of different characters have the same text. The likelier one is kept, because a
        # harness takes the largest value here to tell whether the token was the greedy choice.
        by_text: dict[str, float] = {}
        for each in (*token.top, token):
            by_text.setdefault(each.text, each.logprob)
        return by_text
