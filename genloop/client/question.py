"""A call's arguments as input tensors, and the responses as chunks."""

import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from tritonclient.grpc import InferResult

from genloop.client.results import Chunk, Completion
from genloop.errors import InvalidRequestError
from genloop.request import FinishReason, Logprob
from genloop.wire.options import parse_options
from genloop.wire.outputs import MID_STREAM

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Inputs = dict[str, list[Any]]


class SamplingOptions(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`. docs/reference.md describes them."""

    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    n: int
    logprobs: int | None
    logit_bias: Mapping[int, float]
    bad_words: str | Sequence[str]
    structured_outputs: Mapping[str, Any] | None
    schema: Mapping[str, Any] | type | None


class Question:
    def __init__(
        self, prompt: Inputs, options: Mapping[str, object], streaming: bool, with_ids: bool
    ) -> None:
        parameters = _as_json(_with_schema(options), "an option")
        try:
            shape = parse_options({name: options.get(name) for name in ("n", "logprobs")})
        except InvalidRequestError:
            shape = parse_options({})  # The server will refuse it.
        self.n = shape.n
        self._top = shape.logprobs
        self._ended: set[int] = set()
        asked = {
            "finish_reason": True,
            "num_input_tokens": True,
            "num_output_tokens": self.n > 1 or not with_ids,
            "token_ids": with_ids,
            "logprobs": shape.logprobs is not None,
        }
        self.outputs = ["text_output", *(name for name in asked if asked[name])]
        self.inputs: Inputs = {
            **prompt,
            "sampling_parameters": [parameters],
            "stream": [streaming],
            "exclude_input_in_output": [True],
            **{f"return_{name}": [True] for name in self.outputs[1:]},
        }

    @property
    def is_answered(self) -> bool:
        return len(self._ended) == self.n

    def chunks(self, response: Any) -> Iterator[Chunk]:
        result = InferResult(response)
        got = {o.name: result.as_numpy(o.name).ravel().tolist() for o in response.outputs}
        ids = got.get("token_ids", [])
        indices = got.get("sequence_index", range(self.n))
        for column, count in enumerate(got.get("num_output_tokens", [len(ids)])):
            index, reason = indices[column], got["finish_reason"][column].decode()
            own, ids = ids[:count], ids[count:]
            if index in self._ended or not (count or reason != MID_STREAM):
                continue
            if reason != MID_STREAM:
                self._ended.add(index)
            yield Chunk(
                text=got["text_output"][column].decode(),
                token_ids=own,
                num_input_tokens=got["num_input_tokens"][0],
                num_output_tokens=count,
                finish_reason=None if reason == MID_STREAM else FinishReason(reason),
                index=index,
                logprobs=self._logprobs(got["logprobs"][column]) if "logprobs" in got else None,
            )

    def _logprobs(self, text: bytes) -> list[Logprob]:
        tokens = []
        for position in json.loads(text):
            entries = [
                Logprob(int(token), entry["decoded_token"], entry["logprob"], entry["rank"])
                for token, entry in position.items()
            ]
            top = sorted(entries, key=lambda entry: entry.rank)[: self._top]
            tokens.append(replace(entries[0], top=tuple(top)))
        return tokens


def completion(chunks: list[Chunk]) -> Completion:
    """The result of a request that was not streamed, which has a chunk a sequence."""
    first, *others = (
        Completion(
            text=chunk.text,
            token_ids=chunk.token_ids,
            num_input_tokens=chunk.num_input_tokens,
            num_output_tokens=chunk.num_output_tokens,
            finish_reason=FinishReason(str(chunk.finish_reason)),
            logprobs=chunk.logprobs,
        )
        for chunk in sorted(chunks, key=lambda chunk: chunk.index)
    )
    return replace(first, alternatives=tuple(others))


def prompt_input(prompt: Prompt) -> Inputs:
    try:
        if isinstance(prompt, str):
            return {"text_input": [prompt.encode()]}
        if isinstance(prompt, bytes | bytearray):
            raise TypeError("bytes must be decoded first")
        ids = [operator.index(token) for token in prompt]
    except (TypeError, UnicodeError) as error:
        raise InvalidRequestError(f"the prompt must be text or token ids: {error}") from None
    if (largest := max(ids, key=abs, default=0)).bit_length() > 31:
        raise InvalidRequestError(f"input_ids holds the token id {largest}, which is not an INT32")
    return {"input_ids": ids}


def chat_input(messages: Messages, variables: Mapping[str, Any] | None) -> Inputs:
    inputs = {"messages": [_as_json(messages, "a message")]}
    if variables:
        inputs["chat_template_kwargs"] = [_as_json(variables, "chat_template_kwargs")]
    return inputs


def _with_schema(options: Mapping[str, object]) -> Mapping[str, object]:
    """`schema` is the clients' own short form of `structured_outputs`."""
    rest = dict(options)
    if (schema := rest.pop("schema", None)) is None:
        return rest
    if rest.get("structured_outputs"):
        raise InvalidRequestError("schema cannot go with structured_outputs")
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
        # Pydantic would drop the fields that a model makes up, after they had been paid for.
        for each in (schema, *schema.get("$defs", {}).values()):
            if "properties" in each:
                each.setdefault("additionalProperties", False)
    if not isinstance(schema, Mapping | str):
        raise InvalidRequestError(
            f"schema must be a JSON Schema or a Pydantic model, not {schema!r}"
        )
    return rest | {"structured_outputs": {"json": schema}}


def _as_json(value: object, what: str) -> str:
    def plain(item: object) -> object:
        if isinstance(item, Mapping):
            return {str(key): plain(inner) for key, inner in item.items()}
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        if isinstance(item, list | tuple | set | frozenset | range):
            return [*map(plain, item)]
        if item is None or isinstance(item, str | int | float):
            return item
        raise InvalidRequestError(f"{what} cannot be a {type(item).__name__}")

    try:
        return json.dumps(plain(value))
    except RecursionError:
        raise InvalidRequestError(f"{what} is nested too deeply") from None
