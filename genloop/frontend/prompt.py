"""Turns a request's texts into token ids, and checks them against the model."""

from collections.abc import Collection
from typing import NamedTuple

from genloop.frontend.recording import Window
from genloop.frontend.rules import decoder_prompt, token_rules
from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.limits import RECURRENT_LIMIT, Capacity
from genloop.protocol.request import Audio, Chat, Options, Request, Structure
from genloop.protocol.sampling import TokenRules
from genloop.text.replies.grammar import reply_structure
from genloop.text.replies.plan import ReplyPlan
from genloop.text.replies.planner import ReplyPlanner
from genloop.text.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer

_MAX_BAD_TOKENS = 16384


class Prompt(NamedTuple):
    """The parts of a request that need the tokenizer, as token ids."""

    ids: list[int]
    min_length: int
    max_length: int
    """The most tokens in the prompt and the output together."""
    end_ids: tuple[int, ...]
    bad_sequences: tuple[tuple[int, ...], ...]
    structure: Structure | None
    """The request's own, or one for a chat's whole reply."""
    reply: ReplyPlan | None
    rules: TokenRules | None
    encoder_ids: list[int] | None
    """With an encoder, these or the features are its input, and `ids` only start the decoder."""
    features: bytes


def prepare(
    request: Request,
    tokenizer: Tokenizer,
    planner: ReplyPlanner,
    capacity: Capacity,
    window: Window | None = None,
) -> Prompt:
    """A request with audio is prepared once for each `window` of its recording."""
    options = request.options
    _check_ids("stop_token_ids", options.stop_token_ids, capacity)
    _check_ids("logit_bias", options.logit_bias, capacity)
    _check_ids("end_id", request.end_ids or (), capacity)
    if (options.prompt_logprobs or 0) > capacity.vocabulary:
        raise InvalidRequestError(f"prompt_logprobs exceeds the {capacity.vocabulary} token ids")
    prompt = request.prompt
    structure = options.structured_outputs
    reply = None
    _check_encoder(request, tokenizer, capacity)
    if isinstance(prompt, Audio):
        assert window
        ids = window.ids
    elif isinstance(prompt, Chat):
        text = planner.render(prompt)
        ids = _prompt_ids("messages", text, tokenizer, capacity)
        reply = planner.plan(prompt, text, structure)
        structure = _reply_structure(reply, options) if reply else structure
    else:
        field = "text_input" if isinstance(prompt, str) else "input_ids"
        ids = _prompt_ids(field, prompt, tokenizer, capacity)
    encoder_ids = None
    if tokenizer.seq2seq and not window:
        encoder_ids, ids = ids, decoder_prompt(tokenizer.seq2seq, structure)
    text_start = len(ids) + len(window.blanks if window else ())
    max_length = min(text_start + options.max_tokens, capacity.max_context)
    if options.num_beams > 1:
        max_length = min(max_length, _room_for_beams(request, structure, text_start, capacity))
    rules = token_rules(options, tokenizer.seq2seq, structure, window, text_start, max_length)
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
    bad_sequences += tokenizer.seq2seq.bad_sequences if tokenizer.seq2seq else ()
    features = window.features if window else b""
    # An end id that is forced in the last place must not be banned there.
    latest_end = max_length - bool(rules and max_length - 1 in rules.forced)
    return Prompt(
        ids=ids,
        min_length=min(text_start + options.min_tokens, latest_end),
        max_length=max_length,
        end_ids=end_ids,
        bad_sequences=bad_sequences,
        structure=structure,
        reply=reply,
        rules=rules,
        encoder_ids=encoder_ids,
        features=features,
    )


def _check_encoder(request: Request, tokenizer: Tokenizer, capacity: Capacity) -> None:
    if capacity.audio_features and not (isinstance(request.prompt, Audio) or request.is_probe):
        raise InvalidRequestError("this is a speech model, and the request has no audio")
    if tokenizer.seq2seq and request.options.prompt_logprobs is not None:
        raise InvalidRequestError("prompt_logprobs cannot be had for the input of an encoder")


def _room_for_beams(
    request: Request, structure: Structure | None, prompt_length: int, capacity: Capacity
) -> int:
    """How long the beams may grow. After a preemption they share no blocks, and must still fit."""
    beams = request.options.num_beams
    room = capacity.blocks // beams * capacity.block_size
    for is_refused, why in (
        (capacity.is_recurrent, RECURRENT_LIMIT),
        (structure is not None, "a forced call or a strict tool needs a grammar"),
        (request.return_logits, "the request asks for logits"),
        (
            beams > capacity.max_streams,
            f"each takes one of the {capacity.max_streams} max_streams, which can be raised",
        ),
        (room <= prompt_length, "the cache cannot hold this prompt for each of them"),
    ):
        if is_refused:
            raise InvalidRequestError(f"num_beams cannot be {beams}, because {why}")
    return room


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
    max_ids = capacity.encoder_tokens or capacity.max_context - 1
    limit = f"the limit is {max_ids} tokens"
    if not capacity.encoder_tokens:
        limit += f", to leave one of max_context {capacity.max_context} for the output"
    if isinstance(given, str) and len(given) > max_ids * MAX_CHARACTERS_PER_TOKEN:
        raise InvalidRequestError(f"{field} has {len(given)} characters; {limit}")
    # A chat template writes a decoder's special tokens itself.
    adds_special = field != "messages" or capacity.has_encoder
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
