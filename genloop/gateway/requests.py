"""What to ask of the model, whichever route a request came by."""

import json
from dataclasses import dataclass
from typing import Any

from genloop.client.question import Inputs, Question
from genloop.dialects import options
from genloop.dialects.structure import from_response_format
from genloop.gateway.scores import check_known_size
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.processors import check_extra_args
from genloop.protocol.request import MAX_N, UNLIMITED, Options

_MAX_OPTION_CHARACTERS = 1 << 20
_LIST_OPTIONS = ("stop", "stop_token_ids", "bad_words", "logit_bias")


@dataclass(frozen=True, kw_only=True)
class Task:
    """A request that has been checked, and is ready to be sent to the model."""

    model: str
    questions: list[Question]
    """One for each prompt."""
    n: int
    stop: tuple[str, ...]
    keys: frozenset[str]
    """The keys of the body, so that an error can name the one at fault."""
    prompt_logprobs: int | None = None
    """As the client has asked, for the answer's field of that name."""
    echoed_logprobs: int | None = None
    """The option `logprobs`, if it covers the echoed prompt too."""

    def choose_adapter(self, name: str) -> None:
        """For a request whose `model` names a LoRA adapter."""
        given = json.loads(self.questions[0].inputs["sampling_parameters"][0])
        if given.get("lora_name") not in (None, "", name):
            raise InvalidRequestError("lora_name must not name another adapter than model does")
        parameters = json.dumps(given | {"lora_name": name})
        for question in self.questions:
            question.inputs["sampling_parameters"] = [parameters]


def build_task(
    model: str,
    prompts: list[Inputs],
    given: dict[str, Any],
    *,
    stream: bool,
    with_usage: bool,
    keys: frozenset[str],
    echo: bool = False,
) -> Task:
    """Check the options in `given`, and make a question of each prompt.

    With `echo`, the model begins each choice with its prompt.
    """
    checked = check_options(given)
    check_choices(len(prompts) * checked.n)
    if stream and checked.prompt_logprobs is not None:
        raise InvalidRequestError("prompt_logprobs cannot go with stream, whose events lack it")
    echoed_logprobs = checked.logprobs if echo else None
    tops = [top for top in (checked.prompt_logprobs, echoed_logprobs) if top is not None]
    if echo:
        # A model that rewrites prompts refuses to score them, and so never echoes what it adds.
        tops.append(0)
    if tops:
        given["prompt_logprobs"] = max(tops)
        check_known_size(prompts, checked.n, max(tops))
    # Logprobs can run to many megabytes. Streamed from the model, they are handled in small parts.
    streaming = stream or checked.logprobs is not None or bool(tops)
    with_counts = with_usage or not stream
    question = Question({}, given, streaming, with_ids=False, with_counts=with_counts, echo=echo)
    # The model would refuse them too, but only after a copy had been sent for each prompt.
    size = len(question.inputs["sampling_parameters"][0])
    if size > _MAX_OPTION_CHARACTERS:
        raise InvalidRequestError(
            f"the options have {size} characters as JSON; the limit is {_MAX_OPTION_CHARACTERS}"
        )
    return Task(
        model=model,
        questions=[question.with_prompt(prompt) for prompt in prompts],
        n=checked.n,
        stop=checked.stop,
        keys=keys,
        prompt_logprobs=checked.prompt_logprobs,
        echoed_logprobs=echoed_logprobs,
    )


def check_options(given: dict[str, Any]) -> Options:
    """Checks the options, and rewrites `given` as the model takes them."""
    if "max_completion_tokens" in given:
        limit = options.convert("max_completion_tokens", given.pop("max_completion_tokens"), int)
        given["max_tokens"] = limit
    if "vllm_xargs" in given:
        given["extra_args"] = check_extra_args("vllm_xargs", given.pop("vllm_xargs"))
    structure = from_response_format(given.pop("response_format", {"type": "text"}))
    if structure:
        if "structured_outputs" in given:
            raise InvalidRequestError("response_format cannot go with structured_outputs")
        given["structured_outputs"] = structure
    # Only the model knows its default for max_tokens, so it checks min_tokens against that.
    checked = options.parse_options({"max_tokens": UNLIMITED} | given)
    # The model parses the options again for each prompt, so it gets them without their padding:
    # a list may hold thousands of empty strings, which do not count toward its limit.
    for name in _LIST_OPTIONS:
        if name in given:
            given[name] = getattr(checked, name)
    return checked


def check_choices(count: int) -> None:
    if count > MAX_N:
        raise InvalidRequestError(f"prompt and n make {count} choices; the limit is {MAX_N}")
