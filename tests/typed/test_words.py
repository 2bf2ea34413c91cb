"""A global's value moves between the host and a store at a cost that does not grow with it."""

import sys
from typing import Literal

import numpy as np
import pytest
from support.devices import eager_store

from relalg import (
    Array,
    Bool,
    DataError,
    Float32,
    Float64,
    Global,
    Graph,
    Int8,
    Int32,
    Mat,
    Store,
    Struct,
    Vec3f,
)
from relalg.graphs.graph import steps_of
from relalg.staging import ir
from relalg.typed import arrays, kinds
from relalg.typed.scalars import SCALARS
from relalg.typed.words import as_type, checked_words


class Bin(Struct):
    count: Int8
    centre: Vec3f
    is_hot: Bool


def kinds_of(n):
    size = Literal[n]

    class Summary(Struct):
        total: Float64
        counts: Array[size, Int32]
        bins: Array[size, Bin]

    flat = Array[size, Int32], Array[size, Vec3f], Mat[size, Literal[3], Float32]
    return *flat, Array[size, Bin], Summary, tuple[Bool, Array[size, Array[Literal[2], Bin]]]


def sample(annotation, seed=0):
    kind, rng = kinds.kind_of(annotation), np.random.default_rng(seed)
    data = np.zeros(1, arrays.dtype_of(kind))
    for view in arrays.slot_views(kind, data, 1):
        view[...] = rng.integers(-3, 4)
    return data[0, ...]


@pytest.mark.parametrize("annotation", kinds_of(19), ids=range(6))
def test_words_agree_with_slots_however_the_data_is_given(annotation):
    kind, data = kinds.kind_of(annotation), sample(annotation)
    slots = arrays.checked_slots(kind, data, (), "g")
    for given in data, data.tolist() if not data.dtype.names else data[()]:
        words = checked_words(kind, given, "g")
        assert [as_type(words, x.dtype)[i] for i, x in enumerate(slots)] == slots
    store, g = Store("python"), Global(annotation, data)
    np.testing.assert_array_equal(store[g], data, strict=True)
    store[g] = 0
    np.testing.assert_array_equal(store[g], np.zeros_like(data), strict=True)


def test_bad_data_changes_nothing():
    store, g = Store("python"), Global(Array[Literal[40], Bin])
    wide = np.zeros(40, [("count", int), ("centre", float, 3), ("is_hot", bool)])
    wide["centre"], wide["count"][-1] = 1, 300
    for data, message in (wide, "300 does not fit"), (wide[:7], "has shape"):
        with pytest.raises(DataError, match=message):
            store[g] = data
    assert not store[g]["centre"].any()


@pytest.mark.parametrize("which", range(6))
def test_the_host_makes_no_call_for_each_slot(which):
    def calls(annotation):
        store, g, data, seen = Store("python"), Global(annotation), sample(annotation), []
        store[g] = data
        sys.setprofile(lambda *event: seen.append(None))
        store[g] = store[g]
        store[g] = 0
        sys.setprofile(None)
        return len(seen)

    assert calls(kinds_of(300)[which]) < calls(kinds_of(10)[which]) + 50


@pytest.mark.sampled
@pytest.mark.parametrize("annotation", kinds_of(101)[::-2], ids=range(3))
def test_a_graph_loads_a_long_array_by_loops(device, annotation):
    store, g, h = eager_store(device), Global(annotation), Global(annotation, sample(annotation, 1))
    graph = Graph(store)
    graph.call(store.__setitem__, g, sample(annotation))
    graph.call(store.__setitem__, h, 0)
    graph.run()
    np.testing.assert_array_equal(store[g], sample(annotation))
    np.testing.assert_array_equal(store[h], np.zeros_like(store[h]))
    assert all(len(list(ir.walk(x.stage().program.body))) < 60 for x in steps_of(graph))


@pytest.mark.parametrize("python", SCALARS)
def test_a_plain_number_is_loaded_or_refused_as_its_array_is(python):
    def loaded(data):
        try:
            return checked_words(kinds.ScalarKind(python), data, "g").tolist()
        except DataError:
            return None

    edges = [
        sign * (2**bits + step)
        for bits in (7, 8, 31, 32, 53, 62)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    ]
    for number in (0, 1, -1, 0.5, -0.0, 2.0, 1e-50, 3e38, 4e38, np.inf, 2**54 + 2**30 + 1, *edges):
        assert loaded(number) == loaded(np.array(number)), number
