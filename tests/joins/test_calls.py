"""Calling a join: its parameters, what it prints, and wrong arguments."""

from __future__ import annotations

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.joins import (
    GRID,
    TREE,
    USUAL,
    Balls,
    Found,
    Others,
    Slab,
    Tiles,
    box,
    brute_force,
    check_find,
    covered,
    find,
    on_cpu,
    point,
    renumber,
    rows_of,
    touching,
    using,
    world,
)

from relalg import (
    BVH,
    Box2,
    Box3,
    DataError,
    Float32,
    Float64,
    Global,
    Index,
    Int32,
    Join,
    RelalgError,
    Row,
    Scan,
    SchemaError,
    SpatialHash,
    Sphere,
    StagingError,
    Struct,
    Vec2f,
    Vec3f,
    Vec4i,
    emit,
    index,
    join,
    kernel,
    row_id,
)


@pytest.mark.long
def test_parameters_of_every_kind(device):
    staged, totals = [], [Global(Int32), Global(Int32)]

    @join
    def tagged(a, b, field, total, partner: Row[Balls], step: Vec3f, *, scale: float = 2):
        staged.append(total)
        if touching(a, b) and b != partner:
            row = emit(Found)
            field[row], row.step = row_id(b), step * scale + partner.pos
            total.value += 1

    store, balls = world(device, 10, Found)
    renumber(store, Balls)
    for skipped, options in (3, {}), (7, {"scale": 0.5}):
        tagged(balls, balls, Found.b, totals[0], balls[skipped], Vec3f(skipped), **options)
        step = (store[Balls.pos][skipped] + skipped * options.get("scale", 2)).tolist()
        expected = [(0, b, step) for _, b in brute_force(store, balls, balls) if b != skipped]
        assert rows_of(store, Found.a, Found.b, Found.step) == expected
    assert len(staged) == 1
    tagged(balls, balls, Found.a, totals[1], balls[7], Vec3f(0))
    assert store[Found.a].tolist() == [b for _, b, _ in expected]
    assert store[totals[1]] == len(expected)


def test_print_runs_once_for_each_pair(device, capfd):
    @join
    def tell(a, b):
        if touching(a, b):
            print(row_id(a), row_id(b), a.radius + b.radius)
            for _ in range(a.count):  # which takes two phases
                emit(Found)

    store, balls = world(device, 12, Found)
    using(tell, "box3")(balls, balls)
    store.synchronize()
    radius = store[Balls.radius]
    expected = [f"{a} {b} {radius[a] + radius[b]}" for a, b in brute_force(store, balls, balls)]
    lines = capfd.readouterr().out.splitlines()
    assert lines == expected if device == "python" else sorted(lines) == sorted(expected)


@pytest.mark.long
def test_a_grids_cells_know_their_neighbours(device):
    @join
    def beside(a, b):
        if a(1, 0) == b and a != b:
            row = emit(Found)
            row.a, row.b = index(a).y, b(0, 1).count

    store, _ = world(device, 0, Found)
    tiles = store.add(Tiles, (2, 3))
    store[Tiles.count] = [[1, 2, 3], [4, 5, 6]]
    beside(tiles, tiles)
    assert rows_of(store, Found.a, Found.b) == [(0, 5), (1, 6), (2, 6)]


@on_cpu
def test_the_left_volume_may_differ_from_the_right(device):
    class Level(Struct):
        low: Float32
        high: Float32

        def union(self, other):
            return Level(min(self.low, other.low), max(self.high, other.high))

        def overlaps(self, box):
            return self.low <= box.hi.z and box.lo.z <= self.high

        def centre(self):
            return self.low

    def level(ball):
        return Level(ball.pos.z - ball.radius, ball.pos.z + ball.radius)

    store, balls = world(device, 50, Found)
    for left, right in (Scan(level), TREE), (BVH(level), Scan(box)):
        check_find(store, find.using(left, right), balls, balls)


@on_cpu
@pytest.mark.parametrize("traversal", USUAL)
def test_a_join_keeps_no_store_alive(device, traversal):
    store, balls = world(device, 20, Found)
    using(find, traversal)(balls, balls)
    storage = weakref.ref(store._context.storage)
    del store, balls
    gc.collect()
    assert storage() is None


@on_cpu
def test_one_join_from_several_threads(device):
    def run(seed):
        store, balls = world(device, 100, Found, seed=seed)
        return [len(check_find(store, using(find, way), balls, balls)) for way in USUAL * 3]

    with ThreadPoolExecutor(4) as pool:
        assert all(len(set(counts)) == 1 for counts in pool.map(run, range(8)))


@join
def typed(a: Row[Balls], b: Row[Others], count: int = 1):
    a.count += count


def of_others(other: Row[Others]):
    return box(other)


class Lopsided(Slab):
    def union(self, other):
        return self.lo


class Vague(Slab):
    def union(self, other):
        return self

    def overlaps(self, other):
        return self.lo


class Aimless(Vague):
    centre = None


def run(left, right=None):
    return lambda balls, others: typed.using(left, right or left)(balls, others)


MISTAKES = {
    "a join of a number": (lambda *_: join(3), StagingError, "goes on a function"),
    "a join of a kernel": (lambda *_: join(kernel(box)), StagingError, "goes on a function"),
    "a join of a join": (lambda *_: Join(typed), StagingError, "goes on a function"),
    "one row": (lambda b, _: join(box)(b, b), StagingError, "row"),
    "sides swapped": (
        lambda b, o: typed(o, b),
        StagingError,
        "left side of typed is rows of Balls",
    ),
    "a class": (lambda b, _: typed(b, Others), RelalgError, "[Ss]et|store.all"),
    "a row": (lambda b, o: typed(b[0], o), RelalgError, "set"),
    "pairs": (lambda b, o: typed(b.product(o), o), SchemaError, "tabulate"),
    "two stores": (lambda b, _: find(b, world("python")[1]), SchemaError, "two stores"),
    "no output": (lambda b, _: find(b, b), SchemaError, r"store.add\(Found\)"),
    "an extra argument": (lambda b, o: typed(b, o, 1, 2), RelalgError, "typed"),
    "a wrong keyword": (lambda b, o: typed(b, o, size=2), RelalgError, "size"),
    "a float for an int": (lambda b, o: typed(b, o, 0.5), RelalgError, "count"),
    "in a kernel": (lambda b, o: kernel(lambda _: typed(b, o))(b), StagingError, "from the host"),
    "keep_if a number": (lambda *_: typed.keep_if(True), StagingError, "goes on a function"),
    "using a function": (lambda *_: typed.using(box, box), StagingError, "takes a BVH"),
    "using None": (lambda *_: typed.using(TREE, None), StagingError, "Scan"),
    "tree and hash": (lambda *_: typed.using(TREE, GRID), StagingError, "do not go together"),
    "two scans": (run(Scan(box)), StagingError, "do not go together"),
    "another table's index": (run(BVH(of_others)), StagingError, "is for rows of Others"),
    "a bare index": (lambda *_: Index(box), SchemaError, "BVH, a SpatialHash or a Scan"),
    "a tree of a field": (lambda *_: BVH(Balls.pos), StagingError, "needs a function"),
    "a hash of a number": (lambda *_: SpatialHash(0.1), StagingError, "needs a function"),
    "a scan of None": (lambda *_: Scan(None), StagingError, "needs a function"),
    "hash a number": (lambda *_: SpatialHash(box, hash=3), StagingError, "hash needs a function"),
    "huge a number": (lambda *_: SpatialHash(box, huge=9.0), StagingError, "huge needs a function"),
    "a tree of points": (run(BVH(lambda r: r.pos)), StagingError, "needs a volume"),
    "a tree of cells": (run(BVH(covered())), StagingError, "needs a volume"),
    "a tree of rows": (run(BVH(lambda r: r)), StagingError, "typed numbers"),
    "a tree of nothing": (run(BVH(lambda r: None)), StagingError, "typed numbers"),
    "a tree of pairs": (lambda b, o: run(BVH(touching))(b, o), StagingError, "argument|parameter"),
    "a bad union": (run(BVH(lambda r: Lopsided(0, 0, 0))), StagingError, "union must give"),
    "a bad test": (run(BVH(lambda r: Vague(0, 0, 0))), StagingError, "must give a Bool"),
    "a bad centre": (run(BVH(lambda r: Aimless(0, 0, 0))), StagingError, "centre"),
    "a box of integers": (
        run(BVH(lambda r: Box3(point()(r), point()(r)))),
        StagingError,
        r"(?s)holds integers.*test_calls.py:\d+ .* gives this Box3\[Int32\]",
    ),
    "box and sphere": (run(TREE, BVH(lambda r: Sphere.around(r.pos))), StagingError, "not mix"),
    "boxes of 2 and 3": (run(BVH(lambda r: Box2.around(Vec2f(0))), TREE), StagingError, "not mix"),
    "two precisions": (
        run(TREE, BVH(lambda r: Box3.around(r.pos.astype(Float64)))),
        StagingError,
        "not mix",
    ),
    "a hash of boxes": (run(SpatialHash(box)), StagingError, "needs a cell"),
    "a hash of floats": (run(SpatialHash(lambda r: r.pos)), StagingError, "astype"),
    "a hash of Bools": (run(SpatialHash(lambda r: r.count > 0)), StagingError, "needs a cell"),
    "four axes": (run(SpatialHash(lambda r: Vec4i(0))), StagingError, "needs a cell"),
    "three ends": (run(SpatialHash(lambda r: (r.count,) * 3)), StagingError, "needs a cell"),
    "unlike ends": (run(SpatialHash(lambda r: (r.count, point()(r)))), StagingError, "a cell"),
    "unlike axes": (run(GRID, SpatialHash(point(2))), StagingError, "3 coordinates"),
    "boxes in a hash": (run(Scan(box), GRID), StagingError, "needs a cell"),
    "cells in a tree": (run(TREE, Scan(point())), StagingError, "needs a volume"),
    "a vector hash": (run(SpatialHash(point(), hash=lambda c: c)), StagingError, "an integer"),
    "huge no Bool": (run(SpatialHash(point(), huge=lambda r: r.radius)), StagingError, "a Bool"),
}


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_explained(mistake, error, message):
    store, balls = world("python", 3)
    others = store.add(Others, 2)
    with pytest.raises(error, match=message):
        mistake(balls, others)
    assert not store[Balls.count].any()
    typed(balls, others)
    assert store[Balls.count].tolist() == [2, 2, 2]


@pytest.mark.parametrize("bins", [0, -1, 2.0, True, "8", 2**31, np.nan])
def test_bins_must_be_a_count(bins):
    with pytest.raises(DataError, match="bins is a whole number"):
        SpatialHash(point(), bins=bins)


def test_names_and_sharing():
    assert repr(find) == "<join find>"
    assert repr(find.using(TREE, Scan(box))) == "<join find using BVH(box) and Scan(box)>"
    assert find.using(TREE, TREE) is find.using(TREE, TREE)
    assert find.using(TREE, TREE) is not find.using(TREE, TREE, verify=True)
    assert find.using(TREE, TREE).__name__ == "find"
