"""Allocates the KV cache's blocks, and remembers which tokens each holds for prefix caching."""

import bisect
from collections import defaultdict
from typing import NamedTuple

from genloop.engine.pool import Pool
from genloop.engine.schedule import Copy
from genloop.protocol.scope import Scope

SHORTEST_REUSE = 16
"""The shortest partial match that is reused. Fewer tokens are not worth a copy or a wait."""

_Tokens = tuple[int, ...]
_Parent = int | Scope


class Prefix(NamedTuple):
    """The first tokens of a sequence, as far as the cache already holds them."""

    full_blocks: list[int]
    """These can be shared, because nothing writes to a full block again."""
    partial_block: int | None
    """A block that begins with the remaining tokens, if there are any."""
    tokens: int
    """The length of the prefix."""


NO_PREFIX = Prefix([], None, 0)


class BlockCache:
    """Hands out blocks, and finds the ones that already hold a sequence's prefix.

    The blocks form a tree for each scope, in which a block is the child of the one that it
    continues. A block that no sequence uses keeps its tokens until its space is needed. The least
    recently used one is evicted first.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self._ref_counts = [0] * blocks
        self._empty = Pool(blocks)
        self._idle: dict[int, None] = {}
        """The unused blocks that still hold tokens, least recently used first."""
        self._contents: dict[int, tuple[_Parent, _Tokens]] = {}
        """Each cached block's parent and tokens."""
        self._children: defaultdict[_Parent, list[tuple[_Tokens, int]]] = defaultdict(list)
        """Each list is sorted, so the best match for some tokens is next to where they would go."""

    @property
    def free(self) -> int:
        return self._empty.free + len(self._idle)

    def find(self, tokens: list[int], scope: Scope) -> Prefix:
        """Return the longest prefix of `tokens` that can be reused."""
        full_blocks: list[int] = []
        while True:
            start = len(full_blocks) * self.block_size
            wanted = tuple(tokens[start : start + self.block_size])
            children = self._children.get(full_blocks[-1] if full_blocks else scope, [])
            place = bisect.bisect_left(children, (wanted,))
            neighbours = children[max(0, place - 1) : place + 1]
            matches = ((_shared_length(wanted, held), block) for held, block in neighbours)
            length, block = max(matches, default=(0, 0))
            if length == self.block_size:
                full_blocks.append(block)
            elif length >= SHORTEST_REUSE:
                return Prefix(full_blocks, block, start + length)
            else:
                return Prefix(full_blocks, None, start)

    def has_room(self, prefix: Prefix, blocks: int) -> bool:
        """Whether a sequence that starts with `prefix` can have this many blocks in all."""
        shared = sum(self._ref_counts[block] > 0 for block in prefix.full_blocks)
        return blocks - shared <= self.free

    def take(self, prefix: Prefix, count: int) -> tuple[list[int], list[Copy]]:
        """Allocate `count` blocks, which begin with `prefix` once the returned copies are made."""
        blocks = [self._use(block) for block in prefix.full_blocks]
        source = prefix.partial_block
        partial_tokens = prefix.tokens % self.block_size
        if source is not None and self._can_reuse_in_place(source, partial_tokens):
            self._forget(source)
            blocks.append(self._use(source))
        blocks += [self.take_one() for _ in range(count - len(blocks))]
        target = blocks[len(prefix.full_blocks)]
        if source is None or source == target:
            return blocks, []
        return blocks, [Copy(source, target, partial_tokens)]

    def take_one(self) -> int:
        """Allocate an empty block, or else evict the least recently used one."""
        if self._empty.free:
            [block] = self._empty.take(1)
        else:
            block = next(iter(self._idle))
        self._forget(block)
        return self._use(block)

    def share(self, blocks: list[int]) -> list[int]:
        """Give one more sequence these blocks, which must be full."""
        return [*map(self._use, blocks)]

    def remember(self, blocks: list[int], tokens: list[int], scope: Scope) -> None:
        """Record that `blocks` begin with `tokens`, so that later steps can reuse them."""
        for index, start in enumerate(range(0, len(tokens), self.block_size)):
            block = blocks[index]
            length = min(self.block_size, len(tokens) - start)
            if block not in self._contents or len(self._contents[block][1]) < length:
                self._forget(block)
                parent = blocks[index - 1] if index else scope
                held = tuple(tokens[start : start + length])
                self._contents[block] = parent, held
                bisect.insort(self._children[parent], (held, block))

    def give_back(self, blocks: list[int]) -> None:
        # The last block goes first, so that a block is always evicted before its parent.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._contents:
                self._idle[block] = None
            else:
                self._empty.give_back([block])

    def _use(self, block: int) -> int:
        self._idle.pop(block, None)
        self._ref_counts[block] += 1
        return block

    def _can_reuse_in_place(self, block: int, kept: int) -> bool:
        """Whether to write after the block's first `kept` tokens instead of copying them.

        That is done when few cached tokens are overwritten, as is usual for a chat's next turn.
        """
        lost = len(self._contents[block][1]) - kept
        return block in self._idle and lost < SHORTEST_REUSE and not self._children.get(block)

    def _forget(self, block: int) -> None:
        if block in self._contents:
            parent, tokens = self._contents.pop(block)
            siblings = self._children[parent]
            del siblings[bisect.bisect_left(siblings, (tokens, block))]
            if not siblings:
                del self._children[parent]  # Otherwise every salt would leave an entry for good.


def _shared_length(a: _Tokens, b: _Tokens) -> int:
    if a == b:
        return len(a)
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
