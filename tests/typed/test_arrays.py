"""Values as the host's arrays."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest

from relalg import (
    Array,
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Grid2,
    Int8,
    Int32,
    Int64,
    Mat,
    Relation,
    Row,
    Store,
    Struct,
    UInt64,
    Vec3d,
    Vec3f,
    kernel,
)


class Items(Relation):
    pass


class Others(Relation):
    pass


class Cells(Grid2):
    pass


class Span(Struct):
    low: Float32
    high: Float32


class Flipped(Struct):
    high: Float32
    low: Float32


class Body(Struct):
    pos: Vec3f
    tag: Int8


class Link(Struct):
    ends: tuple[Row[Items] | None, Row[Items] | None]
    span: Span


def plain(array):
    if array.dtype.names:
        return {name: plain(array[name]) for name in array.dtype.names}
    return array.tolist()


LOADS = [
    (Bool, [True, 0, 1.0], [True, False, True]),
    (UInt64, [2**64 - 1, 1, 2**63 + 1], [2**64 - 1, 1, 2**63 + 1]),
    (Int64, [2**53 + 1, 1.0, -1], [2**53 + 1, 1, -1]),
    (Float64, [10**30, 0.3, np.inf], [1e30, 0.3, np.inf]),
    (Float64, [Float32(0.5), Int8(2), 3], [0.5, 2, 3]),
    (Int8, Int8(-3), [-3] * 3),
    (Vec3f, Vec3f(1, 2, 3), [[1, 2, 3]] * 3),
    (Vec3f, [Vec3f(1), Vec3f(2), (1, 2, 3)], [[1] * 3, [2] * 3, [1, 2, 3]]),
    (Vec3d, np.arange(9, dtype=">i2").reshape(3, 3).T, [[0, 3, 6], [1, 4, 7], [2, 5, 8]]),
    (Mat[1, 2, Int32], [[[1, 2]], [[3, 4]], [[5, 6]]], [[[1, 2]], [[3, 4]], [[5, 6]]]),
    (Array[Literal[2], Int8], [Array(Int8(1), 2)] * 3, [[1, 2]] * 3),
    (Row[Items] | None, [None, 2, -1], [-1, 2, -1]),
    (tuple[Row[Items], Row[Items] | None], (1, None), [[1, -1]] * 3),
    (
        tuple[Int8, Float64],
        [(1, 0.1), (2, 0.2), (3, 0.3)],
        {"f0": [1, 2, 3], "f1": [0.1, 0.2, 0.3]},
    ),
    (Span, Span(1, 2), {"low": [1] * 3, "high": [2] * 3}),
    (Span, {"high": [4, 5, 6], "low": 1}, {"low": [1] * 3, "high": [4, 5, 6]}),
    (
        Span,
        np.array([(1, 2)] * 3, [("high", "i4"), ("low", "f8")]),
        {"low": [2] * 3, "high": [1] * 3},
    ),
    (
        Body,
        [(1, 7), (2, 8), ([3, 4, 5], 9)],
        {"pos": [[1] * 3, [2] * 3, [3, 4, 5]], "tag": [7, 8, 9]},
    ),
    (Body, [(1, 7), (2, 8), (3, 9)], {"pos": [[1] * 3, [2] * 3, [3] * 3], "tag": [7, 8, 9]}),
    (Array[Literal[2], Span], (Span(1, 2), (3, 4)), {"low": [[1, 3]] * 3, "high": [[2, 4]] * 3}),
    (Link, 0, {"ends": [[-1, -1]] * 3, "span": {"low": [0] * 3, "high": [0] * 3}}),
]


@pytest.mark.parametrize(("kind", "data", "expected"), LOADS)
def test_data_survives_a_load_a_kernel_and_a_reload(store, kind, data, expected):
    items, source, target = store.add(Items, 3), Field(Items, kind), Field(Items, kind)

    @kernel
    def copy(item):
        target[item] = source[item]

    store[source] = data
    copy(items)
    assert plain(store[target]) == expected
    for again in (store[target], list(store[target]), [target[item] for item in items]):
        store[source] = 0
        store[source] = again
        assert plain(store[source]) == expected


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (Float32, None),
        (Float32, [1.0, None, 2.0]),
        (Float32, 1e300),
        (Float32, [1, 2, 1e300]),
        (Float64, 10**400),
        (Float32, "1"),
        (Float32, 1j),
        (Int8, 128),
        (Int32, 0.5),
        (Int32, np.nan),
        (Int64, 2.0**63),
        (Int64, [0, 1, np.inf]),
        (UInt64, [2**63, -1, 0]),
        (Bool, 2),
        (Vec3f, [1, 2]),
        (Vec3f, [[1, 2, 3], [4]]),
        (Vec3f, Vec3d(1)),
        (Mat[2, 3, Float32], Mat[3, 2, Float32](1)),
        (Row[Items], [0, 1, None]),
        (Row[Items], True),
        (tuple[Row[Items], Int32], True),
        (Row[Items], 3),
        (Span, [Flipped(1, 2)] * 3),
        (Span, [1.0, 2.0, 3.0]),
        (Span, ((1, 2, 3), (4, 5, 6))),
        (Span, {"low": 1}),
        (Span, [(1, 2)] * 2),
        (Span, "ab"),
        (Span, 1),
        (Body, [(0, 300)] * 3),
    ],
)
def test_bad_data_changes_nothing(kind, data):
    store, target = Store("python"), Field(Items, kind)
    store.add(Items, 3)
    store[target] = 0
    before = plain(store[target])
    with pytest.raises(DataError):
        store[target] = data
    assert plain(store[target]) == before


def test_rows_load_only_into_keys_to_their_table(store):
    items, others, key = store.add(Items, 2), store.add(Others, 2), Field(Items, Row[Items])
    store[key] = [items[1], items[0]]
    assert store[key].tolist() == [1, 0]
    with pytest.raises(DataError, match=r"not Row\[Others\]"):
        store[key] = list(others)
    with pytest.raises(DataError, match=r"not Row\[Items\]"):
        store[Field(Items, Float32)] = list(items)


def test_structs_on_a_grid_and_in_an_empty_table(store):
    store.add(Cells, (2, 2))
    store.add(Items, 0)
    spans, none = Field(Cells, Span), Field(Items, Span)
    store[spans] = [[Span(1, 2), Span(3, 4)], [(5, 6), (7, 8)]]
    store[none] = []
    assert plain(store[spans]) == {"low": [[1, 3], [5, 7]], "high": [[2, 4], [6, 8]]}
    assert store[none].shape == (0,)


def test_globals_start_at_their_initial_value_in_each_store(store):
    body, peak = Global(Body, Body(Vec3f(1, 2, 3), 4)), Global(Float32, -np.inf)
    store[body] = Body(0, 1)
    assert plain(store[body]) == {"pos": [0, 0, 0], "tag": 1}
    assert plain(Store("python")[body]) == {"pos": [1, 2, 3], "tag": 4}
    store[body] = Store("python")[body]
    assert (store[body]["tag"], store[peak]) == (4, -np.inf)
