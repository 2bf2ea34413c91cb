"""Balls, every way of finding those that touch, and brute force.

Coordinates and radii are multiples of `UNIT`, so that squared distances are exact on every device,
and many balls touch at exactly one point.
"""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest

from relalg import (
    BVH,
    Box2,
    Box3,
    Dop,
    Field,
    Float32,
    Float64,
    Grid2,
    Int32,
    Int64,
    Query,
    Relation,
    Row,
    Scan,
    SpatialHash,
    Sphere,
    Struct,
    UInt8,
    Vec,
    Vec3f,
    dot,
    emit,
    floor,
    join,
    maximum,
    minimum,
    row_id,
)
from relalg.algebra.sets import data_of
from relalg.storage.renumber import reorder
from support.devices import eager_store

UNIT = 1 / 16
LARGEST = 3 * UNIT  # radius
WIDTH = 2 * LARGEST  # of a cell
on_cpu = pytest.mark.devices("cpu")


class Ball(Relation):
    pos: Field[Ball, Vec3f]
    radius: Field[Ball, Float32]
    count: Field[Ball, Int32]


class Balls(Ball):
    firsts: Query[Balls, Touches] = Query(lambda t: t.a)


class Others(Ball):
    pass


class Tiles(Ball, Grid2):
    pass


class Found(Relation):
    """Pairs by their ids, whatever their tables."""

    a: Field[Found, Int32]
    b: Field[Found, Int32]
    step: Field[Found, Vec3f]


class Touches(Relation):
    a: Field[Touches, Row[Balls]]
    b: Field[Touches, Row[Balls]]


def touching(a, b):
    step, reach = b.pos - a.pos, a.radius + b.radius
    return dot(step, step) <= reach * reach


@join
def find(a, b):
    if touching(a, b):
        row = emit(Found)
        row.a, row.b, row.step = row_id(a), row_id(b), b.pos - a.pos


class Slab(Struct):
    """A user's volume: an interval of x, with control flow, an integer and a scalar centre."""

    lo: Float32
    hi: Float32
    members: Int32

    def union(self, other):
        lo, hi = minimum(self.lo, other.lo), maximum(self.hi, other.hi)
        return Slab(lo, hi, self.members + other.members)

    def overlaps(self, other):
        if self.hi < other.lo:
            return False
        return self.members > 0 and self.lo <= other.hi

    @property
    def centre(self):
        return self.lo / 2 + self.hi / 2


def box(ball):
    return Box3.around(ball.pos, margin=ball.radius)


def _first(axes, vector):
    return vector.x if axes == 1 else Vec(*list(vector)[:axes])


def point(axes=3, whole=Int32):
    return lambda ball: _first(axes, floor(ball.pos / WIDTH).astype(whole))


def around(axes=3, whole=Int32):
    """The cell and its neighbours, to go with `point`. Far away, they wrap round."""
    cell = point(axes, whole)
    return lambda ball: (cell(ball) - 1, cell(ball) + 1)


def covered(axes=3, whole=Int32):
    def cells(ball):
        ends = ball.pos - ball.radius, ball.pos + ball.radius
        return tuple(_first(axes, floor(end / WIDTH).astype(whole)) for end in ends)

    return cells


def _both(index):
    return index, index


def _dop(faces):
    return _both(BVH(lambda ball: Dop[Literal[faces]].around(ball.pos, margin=ball.radius)))


def _is_large(ball):
    return ball.radius == LARGEST


TREE, GRID = BVH(box), SpatialHash(covered())
TRAVERSALS = {
    "scan": (),
    "box3": _both(TREE),
    "box2": _both(BVH(lambda b: Box2.around(_first(2, b.pos), margin=b.radius))),
    "box3-double": _both(BVH(lambda b: Box3.around(b.pos.astype(Float64), margin=LARGEST))),
    "sphere": _both(BVH(lambda b: Sphere(b.pos, b.radius))),
    **{f"dop{faces}": _dop(faces) for faces in (6, 14, 18, 26)},
    "own-volume": _both(BVH(lambda b: Slab(b.pos.x - b.radius, b.pos.x + b.radius, 1))),
    "two-trees": (TREE, BVH(box)),
    "scan-tree": (Scan(box), TREE),
    "tree-scan": (TREE, Scan(box)),
    "ranges3": _both(GRID),
    "ranges2": _both(SpatialHash(covered(2))),
    "ranges1": _both(SpatialHash(covered(1, Int64))),
    "point-range3": (SpatialHash(point()), SpatialHash(around())),
    "range-point2": (SpatialHash(around(2, Int64)), SpatialHash(point(2, Int64))),
    "scan-point1": (Scan(around(1)), SpatialHash(point(1))),
    "range-scan3": (SpatialHash(around()), Scan(point())),
    "scan-range2": (Scan(covered(2)), SpatialHash(covered(2))),
    "own-hash": _both(SpatialHash(covered(), hash=lambda c: c.x * -7 + c.y * c.z, bins=13)),
    "small-hash": (Scan(around()), SpatialHash(point(), hash=lambda c: UInt8(c.x ^ c.y))),
    "one-bin": _both(SpatialHash(covered(2), bins=1)),
    "huge": _both(SpatialHash(covered(), huge=_is_large)),
    "huge-points": (SpatialHash(point(), huge=_is_large), SpatialHash(around())),
}
USUAL = ("scan", "box3", "ranges3")


def mostly_long(cases, usual):
    """A GPU device runs all but the `usual` cases only with --long, since each compiles anew."""
    return [pytest.param(case, marks=[pytest.mark.long] * (case not in usual)) for case in cases]


def using(pairs, traversal, **options):
    indexes = TRAVERSALS[traversal]
    return pairs.using(*indexes, **options) if indexes else pairs


def scattered(rng, count):
    """Positions at which each ball touches a few others."""
    side = 2 + round(3.5 * count ** (1 / 3))
    return rng.integers(-side // 2, side // 2, (count, 3)) * UNIT


def add_balls(store, relation, size, rng):
    rows = store.add(relation, size)
    load(store, relation.pos, scattered(rng, len(rows)))
    load(store, relation.radius, rng.integers(0, 4, len(rows)) * UNIT)
    return rows


def world(device, count=30, *outputs, seed=0):
    """A store with balls and empty outputs, and the set of the balls."""
    store = eager_store(device)
    for relation in outputs:
        store.add(relation)
    return store, add_balls(store, Balls, count, np.random.default_rng(seed))


def load(store, field, values):
    store[field] = np.reshape(values, store[field].shape)


def renumber(store, relation, seed=0):
    """Change the order in which a table is stored, as the compiler may."""
    rows = data_of(store.all(relation)).rows
    ids = np.random.default_rng(seed).permutation(rows.count).astype(np.int32)
    with store._context.access("renumbering") as storage:
        reorder(storage, rows, rows.positions_of(ids))


def _relation(rows):
    return data_of(rows).rows.table.relation


def positions(store, rows):
    return store[_relation(rows).pos].reshape(-1, 3)


def brute_force(store, left, right, slack=0):
    """The pairs that touch, in order, as a list."""
    (p, r, i), (q, s, j) = (
        (positions(store, rows), store[_relation(rows).radius].reshape(-1), rows.ids())
        for rows in (left, right)
    )
    with np.errstate(all="ignore"):
        squares = ((p[i, None] - q[j]) ** 2).sum(axis=2)
        touch = squares <= (r[i, None] + s[j] + slack) ** 2
    a, b = np.nonzero(np.triu(touch) if left is right else touch)
    return list(zip(i[a].tolist(), j[b].tolist(), strict=True))


def rows_of(store, *fields):
    return list(zip(*(store[field].tolist() for field in fields), strict=True))


def check_find(store, way, left, right):
    """Run a way of `find`, and compare. Gives the pairs."""
    way(left, right)
    pairs = brute_force(store, left, right)
    assert rows_of(store, Found.a, Found.b) == pairs
    a, b = np.array(pairs, int).reshape(-1, 2).T
    with np.errstate(all="ignore"):
        steps = positions(store, right)[b] - positions(store, left)[a]
    np.testing.assert_array_equal(store[Found.step], steps)
    return pairs
