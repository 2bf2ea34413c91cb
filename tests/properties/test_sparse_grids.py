"""A sparse grid computes what a dense one does that holds zeros in its inactive cells."""

from __future__ import annotations

import itertools
import types
from typing import Literal

import numpy as np
import pytest
from support.devices import WIDTHS, eager_store
from support.grid_reads import GRIDS
from support.seeds import seeds

from relalg import (
    Bool,
    Field,
    Global,
    Graph,
    Int32,
    Int64,
    Relation,
    UInt8,
    Vec,
    Vec3i,
    activate,
    affine,
    grid_size,
    index,
    is_active,
    kernel,
    locate,
    maximum,
)


class Twin:
    """One of the two grids, with some particles. The dense one keeps its activity in a field."""

    def __init__(self, device, shape, periodic, points, width, *, sparse):
        base, vector = GRIDS[len(shape)], Vec[Literal[len(shape)], Int32]
        self.Cells = types.new_class("Cells", (base,), {"periodic": periodic, "sparse": sparse})
        self.Points = types.new_class("Points", (Relation,))
        self.a, self.b, self.top = (Field(self.Cells, Int32) for _ in range(3))
        self.v, self.small = Field(self.Cells, Vec3i), Field(self.Cells, UInt8)
        self.on, self.wanted = Field(self.Cells, Bool), Field(self.Cells, Bool)
        self.at, self.seen = Field(self.Points, vector), Field(self.Points, Int32)
        self.store, self.is_sparse, self.total = eager_store(device, width), sparse, Global(Int64)
        self.cells = self.store.add(self.Cells, shape)
        self.points = self.store.add(self.Points, len(points))
        self.store[self.at] = points

    def is_active(self, cell):
        return is_active(cell) if self.is_sparse else self.on[cell]

    def touched(self, cell):
        if not self.is_sparse:
            self.wanted[cell] |= True

    def active(self):
        return self.cells if self.is_sparse else self.cells.where(self.store[self.on])

    def run(self, function, over, *, in_graph):
        if in_graph:
            graph = Graph(self.store)
            graph.call(function, over, self)
            graph.run()
        else:
            function(over, self)
        if not self.is_sparse:
            self.store[self.on] = self.store[self.on] | self.store[self.wanted]
            self.store[self.wanted] = False

    def activate(self, coordinates):
        if self.is_sparse:
            self.store.activate(self.Cells, coordinates)
        else:
            on = self.store[self.on].copy()
            on[tuple(coordinates.T)] = True
            self.store[self.on] = on

    def load(self, field, values):
        self.store.load_part(field, self.active().ids(), values)

    def delete(self, mask):
        going = self.active().where(mask) if mask.size else self.active()
        if self.is_sparse:
            self.store.delete(going)
        for field in () if self.is_sparse else (self.a, self.b, self.top, self.v, self.small):
            self.store.load_part(field, going.ids(), 0)
        if not self.is_sparse:
            self.store.load_part(self.on, going.ids(), False)

    def state(self):
        store, active = self.store, self.active()
        fields = self.a, self.b, self.top, self.v, self.small
        values = [store.read_part(field, active.ids()) for field in fields]
        return [store.coordinates(active), *values, store[self.seen], store[self.total]]


def kernels(rng, axes):
    """Some that run over cells, and some over particles. Integers make the answers exact."""
    offsets = rng.integers(-2, 3, (4, axes)).tolist() + rng.integers(-9, 10, (1, axes)).tolist()
    first, width = int(rng.integers(-2, 1)), int(rng.integers(2, 6 - axes // 3))
    patch = list(itertools.product(range(first, first + width), repeat=axes))[:: max(axes - 1, 1)]
    vector = Vec[Literal[axes], Int32]
    matrix, shift = rng.integers(-2, 3, (axes, axes)).tolist(), offsets[0]

    @kernel
    def stencil(c, t) -> None:
        near = [c(*offset) for offset in offsets] + [c(*offsets[0])(*offsets[1])]
        total = sum(k * t.a[n] + t.v[n].y + Int32(t.small[n]) for k, n in enumerate(near, 1))
        t.b[c] = total % 1000 + sum(2**k for k, n in enumerate(near) if t.is_active(n))
        t.total.value += Int64(index(near[2]).x * grid_size(c)[1 % axes] + t.a[c])

    @kernel
    def walk(c, t) -> None:
        at = affine(t.Cells, matrix, shift, c) if t.a[c] % 2 else c
        for _ in range(t.a[c] % 4):
            at = at(*offsets[1]) if t.a[at] % 3 else at(*[t.a[c] - 50] * axes)
        t.b[c] = t.a[at] + index(at)[1 % axes] + (1000 if at == c(*offsets[1]) else 0)

    @kernel
    def dilate(c, t) -> None:
        t.a[c] += 1
        for offset in offsets[:2]:
            activate(c(*offset))
            t.touched(c(*offset))
        if t.a[c] % 5 == 0 and not t.is_active(c(*offsets[4])):
            t.top[c(*offsets[4])] = maximum(t.top[c(*offsets[4])], t.a[c] - 20)
            t.touched(c(*offsets[4]))

    @kernel
    def deposit(p, t) -> None:
        t.at[p] += vector(*offsets[2])
        for k, offset in enumerate(patch):
            cell = locate(t.Cells, t.at[p] + vector(*offset))
            t.a[cell] += k
            t.v[cell] += Vec3i(1, k, index(cell).x)
            t.touched(cell)

    @kernel
    def gather(p, t) -> None:
        cells = [locate(t.Cells, t.at[p])(*offset) for offset in patch]
        t.seen[p] = sum(k * t.v[c].y + Int32(t.is_active(c)) for k, c in enumerate(cells))

    return [stencil, walk, dilate], [deposit, gather]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(5))
def test_a_sparse_grid_equals_a_dense_one(device, seed, monkeypatch):
    if seed % 4 < 2:  # so that small grids have several levels of pages
        monkeypatch.setattr("relalg.staging.ir.sparse._MOST_TOP_PAGES", 1)
    rng = np.random.default_rng(seed)
    axes = 3 - seed % 2 if seed % 5 < 3 else 1
    sizes = {1: [5, 64, 200, 4160, 9001], 2: [1, 16, 21, 70, 72], 3: [3, 8, 13, 20, 24]}[axes]
    shape = tuple(rng.choice(sizes, axes).tolist())
    periodic = tuple((rng.random(axes) < 0.5).tolist())
    points = rng.integers(-3, np.add(shape, 3), (7, axes))
    points[0] = 2**31 - 2
    twins = [
        Twin(device if x else "python", shape, periodic, points, WIDTHS[2 - seed % 3], sparse=x)
        for x in (True, False)
    ]
    on_cells, on_points = kernels(rng, axes)
    start = rng.integers(0, shape, (3, 1, axes)) + rng.integers(0, 4, (12, axes))
    for twin in twins:
        twin.activate((start % shape).reshape(-1, axes))
    steps = [*on_cells, *on_points, None, on_cells[0]]
    for step in [steps[i] for i in rng.permutation(len(steps))]:
        count, in_graph = len(twins[0].cells), rng.random() < 0.3
        values, mask = rng.integers(0, 100, (2, count)), rng.random(count) < 0.7
        is_subset = rng.random() < 0.3
        for twin in twins:
            twin.load(twin.a, values[0])
            twin.load(twin.small, values[1])
            if step is None:
                twin.delete(mask)
            elif step in on_points:
                twin.run(step, twin.points, in_graph=in_graph)
            else:
                over = twin.active().where(mask) if is_subset else twin.active()
                twin.run(step, over, in_graph=in_graph)
        for sparse, dense in zip(*(twin.state() for twin in twins), strict=True):
            np.testing.assert_array_equal(sparse, dense, f"after {step}")
