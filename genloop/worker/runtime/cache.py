"""The memory of a KV cache whose tensors may differ in shape."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from genloop.device.base import Array
from genloop.protocol.manifest import CacheTensor


class CacheMemory:
    """Tensors of one shape are stacked in one array, so that copying a block takes few calls."""

    def __init__(
        self, caches: Iterable[CacheTensor], allocate: Callable[[int, int, int], Array]
    ) -> None:
        """`allocate` makes a stack from its number of tensors, their KV heads and head size."""
        by_shape = defaultdict(list)
        for cache in caches:
            by_shape[cache.kv_heads, cache.head_size].append(cache)
        self.stacks: list[Array] = []
        self.arrays: dict[CacheTensor, Array] = {}
        for shape, members in by_shape.items():
            stack = allocate(len(members), *shape)
            self.stacks.append(stack)
            self.arrays.update(zip(members, stack, strict=True))
