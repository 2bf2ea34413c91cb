"""Halos where lines have no padding, fields lie in planes, and bytes take wider vectors."""

from __future__ import annotations

import numpy as np
import pytest
from support.grid_reads import shifted

from relalg import (
    Field,
    Grid1,
    Grid3,
    Int32,
    Row,
    Store,
    UInt8,
    Vec2,
    affine,
    index,
    kernel,
    locate,
)

PERIODIC = True, False, True


class Cells(Grid3, periodic=PERIODIC):
    old: Field[Cells, Vec2[UInt8]]
    new: Field[Cells, Vec2[UInt8]]
    total: Field[Cells, Int32]


@kernel
def mix(c: Row[Cells]) -> None:
    if index(c).z > 0:
        c.new = c(1, 0, -1).old + c(0, -1, 2).old
    else:
        c.new = c(-1, 1, 0).old


@kernel
def push(c: Row[Cells]) -> None:
    c(1, 1, -1).total += Int32(c.old.x)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shape", [(40, 3, 1), (9, 11, 3), (4, 5, 17), (2, 2, 380)])
def test_stencils_and_scatters_equal_numpys(comm, shape):
    store, (i, j, k) = Store(comm=comm), np.indices(shape)
    cells = store.add(Cells, shape)
    store[Cells.old] = values = np.random.default_rng(0).integers(0, 99, (*shape, 2), np.uint8)
    for _ in range(3):
        mix(cells)
        store.swap(Cells.old, Cells.new)
        inside = shifted(values, (1, 0, -1), PERIODIC) + shifted(values, (0, -1, 2), PERIODIC)
        values = np.where(k[..., None] > 0, inside, shifted(values, (-1, 1, 0), PERIODIC))
    push(cells)
    total = np.zeros(shape, int)
    targets = (i + 1) % shape[0], np.minimum(j + 1, shape[1] - 1), (k - 1) % shape[2]
    np.add.at(total, targets, values[..., 0])
    np.testing.assert_array_equal(store[Cells.old], values)
    np.testing.assert_array_equal(store[Cells.total], total)


@pytest.mark.parametrize(("size", "wraps"), [(2, True), (29, False), (700, True)])
def test_a_grid_of_one_axis(comm, size, wraps):
    class Line(Grid1, periodic=wraps):
        u: Field[Line, Int32]
        v: Field[Line, Int32]

    @kernel
    def step(c: Row[Line]) -> None:
        c.v = (c(-2).u + c(1).u + locate(Line, index(c).x + c.u % 5).u) % 99

    @kernel
    def project(c: Row[Cells]) -> None:
        cell = affine(Line, [[0, 0, 1]], [0], c)
        c.total = cell.u
        cell.v += 1

    store, x, mode = Store(comm=comm), np.arange(size), "wrap" if wraps else "clip"
    line, cells = store.add(Line, size), store.add(Cells, (6, 2, size))
    store[Line.u] = u = np.random.default_rng(0).integers(99, size=size)
    for _ in range(3):
        step(line)
        store.swap(Line.u, Line.v)
        u, v = sum(u.take(x + k, mode=mode) for k in (-2, 1, u % 5)) % 99, u
    project(cells)
    np.testing.assert_array_equal(store[Cells.total], np.broadcast_to(u, (6, 2, size)))
    np.testing.assert_array_equal(store[Line.v], v + 12)
