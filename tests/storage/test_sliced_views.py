"""A view that is stored in slices, for a query loop, while its rows are deleted in batches."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import eager_store

from relalg import Field, Int32, Relation, Row, View, emit, kernel, viewdef


class Posts(Relation):
    load: Field[Posts, Int32]


class Wires(Relation):
    ends: Field[Wires, tuple[Row[Posts], Row[Posts]]]
    weight: Field[Wires, Int32]


class Ties(View):
    post: Field[Ties, Row[Posts]]
    wire: Field[Ties, Row[Wires]]


@viewdef
def ties(w: Row[Wires]):
    for end in w.ends:
        tie = emit(Ties)
        tie.post, tie.wire = end, w


@kernel
def weigh(p: Row[Posts]):
    p.load = sum(tie.wire.weight for tie in Ties.post.inverse(p))


@pytest.mark.devices("cpu", "python", "wgpu")
def test_it_is_not_counted_again_in_the_middle_of_a_delete(device):
    store, count = eager_store(device), 64
    posts, wires, _ = store.add(Posts, count), store.add(Wires, count), store.add(Ties)
    weight = np.arange(count)
    ends = np.c_[weight, (weight + 1) % count]
    store[Wires.ends], store[Wires.weight] = ends, weight
    for step in (5, 3, 2):
        weigh(posts), weigh(posts)
        loads = np.bincount(ends.ravel(), weight.repeat(2), count)
        assert store[Posts.load].tolist() == loads.tolist()
        goes = weight % step == 0
        store.delete(wires.where(goes))
        ends, weight = ends[~goes], weight[~goes]
        wanted = sorted((post, wire) for wire, pair in enumerate(ends.tolist()) for post in pair)
        assert list(zip(store[Ties.post], store[Ties.wire], strict=True)) == wanted
