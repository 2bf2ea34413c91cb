"""Large values are loaded, read, copied and repacked many slots at a time."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest
from support.layouts import LAYOUTS

from relalg import Array, Field, Float32, Grid3, Int8, Mat, Relation, Row, Store, Struct, Vec
from relalg.storage.renumber import reorder
from relalg.storage.stacking import stacked

Large = Mat[Literal[9], Literal[10], Float32]


class Mixed(Struct):
    tag: Int8
    first: Vec[Literal[9], Float32]
    bytes: Vec[Literal[11], Int8]
    last: Float32


class Items(Relation):
    a: Field[Items, Large]
    b: Field[Items, Large]
    mixed: Field[Items, Mixed]
    keys: Field[Items, Array[Literal[9], Row[Items] | None]]


class Cells(Grid3):
    a: Field[Cells, Large]
    b: Field[Cells, Large]
    mixed: Field[Cells, Mixed]


def test_evenly_spaced_slots_come_as_one_array():
    host, other = np.arange(300 * 30.0).reshape(300, 30), np.zeros((30, 300))
    picks = [0, 5, *range(6, 20), *range(29, 19, -1), 1, 2, 3, 4]
    pairs = list(stacked(list(other), [host[:, i] for i in picks]))
    assert [source.shape[:-1] for _, source in pairs] == [(), (15,), (10,), (), (), (), ()]
    for target, source in pairs:
        target[...] = source
    assert (other == host[:, picks].T).all()


@pytest.mark.parametrize("layout", [None, *LAYOUTS])
@pytest.mark.parametrize("table", ["plain", "reordered", "grid"])
def test_large_values_survive_each_move(table, layout):
    store, numbers = Store(), np.random.default_rng(0)
    relation, shape = (Cells, (7, 3, 45)) if table == "grid" else (Items, (1003,))
    store.add(relation, shape if table == "grid" else shape[0])
    if table == "reordered":
        storage = store._context.storage
        reorder(storage, store._column(Items.a).rows, numbers.permutation(1003).astype(np.int32))
    if layout:
        store.pin_layout(relation, layout)
    values = numbers.integers(-99, 99, (*shape, 10, 9)).swapaxes(-1, -2)
    for given in values.flat[1], values[(1,) * len(shape)], values, values.astype(np.float32, "C"):
        store[relation.a] = given
        assert (store[relation.a] == given).all()
    parts = values[..., 0, 0], values[..., 1], values.reshape(*shape, -1)[..., :11], 2.5
    store[relation.mixed] = parts = dict(zip(("tag", "first", "bytes", "last"), parts, strict=True))
    for other in LAYOUTS:
        store[relation.b] = 0
        store.copy(relation.a, relation.b)
        store.pin_layout([relation.mixed, relation.b], other)
        assert (store[relation.b] == values).all()
        assert all((store[relation.mixed][name] == part).all() for name, part in parts.items())
    if relation is Items:
        store[Items.keys] = keys = numbers.integers(-1, 1003, (1003, 9))
        assert (store[Items.keys] == keys).all()
