"""A query stays right, however its key changes after the rows were ordered by it."""

import numpy as np
import pytest
from support.devices import EACH_WIDTH, GPUS, eager_store
from support.links import LINKS, Links, Nodes, assert_holds, fill, random_keys

from relalg import kernel


@kernel
def relink(link):
    link.key = link.spare


def load(store, rng, keys, spares):
    store[Links.key] = keys = random_keys(rng)
    return keys, spares


def write(store, rng, keys, spares):
    mask = rng.random(LINKS) < 0.3
    relink(store.all(Links).where(mask))
    return np.where(mask, spares, keys), spares


def swap(store, rng, keys, spares):
    store.swap(Links.spare, Links.key)
    return spares, keys


def copy(store, rng, keys, spares):
    store.copy(Links.spare, Links.key)
    store[Links.spare] = fresh = random_keys(rng)
    return spares, fresh


def pin_nodes(store, rng, keys, spares):
    with store.borrow(Nodes.weight, order="storage"):
        return keys, spares


def pin_links(store, rng, keys, spares):
    with store.borrow(Links.spare, order="storage"):
        return keys, spares


CHANGES = [load, write, swap, copy, pin_nodes, pin_links]


@pytest.mark.sampled
@pytest.mark.parametrize("first", CHANGES)
@pytest.mark.devices(*EACH_WIDTH, *GPUS)
def test_a_query_follows_its_key(first, device):
    rng = np.random.default_rng(list(device.encode()))
    for second in CHANGES:
        store = eager_store(device, synchronous=False)
        state = fill(store, rng)
        assert_holds(store, *state)
        for change in (first, second, first):
            state = change(store, rng, *state)
            assert_holds(store, *state)
