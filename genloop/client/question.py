"""A call's arguments as input tensors, and the responses as chunks."""

import copy
import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypedDict

import msgspec
import numpy as np

from genloop.client.protobuf import output_values
from genloop.client.results import Chunk, Completion
from genloop.dialects.options import parse_options
from genloop.dialects.outputs import MID_STREAM
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.request import EarlyStopping, FinishReason, Logprob
from genloop.protocol.tensor import Signature

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Inputs = dict[str, Any]
"""Each input's values, as a list or an array."""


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
    prompt_logprobs: int | None
    logit_bias: Mapping[int, float]
    bad_words: str | Sequence[str]
    structured_outputs: Mapping[str, Any] | None
    extra_args: Mapping[str, Any] | None
    lora_name: str | None
    cache_salt: str | None
    num_beams: int
    length_penalty: float
    early_stopping: EarlyStopping
    no_repeat_ngram_size: int
    schema: Mapping[str, Any] | type | None


class _Score(msgspec.Struct):
    """A token's entry in the model's `logprobs` output."""

    logprob: float
    rank: int
    decoded_token: str
    bytes: list[int] | None = None
    """Only for a token that is not whole UTF-8 text. Older models never send it."""


_decode_scores = msgspec.json.Decoder(list[dict[int, _Score] | None]).decode
_MID_STREAM = MID_STREAM.encode()
_INT32_MAX = 2**31 - 1
_SHAPING = ("n", "logprobs", "prompt_logprobs")


class Question:
    """The tensors of one request, and the reader of its responses."""

    def __init__(
        self,
        prompt: Inputs,
        options: Mapping[str, object],
        streaming: bool,
        with_ids: bool,
        with_counts: bool = True,
        echo: bool = False,
    ) -> None:
        """Without `with_counts`, the chunks' numbers of tokens may be left at 0.

        With `echo` the text begins with the prompt, and `prompt_logprobs` begins with the prompt's
        first token, of rank 0, in place of None.
        """
        parameters = _as_json(_with_schema(options), "an option")
        try:
            shape = parse_options({name: options.get(name) for name in _SHAPING})
        except InvalidRequestError:
            shape = parse_options({})  # The server will refuse it.
        self.n = shape.n
        self._top = shape.logprobs
        self.prompt_top = shape.prompt_logprobs
        self._echo = echo
        self._ended: set[int] = set()
        self._with_ids = with_ids
        self._with_counts = with_counts
        self.inputs: Inputs = {
            **prompt,
            "sampling_parameters": [parameters],
            "stream": [streaming],
            "exclude_input_in_output": [not echo],
        }

    @property
    def outputs(self) -> list[str]:
        """The outputs to ask for. They are few, since each costs the model time in every chunk."""
        asked = {
            "text_output": True,
            "finish_reason": True,
            "num_input_tokens": self._with_counts and not self.inputs.get("input_ids"),
            "num_output_tokens": self.n > 1 or (self._with_counts and not self._with_ids),
            "token_ids": self._with_ids,
            "logprobs": self._top is not None,
            "prompt_logprobs": self.prompt_top is not None,
            "first_prompt_token": self.prompt_top is not None and self._echo,
            "num_cached_tokens": self._with_counts,
        }
        return [name for name in asked if asked[name]]

    def check_model(self, name: str, inputs: Signature, outputs: Signature) -> None:
        """Refuse a model that lacks a tensor which this request cannot do without."""
        if self.prompt_top is not None and "prompt_logprobs" not in outputs:
            raise InvalidRequestError(
                "prompt_logprobs (and echo of ids or logprobs) need an output that "
                f"{name} lacks, since an older genloop exported it; export it again"
            )

    def take_inputs(self) -> Inputs:
        """The inputs, for the one request that is made of them."""
        return self.inputs

    def with_prompt(self, prompt: Inputs) -> Self:
        """A new request with the same options, which are not encoded again."""
        other = copy.copy(self)
        other.inputs = self.inputs | prompt
        other._ended = set()
        return other

    @property
    def is_answered(self) -> bool:
        return len(self._ended) == self.n

    def chunks(self, response: Any) -> list[Chunk]:
        """A chunk for each sequence of which the response has news."""
        got = output_values(response)
        ids = got.get("token_ids", ())
        indices = got.get("sequence_index") or range(self.n)
        reasons = got["finish_reason"]
        prompt_lengths = got.get("num_input_tokens") or [len(self.inputs.get("input_ids", ()))]
        is_counted = "num_output_tokens" in got or self._with_ids
        chunks = []
        end = 0
        for column, count in enumerate(got.get("num_output_tokens") or [len(ids)]):
            end += count
            index = indices[column]
            is_last = reasons[column] != _MID_STREAM
            scores = None if self.prompt_top is None else self._prompt_logprobs(got, column)
            has_news = count or is_last or scores or not is_counted or "transcript" in got
            if not has_news or index in self._ended:
                continue
            cached_tokens = None
            if is_last:
                self._ended.add(index)
                if "num_cached_tokens" in got:
                    cached_tokens = got["num_cached_tokens"][column]
            chunk = Chunk(
                text=got["text_output"][column].decode(),
                token_ids=list(ids[end - count : end]),
                num_input_tokens=prompt_lengths[0],
                num_output_tokens=count,
                finish_reason=FinishReason(reasons[column].decode()) if is_last else None,
                index=index,
                logprobs=self._logprobs(got["logprobs"][column]) if "logprobs" in got else None,
                prompt_logprobs=scores,
                num_cached_tokens=cached_tokens,
            )
            chunks.append(chunk)
        return chunks

    def _logprobs(self, text: bytes) -> list[Logprob]:
        return [_chosen(position, self._top) for position in _decode_scores(text) if position]

    def _prompt_logprobs(self, got: Mapping[str, Any], column: int) -> list[Logprob | None]:
        positions = _decode_scores(got["prompt_logprobs"][column])
        if self._echo:
            first = _decode_scores(got["first_prompt_token"][column])
            positions[: len(first)] = first
        return [_chosen(position, self.prompt_top) if position else None for position in positions]


def _chosen(position: dict[int, _Score], top: int | None) -> Logprob:
    """A position's own token, which is its first key, with the `top` likeliest."""
    entries = [_logprob(token, score) for token, score in position.items()]
    likeliest = sorted(entries, key=operator.attrgetter("rank"))[:top]
    return replace(entries[0], top=tuple(likeliest))


def _logprob(token: int, score: _Score) -> Logprob:
    data = None if score.bytes is None else bytes(score.bytes)
    return Logprob(token, score.decoded_token, score.logprob, score.rank, bytes=data)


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
            prompt_logprobs=chunk.prompt_logprobs,
            num_cached_tokens=chunk.num_cached_tokens,
            reasoning_content=chunk.reasoning_content,
            tool_calls=chunk.tool_calls,
            language=chunk.language,
            segments=chunk.segments,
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
        ids = list(map(operator.index, prompt))
    except (TypeError, UnicodeError) as error:
        raise InvalidRequestError(f"the prompt must be text or token ids: {error}") from None
    largest = max(min(ids, default=0), max(ids, default=0), key=abs)
    if abs(largest) > _INT32_MAX:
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
        """Called for the values that JSON does not know."""
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        if isinstance(item, set | frozenset | range):
            return list(item)
        raise InvalidRequestError(f"{what} cannot be a {type(item).__name__}")

    try:
        try:
            return json.dumps(value, default=plain, check_circular=False)
        except TypeError:
            # Some key is of a type that JSON refuses, such as a NumPy id in `logit_bias`.
            return json.dumps(_with_text_keys(value), default=plain, check_circular=False)
    except RecursionError:
        raise InvalidRequestError(f"{what} is nested too deeply") from None


def _with_text_keys(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_text_keys(item) for item in value]
    return value
