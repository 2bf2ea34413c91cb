"""Random kernels that scatter at fixed offsets, or whose adjoints do, with answers from NumPy."""

import numpy as np
import pytest

from relalg import (
    Field,
    Float32,
    Global,
    Graph,
    Int32,
    Row,
    Vec2f,
    gradient,
    index,
    kernel,
    minimum,
)
from support.grid_reads import GRIDS

STEPS = 3
loss = Global(Float32)
total = Global(Int32)


def followed(cell, path):
    for step in path:
        cell = cell(*step)
    return cell


class Scatters:
    """Each cell sends small whole numbers along some paths, so every order gives one sum."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        axes = int(rng.choice([1, 2, 2, 3]))
        self.shape = (*rng.choice([1, 2, 3, 7], axes - 1), rng.choice([1, 2, 4, 19, 70, 150]))
        self.periodic = tuple(bool(x) for x in rng.random(axes) < 0.3)

        def path():
            moves = [-1, 0, 1] if axes == 3 else [-2, -1, -1, 0, 0, 1, 1, 2]
            return rng.choice(moves, (rng.choice([1, 1, 2, 5 - axes]), axes)).tolist()

        self.sends = sends = [(path(), path(), int(rng.integers(4))) for _ in range(1 + seed % 3)]
        self.leaves = leaves = seed % 4 == 1

        class Cells(GRIDS[axes], periodic=self.periodic):
            u: "Field[Cells, Int32]"
            own: "Field[Cells, Int32]"
            least: "Field[Cells, Int32]"
            du: "Field[Cells, Vec2f]"

        @kernel
        def push(c: Row[Cells], factor: int) -> None:
            c.own = factor * c.u
            total.value += c.u
            c.du[0] -= 1
            if leaves and c.u == 5:
                return
            for k, (to, source, when) in enumerate(sends):
                value = c.own + followed(c, source).u + Int32(index(c)[k % axes])
                if when < 2 or (c.u > 1 if when == 2 else index(c)[-1] != 1):
                    followed(c, to).du[k % 2] += Float32(value)
                    if when == 1:
                        followed(c, to).least = minimum(followed(c, to).least, value)

        self.cells, self.kernel = Cells, push
        self.u = rng.integers(6, size=self.shape)
        self.chosen = np.ones(self.shape, bool)
        if seed % 5 == 0:
            self.chosen[..., : self.shape[-1] // 10] = self.chosen[..., 148:] = False
            self.chosen[6:7] &= axes == 1

    def reached(self, at, path):
        for step in path:
            moved = at + step
            at = np.where(self.periodic, moved % self.shape, moved.clip(0, np.add(self.shape, -1)))
        return tuple(at.T)

    def expected(self):
        du, least = np.zeros((*self.shape, 2)), np.full(self.shape, 9)
        du[self.chosen, 0] -= 1
        for k, (to, source, when) in enumerate(self.sends):
            tests = True, True, self.u > 1, np.indices(self.shape)[-1] != 1
            at = np.argwhere(self.chosen & tests[when] & ~(self.leaves & (self.u == 5)))
            value = 3 * self.u[tuple(at.T)] + self.u[self.reached(at, source)]
            value += at[:, k % len(self.shape)]
            np.add.at(du[..., k % 2], self.reached(at, to), value)
            if when == 1:
                np.minimum.at(least, self.reached(at, to), value)
        return du, least, np.where(self.chosen, 3 * self.u, -1), self.u[self.chosen].sum()

    def check(self, store):
        cells = self.cells
        rows = store.add(cells, self.shape)
        rows = rows if self.chosen.all() else rows.where(self.chosen)
        store[cells.u], store[cells.least], store[cells.own] = self.u, 9, -1
        self.kernel(rows, 3)
        found = store[cells.du], store[cells.least], store[cells.own], store[total]
        for each, expected in zip(found, self.expected(), strict=True):
            np.testing.assert_array_equal(each, expected)
        return rows


class Leapfrog:
    """A nonlinear stencil that replaces one of its fields, on all cells, a box or any subset."""

    def __init__(self, seed):
        rng, axes = np.random.default_rng(seed), 1 + seed % 3
        self.shape = (*rng.choice([1, 2, 5], axes - 1), rng.choice([3, 20, 135]))
        self.periodic = tuple(bool(x) for x in rng.random(axes) < 0.3)
        self.offsets = offsets = rng.integers(-1, 2, (3, axes)).tolist()
        self.chosen = np.ones(self.shape, bool)
        if seed % 4 == 1:
            self.chosen[..., -1] = False
        elif seed % 4 > 1:
            self.chosen = rng.random(self.shape) < (0.8 if seed % 4 == 2 else 0.3)
        self.start, self.direction = rng.uniform(-1, 1, (2, 3, *self.shape)).astype(np.float32)

        class Cells(GRIDS[axes], periodic=self.periodic):
            before: "Field[Cells, Float32]"
            u: "Field[Cells, Float32]"
            k: "Field[Cells, Float32]"

        @kernel
        def leap(c: Row[Cells]) -> None:
            a, b, d = (c(*offset) for offset in offsets)
            c.before = c.u - 0.5 * c.before + c.k * (a.u - b.u) + 0.25 * d.k * a.u

        @kernel
        def measure(c: Row[Cells]) -> None:
            loss.value += c.u * c.u + c.before

        self.cells, self.leap, self.measure = Cells, leap, measure

    def read(self, values, offset):
        for axis, (step, size) in enumerate(zip(offset, self.shape, strict=True)):
            mode = "wrap" if self.periodic[axis] else "clip"
            values = values.take(np.arange(size) + step, axis, mode=mode)
        return values

    def expected(self):
        before, u, k = self.start + 1e-20j * self.direction.astype(float)
        for _ in range(STEPS):
            a, b, d = map(self.read, (u, u, k), self.offsets)
            new = u - 0.5 * before + k * (a - b) + 0.25 * d * a
            before, u = u, np.where(self.chosen, new, before)
        return u.real, (u * u + before).sum().imag * 1e20

    def check(self, store):
        cells, fields = store.add(self.cells, self.shape), self.cells
        rows, graph = cells if self.chosen.all() else cells.where(self.chosen), Graph(store)
        with graph.repeat(STEPS):
            graph.call(self.leap, rows)
            graph.swap(fields.before, fields.u)
        graph.call(self.measure, cells)
        d = gradient(store, graph, loss, wrt := [fields.before, fields.u, fields.k])
        for _ in range(2):  # the second run finds the spare fields full
            for field, values in zip(wrt, self.start, strict=True):
                store[field] = values
            d.run()
            terms = np.array([store[d[x]] for x in wrt]) * self.direction.astype(float)
            u, slope = self.expected()
            np.testing.assert_allclose(store[fields.u], u, atol=1e-5)
            assert terms.sum() == pytest.approx(slope, abs=1e-6 * np.abs(terms).sum())
        return d
