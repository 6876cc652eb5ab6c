"""The cache of a model that takes a past, and the batches that are gathered from it."""

import numpy as np
import pytest

from genloop.device.arrays import to_host
from genloop.device.choice import open_device
from genloop.protocol.limits import Capacity
from genloop.worker.runners.columns import Move
from genloop.worker.runners.past_cache import PastCache

SLOTS, CONTEXT = 6, 20


@pytest.fixture(params=[3, 8], ids=["unaligned", "aligned"])
def filled(request, device):
    """A full cache, and its values on the host."""
    own = open_device(0 if device == "cuda" else None)
    cache = PastCache(own, Capacity(CONTEXT, SLOTS, SLOTS, CONTEXT, CONTEXT, 0))
    values = np.random.default_rng(0).uniform(1, 2, (SLOTS, 2, CONTEXT, request.param))
    values = values.astype(np.float16)
    cache.store({"past": own.adopt(values)}, [Move(s, 0, s, 0, CONTEXT) for s in range(SLOTS)])
    return cache, values


@pytest.mark.parametrize("names_its_rows", [False, True])
def test_a_batch_holds_nothing_of_those_before_it(filled, names_its_rows):
    cache, values = filled
    chance = np.random.default_rng(1)
    lengths = [1, 4, 7, 11, 12, 12]
    for _ in range(200):
        slots = chance.integers(SLOTS, size=chance.integers(1, 8)).tolist()
        width = int(chance.choice([12, 12, 12, 16]))
        moves = [Move(s, 0, row, width - lengths[s], lengths[s]) for row, s in enumerate(slots)]
        expected = np.zeros((len(slots), 2, width, values.shape[3]), np.float16)
        for row, slot in enumerate(slots):
            expected[row, :, -lengths[slot] :] = values[slot, :, : lengths[slot]]
        past = cache.gather(moves, width, slots if names_its_rows else ())
        np.testing.assert_array_equal(to_host(past["past"]), expected)


def test_one_whole_row_is_gathered(filled):
    cache, values = filled
    past = cache.gather([Move(4, 0, 0, 0, CONTEXT)], CONTEXT)
    np.testing.assert_array_equal(to_host(past["past"]), values[4:5])


@pytest.mark.gpu
def test_a_shape_keeps_its_address_while_larger_ones_come(cuda):
    cache = PastCache(cuda, Capacity(CONTEXT, SLOTS, SLOTS, CONTEXT, CONTEXT, 0))
    cache.store({"past": cuda.zeros((1, 2, 4, 8), np.float16)}, [Move(0, 0, 0, 0, 4)])

    def address(rows):
        moves = [Move(0, 0, row, 0, 4) for row in range(rows)]
        return cache.gather(moves, CONTEXT)["past"].data.ptr

    first = [address(rows) for rows in range(1, SLOTS)]
    assert [address(rows) for rows in range(1, SLOTS)] == first
