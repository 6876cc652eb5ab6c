"""Answers the requests that ask for a prompt's tokens, or for the text of tokens."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from genloop.protocol.errors import InvalidRequestError, OverloadedError
from genloop.protocol.limits import Capacity
from genloop.protocol.request import Chat, Tokenize
from genloop.text.replies.planner import ReplyPlanner
from genloop.text.tokenizer import Tokenizer

MAX_WAITING = 128
MAX_TOKENS = 1 << 20


def tokenize(
    request: Tokenize, tokenizer: Tokenizer, planner: ReplyPlanner, capacity: Capacity
) -> str:
    """The JSON with which vLLM answers /tokenize, or for token ids /detokenize."""
    prompt = request.prompt
    if isinstance(prompt, list):
        _check_ids(prompt, tokenizer, capacity)
        return msgspec.json.encode({"prompt": tokenizer.decode(prompt)}).decode()
    text = planner.render(prompt) if isinstance(prompt, Chat) else prompt
    ids = tokenizer.encode(text, request.add_special_tokens)
    if len(ids) > MAX_TOKENS:
        raise InvalidRequestError(f"the prompt has {len(ids)} tokens; the limit is {MAX_TOKENS}")
    answer = {
        "count": len(ids),
        "max_model_len": capacity.max_context,
        "tokens": ids,
        "token_strs": [*map(tokenizer.piece_of, ids)] if request.return_token_strs else None,
    }
    return msgspec.json.encode(answer).decode()


def _check_ids(ids: list[int], tokenizer: Tokenizer, capacity: Capacity) -> None:
    """A model may pad its vocabulary, and a tokenizer may add tokens that the model lacks."""
    for token in (min(ids, default=0), max(ids, default=0)):
        if token < 0 or (token >= capacity.vocabulary and tokenizer.piece_of(token) is None):
            raise InvalidRequestError(f"tokens holds the id {token}, which this model lacks")


class TokenizingQueue:
    """Runs these requests one at a time on a thread, since a long text takes seconds."""

    def __init__(self) -> None:
        self._places = threading.BoundedSemaphore(MAX_WAITING)
        self._thread = ThreadPoolExecutor(1, "genloop-tokenize")

    def submit(self, job: Callable[[], None]) -> None:
        if not self._places.acquire(blocking=False):
            raise OverloadedError(f"{MAX_WAITING} texts wait to be tokenized; try again later")
        self._thread.submit(job).add_done_callback(lambda _: self._places.release())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
