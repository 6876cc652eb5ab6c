"""Checks a plan that has come through Triton. Any client can send one, and kernels trust it."""

from collections.abc import Collection

from genloop.protocol.errors import InvalidRequestError
from genloop.protocol.limits import Capacity
from genloop.protocol.step import MAX_STEPS, Batch, NewSequence, StepPlan


def check_plan(plan: StepPlan, capacity: Capacity) -> None:
    """Covers what indexes the token table or the logits. The runtime checks the blocks."""
    for sequence in plan.new_sequences:
        _check_sequence(sequence, capacity)
    if capacity.has_encoder:
        _check_encoder_inputs(plan, capacity)
    for fork in plan.forks:
        _check_range("a slot", [fork.parent, fork.slot], capacity.max_streams)
        _check_range("a position", [fork.length], capacity.max_context)
        _check_range("a token id", [fork.token], capacity.vocabulary)
    for draft in plan.drafts:
        _check_range("a slot", [draft.slot], capacity.max_streams)
        _check_range(
            "a draft's end", [draft.start, draft.start + len(draft.tokens)], capacity.max_context
        )
        _check_range("a token id", draft.tokens, capacity.vocabulary)
    for batch in plan.draft_batches:
        _check_batch(batch, [], capacity)
    if plan.batch:
        _check_batch(plan.batch, plan.extra_steps, capacity)


def _check_sequence(sequence: NewSequence, capacity: Capacity) -> None:
    params = sequence.params
    _check_range("a slot", [sequence.slot], capacity.max_streams)
    _check_range("a prompt's length", [len(sequence.tokens)], capacity.max_context)
    for ids in (sequence.tokens, params.end_ids, params.logit_bias, *params.bad_sequences):
        _check_range("a token id", ids, capacity.vocabulary)
    if rules := params.rules:
        for ids in (rules.suppressed, rules.suppressed_first, *rules.forced.values()):
            _check_range("a token id", ids, capacity.vocabulary)


def _check_encoder_inputs(plan: StepPlan, capacity: Capacity) -> None:
    keys = {source.key for source in plan.encoder_inputs}
    if any(sequence.encoder_key not in keys for sequence in plan.new_sequences):
        raise InvalidRequestError("a sequence in the plan has no input for the encoder")
    for source in plan.encoder_inputs:
        _check_range("a token id", source.ids, capacity.vocabulary)
        if capacity.encoder_tokens:
            _check_range("an input's last position", [len(source.ids) - 1], capacity.encoder_tokens)


def _check_batch(batch: Batch, extra_steps: list[int], capacity: Capacity) -> None:
    extra_steps = extra_steps or [0] * len(batch.slots)
    scored = batch.scored or [0] * len(batch.slots)
    columns = (batch.starts, batch.tokens, batch.logits, batch.blocks, extra_steps, scored)
    if not batch.slots or any(len(column) != len(batch.slots) for column in columns):
        raise InvalidRequestError("a batch in the plan is empty, or its columns differ in length")
    _check_range("a slot", batch.slots, capacity.max_streams)
    _check_range("a number of steps", extra_steps, MAX_STEPS)
    ends = [*map(sum, zip(batch.starts, batch.tokens, extra_steps, strict=True))]
    for column in (batch.starts, batch.tokens, batch.logits, ends):
        _check_range("a position", column, capacity.max_context)
    _check_range("a beam's span", [beam.span for beam in batch.beams], len(batch.slots))
    if any(batch.logits[beam.span] != 1 for beam in batch.beams):
        raise InvalidRequestError("a beam in the plan has other than one row of logits")
    if batch.scored:
        for count, tokens, logits in zip(scored, batch.tokens, batch.logits, strict=True):
            _check_range("a number of scored tokens", [count], tokens - logits + 1)


def _check_range(what: str, values: Collection[int], limit: int) -> None:
    if values and not 0 <= min(values) <= max(values) < limit:
        raise InvalidRequestError(f"{what} in the plan is not from 0 to {limit - 1}")
