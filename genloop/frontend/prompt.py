"""Turns a request's texts into token ids, and checks them against the model."""

from collections.abc import Collection
from typing import NamedTuple

from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.limits import Capacity
from genloop.protocol.request import Chat, Options, Request, Structure
from genloop.text.replies.grammar import reply_structure
from genloop.text.replies.plan import ReplyPlan
from genloop.text.replies.planner import ReplyPlanner
from genloop.text.tokenizer import Tokenizer

# No vocabulary averages nearly this many characters a token. A text that would need to do so cannot
# fit the context, so it is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_BAD_TOKENS = 16384


class Prompt(NamedTuple):
    """The parts of a request that need the tokenizer, as token ids."""

    ids: list[int]
    max_length: int
    """The most tokens in the prompt and the output together."""
    end_ids: tuple[int, ...]
    bad_sequences: tuple[tuple[int, ...], ...]
    structure: Structure | None
    """The request's own, or one for a chat's whole reply."""
    reply: ReplyPlan | None


def prepare(
    request: Request, tokenizer: Tokenizer, planner: ReplyPlanner, capacity: Capacity
) -> Prompt:
    options = request.options
    _check_ids("stop_token_ids", options.stop_token_ids, capacity)
    _check_ids("logit_bias", options.logit_bias, capacity)
    _check_ids("end_id", request.end_ids or (), capacity)
    if (options.prompt_logprobs or 0) > capacity.vocabulary:
        raise InvalidRequestError(f"prompt_logprobs exceeds the {capacity.vocabulary} token ids")
    prompt = request.prompt
    structure = options.structured_outputs
    reply = None
    if isinstance(prompt, Chat):
        text = planner.render(prompt)
        ids = _prompt_ids("messages", text, tokenizer, capacity)
        reply = planner.plan(prompt, text, structure)
        structure = _reply_structure(reply, options) if reply else structure
    else:
        field = "text_input" if isinstance(prompt, str) else "input_ids"
        ids = _prompt_ids(field, prompt, tokenizer, capacity)
    max_length = min(len(ids) + options.max_tokens, capacity.max_context)
    eos_ids = tokenizer.end_ids if request.end_ids is None else request.end_ids
    ends = options.stop_token_ids + (() if options.ignore_eos else eos_ids)
    if structure:
        # A finished grammar allows only the tokenizer's end ids, so they must end the output.
        ends += tokenizer.end_ids
    # A tokenizer may have added tokens that the model lacks, and the sampler cannot ban those.
    end_ids = tuple({token for token in ends if token < capacity.vocabulary})
    spellings = tokenizer.spellings(options.bad_words)
    bad_sequences = tuple(ids for ids in spellings if max(ids) < capacity.vocabulary)
    count = sum(map(len, bad_sequences))
    if count > _MAX_BAD_TOKENS:
        raise InvalidRequestError(f"bad_words make {count} tokens; the limit is {_MAX_BAD_TOKENS}")
    return Prompt(ids, max_length, end_ids, bad_sequences, structure, reply)


def _reply_structure(reply: ReplyPlan, options: Options) -> Structure | None:
    if reply.has_grammar and (options.ignore_eos or options.min_tokens):
        raise InvalidRequestError(
            f"{'ignore_eos' if options.ignore_eos else 'min_tokens'} cannot go with a forced call "
            "or a strict tool, whose grammar says where the text ends"
        )
    try:
        return reply_structure(reply)
    except RecursionError:
        raise InvalidRequestError("tools has a schema that is nested too deeply") from None


def _prompt_ids(
    field: str, given: str | list[int], tokenizer: Tokenizer, capacity: Capacity
) -> list[int]:
    max_ids = capacity.max_context - 1
    limit = (
        f"the limit is {max_ids} tokens, to leave one of max_context {max_ids + 1} for the output"
    )
    if isinstance(given, str) and len(given) > max_ids * _MAX_CHARACTERS_PER_TOKEN:
        raise InvalidRequestError(f"{field} has {len(given)} characters; {limit}")
    # A chat template writes its own special tokens.
    adds_special = field != "messages"
    ids = (
        tokenizer.encode(given, add_special_tokens=adds_special)
        if isinstance(given, str)
        else given
    )
    if len(ids) > max_ids:
        raise InvalidRequestError(f"{field} has {len(ids)} tokens; {limit}")
    if not ids:
        if tokenizer.start_id is None:
            raise InvalidRequestError(f"{field} is empty, and this model has no start token")
        return [tokenizer.start_id]
    _check_ids(field, ids, capacity)
    return ids


def _check_ids(field: str, ids: Collection[int], capacity: Capacity) -> None:
    if not ids:
        return
    for token in (min(ids), max(ids)):
        if not 0 <= token < capacity.vocabulary:
            raise InvalidRequestError(
                f"{field} holds the token id {token}; ids run from 0 to {capacity.vocabulary - 1}"
            )
