"""The scheduler's part in a beam search: the beams' blocks, and their spans."""

from collections.abc import Callable, Mapping

from genloop.engine.block_cache import BlockCache
from genloop.engine.schedule import Copy, Schedule, Sequence, Span


def fork(leader: Sequence, parents: Mapping[int, int], cache: BlockCache) -> None:
    """Make each beam a copy of its parent, both given by index. The other beams become idle.

    A parent must be its own parent too. Commit each beam's new token next.
    """
    for index, beam in enumerate(leader.beams):
        beam.is_idle = index not in parents
        if parents.get(index) == index:
            continue
        cache.give_back(beam.blocks)
        beam.blocks, beam.computed, beam.pending = [], 0, 0
        if index in parents:
            parent = leader.beams[parents[index]]
            full, rest = divmod(parent.computed, cache.block_size)
            beam.blocks = cache.share(parent.blocks[:full])
            beam.forked_block = parent.blocks[full] if rest else None
            beam.tokens = parent.tokens.copy()
            beam.computed, beam.pending = parent.computed, parent.pending


def grow(
    leader: Sequence, schedule: Schedule, cache: BlockCache, free_a_block: Callable[[], bool]
) -> bool:
    """Give each beam a block for its next token. Returns False if the search was preempted."""
    block_size = cache.block_size
    for beam in leader.beams:
        if not beam.is_idle and len(beam.tokens) > len(beam.blocks) * block_size:
            if not free_a_block():
                return False
            beam.blocks.append(cache.take_one())
    for beam in leader.beams:
        if beam.forked_block is not None:
            copy = Copy(beam.forked_block, beam.blocks[-1], beam.computed % block_size)
            schedule.copies.append(copy)
            beam.forked_block = None
    return True


def add_spans(leader: Sequence, schedule: Schedule, budget: int, prompts: list[Sequence]) -> int:
    """Give spans to the beams that await no result. Returns how much of the budget they use."""
    used = 0
    for beam in leader.beams:
        start, tokens = beam.computed, len(beam.tokens) - beam.computed
        if beam.is_idle or beam.pending:
            continue
        if tokens > 1 or not start:  # It is a prompt, or is computed again after a preemption.
            if used == budget:
                continue
            tokens = min(tokens, budget - used)
            used += tokens
            prompts.append(beam)
        logits = int(start + tokens == len(beam.tokens))
        schedule.beams[len(schedule.spans)] = leader
        schedule.spans.append(Span(beam, start, tokens, logits))
        beam.computed += tokens
        beam.pending += logits
    return used
