"""The algebra of sets and maps, against Python's sets."""

from __future__ import annotations

import itertools
from typing import Generic, TypeVar

import numpy as np
import pytest

import relalg as ra
from relalg import DataError, Field, Float32, Map, Query, Relation, Row, SchemaError, Store


class A(Relation):
    links: Query[A, Links] = Query(lambda link: link.tail)


class B(Relation): ...


class C(Relation): ...


class Links(Relation):
    tail: Field[Links, Row[A]]
    head: Field[Links, Row[B]]
    maybe: Field[Links, Row[B] | None]
    block: Field[Links, tuple[tuple[Row[B] | None, Row[B]], tuple[Row[B], Row[B]]]]
    mixed: Field[Links, tuple[Row[A], Row[B]]]
    weight: Field[Links, Float32]


class Band(ra.Grid2, periodic=(True, False)):
    owner: Field[Band, Row[A]]


def held(m):
    listed = list(map(tuple, m.pairs().tolist()))
    assert listed == sorted(set(listed))
    assert m.pairs().shape == (len(m), 2)
    assert m.pairs().dtype == np.int64
    return set(listed)


def plain(row):
    is_pair = isinstance(row, ra.Pair)
    return (plain(row.first), plain(row.second)) if is_pair else int(ra.row_id(row))


def members(things):
    found = [tuple(map(plain, x)) if isinstance(x, tuple) else plain(x) for x in things]
    assert found == sorted(set(found))
    return set(found)


class World:
    """Tables of random sizes. In every third, the few ids in use lie far apart."""

    def __init__(self, seed):
        self.rng, self.store = np.random.default_rng(seed), Store("python")
        self.stride = 1 if seed % 3 else 997
        sizes = self.rng.integers(1, 7, 3) * self.stride
        self.a, self.b, self.c = map(self.store.add, (A, B, C), sizes)

    def ids(self, rows, count):
        return self.rng.integers(0, len(rows) // self.stride, count) * self.stride

    def map(self, source, target):
        count = self.rng.integers(0, 12)
        ids = np.stack([self.ids(source, count), self.ids(target, count)], axis=1)
        return Map.from_pairs(source, target, ids), set(map(tuple, ids.tolist()))

    def set(self, rows):
        ids = self.ids(rows, self.rng.integers(0, 5))
        return rows.where(np.isin(rows.ids(), ids)), set(ids.tolist())


@pytest.fixture(params=range(24))
def w(request):
    return World(request.param)


@pytest.fixture
def store():
    store = Store("python")
    for relation, size in ((A, 3), (B, 4), (C, 3)):
        store.add(relation, size)
    return store


def test_maps_as_sets(w):
    (m, p), (n, q), (s, xs), (t, ys) = w.map(w.a, w.b), w.map(w.a, w.b), w.set(w.a), w.set(w.b)
    assert held(m) == members(m) == p
    assert (held(m | n), held(m & n), held(m - n)) == (p | q, p & q, p - q)
    assert (m == n, m == (m - n) | (m & n)) == (p == q, True)
    assert [pair in m for pair in n] == [pair in p for pair in sorted(q)]
    assert (members(m.domain()), members(m.range())) == ({a for a, _ in p}, {b for _, b in p})
    assert held(m.reverse()) == {(b, a) for a, b in p}
    assert held(m.intersect_domain(s)) == {(a, b) for a, b in p if a in xs}
    assert held(m.intersect_range(t)) == {(a, b) for a, b in p if b in ys}
    assert members(s.apply(m)) == {b for a, b in p if a in xs}
    assert held(s.identity()) == {(a, a) for a in xs}
    assert held(s.product(t).unwrap()) == set(itertools.product(xs, ys))


def test_composition(w):
    (m, p), (n, q), (k, r) = w.map(w.a, w.b), w.map(w.b, w.c), w.map(w.a, w.c)
    assert held(m.apply_range(n)) == {(a, c) for a, b in p for x, c in q if x == b}
    assert held(m.apply_domain(k)) == {(c, b) for a, b in p for x, c in r if x == a}
    assert m.apply_range(w.b.identity()) == m


def test_products_and_factors(w):
    (m, p), (n, q), (k, r) = w.map(w.a, w.b), w.map(w.c, w.b), w.map(w.a, w.c)
    assert members(m.product(n)) == {((a, c), (b, d)) for a, b in p for c, d in q}
    fork, forks = m.range_product(k), {(a, b, c) for a, b in p for x, c in r if x == a}
    assert members(fork) == {(a, (b, c)) for a, b, c in forks}
    assert members(fork.uncurry()) == {((a, b), c) for a, b, c in forks}
    assert held(fork.range_factor_domain()) == {(a, b) for a, b, _ in forks}
    assert held(fork.range_factor_range()) == {(a, c) for a, _, c in forks}
    meet, meets = m.domain_product(n), {(a, c, b) for a, b in p for c, x in q if x == b}
    assert members(meet) == {((a, c), b) for a, c, b in meets}
    assert members(meet.curry()) == {(a, (c, b)) for a, c, b in meets}
    assert held(meet.domain_factor_domain()) == {(a, b) for a, _, b in meets}
    assert held(meet.domain_factor_range()) == {(c, b) for _, c, b in meets}
    assert members(k.wrap().apply(meet)) == {b for a, c, b in meets if (a, c) in r}


def test_sets_of_pairs(w):
    (m, p), (n, q) = w.map(w.a, w.b), w.map(w.a, w.b)
    s, t = m.wrap(), n.wrap()
    assert [members(x) for x in (s, s | t, s & t, s - t)] == [p, p | q, p & q, p - q]
    assert [pair in s for pair in t] == [pair in p for pair in sorted(q)]
    assert members(s.where(np.arange(len(s)) % 2 == 0)) == set(sorted(p)[::2])
    assert s.unwrap() == m


def test_pairs_of_pairs_beyond_64_bits():
    store, top = Store("python"), 2**24 - 1
    a = store.add(A, top + 1)
    p, q = {(top, 0), (0, top), (top, top)}, {(top, top), (top - 1, 1)}
    m, n = (Map.from_pairs(a, a, sorted(x)) for x in (p, q))
    mm, mn = ({((a, c), (b, d)) for a, b in p for c, d in x} for x in (p, q))
    assert members(m.product(m) | m.product(n)) == mm | mn
    assert members(m.product(m) - m.product(n)) == mm - mn
    assert members(m.product(n).reverse()) == {(y, x) for x, y in mn}
    start = Map.from_pairs(a, a, [(0, top)]).wrap()
    assert members(start.grow(m.product(m), 1)) == {(0, top), (top, 0), (top, top)}
    assert members(start.grow(m.product(m), 10**9)) == p | {(0, 0)}
    with pytest.raises(DataError, match="64 bits"):
        m.product(n).wrap()


def test_a_product_too_large_to_hold():
    a = Store("python").add(A, 10**5)
    with pytest.raises(DataError, match="10,000,000,000 pairs"):
        a.product(a)


def test_growing_by_a_map(w):
    (m, p), (s, xs) = w.map(w.a, w.a), w.set(w.a)
    for steps in range(7):
        assert members(s.grow(m, steps)) == xs
        xs = xs | {b for a, b in p if a in xs}
    assert members(s.grow(m, 10**12)) == xs


def test_shifting_and_growing_on_a_grid():
    cells = Store("python").add(Band, (5, 7))
    offsets = [(1, 0), (-1, 2), (0, -1), (10**30 + 1, -(10**30))]
    p = {
        (x * 7 + y, (x + dx) % 5 * 7 + min(max(y + dy, 0), 6))
        for x, y, (dx, dy) in itertools.product(range(5), range(7), offsets)
    }
    assert held(cells.shift(*offsets)) == p
    seed, xs = cells.where(cells.ids() == 33), {33}
    for steps in range(4):
        assert members(seed.grow(offsets, steps)) == xs
        assert members(seed.grow(np.array(offsets[:3]), 0)) == {33}
        xs = xs | {b for a, b in p if a in xs}
    assert not Store("python").add(Band, (0, 3)).shift((1, 1))


def test_maps_of_keys(store):
    store.add(Links, 3)
    store[Links.tail], store[Links.maybe] = [2, 0, 2], [-1, 3, -1]
    store[Links.block] = [[[-1, 1], [1, 0]], [[2, 2], [2, 2]], [[3, 2], [1, 0]]]
    tail = store.map(Links.tail)
    assert held(store.map(Links.maybe)) == {(1, 3)}
    assert held(store.map(Links.block)) == {(0, 0), (0, 1), (1, 2)} | {(2, b) for b in range(4)}
    assert held(store.map(A.links)) == {(0, 1), (2, 0), (2, 2)}
    store[Links.tail] = 1
    tail.pairs()[:] = 9
    assert held(tail) == {(0, 2), (1, 0), (2, 2)}


def test_the_padding_of_a_grid_never_shows(store):
    store.add(Band, (2, 3))
    store[Band.owner] = [[0, 1, 2], [2, 2, 0]]
    assert held(store.map(Band.owner)) == set(enumerate([0, 1, 2, 2, 2, 0]))


def test_a_table_and_a_matrix(w):
    m, p = w.map(w.a, w.b)
    links = w.store.tabulate(m, Links.tail, Links.head)
    assert links is w.store.all(Links)
    assert [(plain(link.tail), plain(link.head)) for link in links] == sorted(p)
    matrix = m.to_scipy()
    assert matrix.shape == (len(w.a), len(w.b))
    assert dict(matrix.todok().items()) == dict.fromkeys(p, 1.0)
    matrix.data[:] = np.arange(len(p)) + 1
    assert [matrix[pair] for pair in sorted(p)] == list(range(1, len(p) + 1))
    matrix.indices[:] = 0
    assert held(m) == p


def test_retagging(store):
    a, b, c = map(store.all, (A, B, C))
    m = Map.from_pairs(a, b, [(2, 3)])
    assert m.retag_domain(C) == Map.from_pairs(c, b, [(2, 3)]) != m
    assert m.reverse().retag_range(C) == Map.from_pairs(b, c, [(3, 2)])
    assert list(m.domain().retag(C)) == [c[2]]


def test_a_base_means_its_subclass():
    class MyA(A): ...

    class MyLinks(Links): ...

    store = Store("python")
    a, links = store.add(MyA, 2), store.add(MyLinks, 1)
    store[MyLinks.tail] = 1
    assert store.map(Links.tail) == store.map(MyLinks.tail) == store.map(A.links).reverse()
    assert list(links.apply(store.map(Links.tail)).retag(MyA)) == [a[1]]


MISTAKES = {
    "ab.apply_range(ab)": (SchemaError, "must be B, not A"),
    "ab.apply_domain(ab.reverse())": (SchemaError, "must be A, not B"),
    "ab | ab.retag_domain(C)": (SchemaError, "domain .* must be A, not C"),
    "ab & a.identity()": (SchemaError, "range .* must be B, not A"),
    "ab - a": (SchemaError, "needs a map"),
    "a.apply(Links.tail)": (SchemaError, "store.map"),
    "c.apply(ab)": (SchemaError, "must be C, not A"),
    "ab.intersect_domain(A)": (SchemaError, r"store.all\(A\)"),
    "ab.intersect_domain(stranger)": (SchemaError, "another store"),
    "a.product(stranger)": (SchemaError, "two stores"),
    "ab.product(stranger.identity())": (SchemaError, "two stores"),
    "Map.from_pairs(a, stranger, [])": (SchemaError, "two stores"),
    "ab.range_product(ab.reverse())": (SchemaError, "must be A, not B"),
    "ab.domain_product(ab.reverse())": (SchemaError, "must be B, not A"),
    "ab.domain_factor_range()": (SchemaError, "must be pairs"),
    "ab.uncurry()": (SchemaError, "must be pairs"),
    "a.unwrap()": (SchemaError, "must be pairs"),
    "ab.wrap() | ab.reverse().wrap()": (SchemaError, r"Pair\[A, B\] do not combine"),
    "ra.kernel(lambda p: None)(ab.wrap())": (SchemaError, "tabulate"),
    "store.add(ra.Pair, 1)": (SchemaError, "no table"),
    "a.retag(B)": (SchemaError, "A has 3 rows and B has 4"),
    "a.grow(ab)": (SchemaError, "must be A, not B"),
    "a.grow([(1, 0)], 0)": (SchemaError, "need a grid"),
    "a.grow(a.identity(), -1)": (DataError, "steps"),
    "cells.shift((1, 0, 0))": (DataError, "2 whole numbers"),
    "cells.shift((0.5, 0))": (DataError, "2 whole numbers"),
    "cells.grow((1, 0))": (DataError, "2 whole numbers"),
    "cells.grow(1)": (DataError, "list of offsets"),
    "Map()": (SchemaError, "store.map"),
    "Map.from_pairs(a, b, [(0, 0), (0, 4)])": (DataError, "pair 1 names row 4"),
    "Map.from_pairs(a, b, [(-1, 0)])": (DataError, "row -1"),
    "Map.from_pairs(ab.domain(), b, [(1, 0)])": (DataError, "row 1"),
    "Map.from_pairs(a, b, [(0.5, 0)])": (DataError, "integers"),
    "Map.from_pairs(a, b, [0, 1])": (DataError, r"\(n, 2\)"),
    "store.map(Band.owner)": (DataError, "never loaded"),
    "store.map(A)": (SchemaError, "key field"),
    "store.tabulate(ab, Links.head, Links.tail)": (SchemaError, "must be B, not A"),
    "store.tabulate(ab, Links.tail, Links.block)": (SchemaError, "one key each"),
    "store.tabulate(ab, Band.owner, Links.head)": (SchemaError, "one table"),
    "store.tabulate(a.identity(), Links.tail, Links.tail)": (SchemaError, "two keys"),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_refused(store, text):
    a, b, c = map(store.all, (A, B, C))
    names = {"a": a, "b": b, "c": c, "ab": Map.from_pairs(a, b, [(0, 1)]), "store": store}
    names |= {"stranger": Store("python").add(A, 3), "cells": store.add(Band, (2, 2))}
    with pytest.raises(MISTAKES[text][0], match=MISTAKES[text][1]):
        eval(text, globals() | names)
    assert Links not in store


def test_a_map_needs_keys_to_one_table(store):
    store.add(Links, 1)
    with pytest.raises(SchemaError, match="no key"):
        store.map(Links.weight)
    with pytest.raises(SchemaError, match="both A and B"):
        store.map(Links.mixed)


S = TypeVar("S", bound=ra.Real)


def test_fields_of():
    class Base(Relation, Generic[S]):
        @ra.field
        def pos(self) -> ra.Vec3[S]:
            return ra.stored()

    class Mine(Base[ra.Float64]):
        mass: Field[Mine, Float32]

    assert list(ra.fields_of(Mine).items()) == [("pos", Mine.pos), ("mass", Mine.mass)]
    assert ra.fields_of(Mine)["pos"].kind is ra.Vec3d
    assert ra.fields_of(A) == {}


def test_a_notebook_shows_stores_and_sets(store):
    a = store.all(A)
    assert "<table" in store._repr_html_()
    assert "<table" in a._repr_html_()
    assert a.product(a)._repr_html_() is None  # so it falls back on the text
    assert repr(a.product(a)[5]) == "Pair(A[1], A[2])"


def test_a_map_outlives_the_loading_of_a_checkpoint(store, tmp_path):
    m = Map.from_pairs(store.all(A), store.all(B), [(0, 3), (2, 1)])
    store.tabulate(m, Links.tail, Links.head)
    store.save(tmp_path / "saved")
    store[Links.head] = 0
    store.load(tmp_path / "saved")
    assert store.map(Links.head).apply_domain(store.map(Links.tail)) == m
    fresh = Store("python")
    fresh.load(tmp_path / "saved", A, B, C, Links)
    assert held(fresh.map(Links.head)) == {(0, 3), (1, 1)}
