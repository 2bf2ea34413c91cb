"""Gradients of stencils, whose adjoints are gathers, against complex steps in NumPy."""

import numpy as np
import pytest
from support.devices import eager_store
from support.grid_reads import GRIDS
from support.seeds import seeds
from support.stencils import Leapfrog

from relalg import Field, Float32, Global, Graph, Row, gradient, index, kernel, locate
from relalg.runtime.steps import staged

loss = Global(Float32)


@pytest.mark.parametrize("seed", seeds(8))
def test_random_stencils(device, seed):
    case = Leapfrog(seed)
    d = case.check(eager_store(device))
    if device != "python" and case.chosen.mean() > 0.5:
        tasks = [task for x in d._runner.segments for task in x._tasks.values()]
        accesses = [x for task in tasks for x in task.effects.accesses if x.reduces]
        assert {access.target.name for access in accesses} == {"loss"}


class Transfers:
    """A grid reads a finer, a coarser or an equal one, whose size need not suit it."""

    def __init__(self, seed):
        rng, axes = np.random.default_rng(seed), 1 + seed % 3
        ratios = [[(2, 1), (3, 1), (1, 1)], [(1, 2), (1, 3), (1, 4), (1, 1)], [(2, 1), (1, 2)]]
        choices = ratios[seed // 3 % 3] if axes < 3 else [(2, 1), (1, 2), (1, 1)]
        strides, divisors = np.transpose(
            [choices[i] for i in rng.integers(len(choices), size=axes)]
        )
        self.shape = np.array([*rng.choice([1, 2, 4], axes - 1), rng.choice([2, 12, 70])])
        misfit = rng.choice([0, 0, 0, 1, -1, -5, 9], axes)
        self.other = np.maximum(-(-self.shape * strides // divisors) + misfit, 1)
        self.periodic = tuple(bool(x) for x in rng.random(axes) < 0.3)
        self.ratio, self.moves = (
            (strides, divisors),
            rng.integers(-1, 2, (2, 2, axes)) * (seed % 4 > 0),
        )
        ratio, moves = [x.tolist() for x in self.ratio], self.moves.tolist()

        class Other(GRIDS[axes], periodic=self.periodic):
            u: "Field[Other, Float32]"

        class Cells(GRIDS[axes]):
            v: "Field[Cells, Float32]"

        def reached(c, shift, step):
            i, terms = index(c), enumerate(zip(*ratio, shift, strict=True))
            at = [(i[n] * k + b) // q if q > 1 else i[n] * k + b for n, (k, q, b) in terms]
            return locate(Other, type(i)(*at))(*step)

        @kernel
        def fetch(c: Row[Cells]) -> None:
            a, b = (reached(c, *move) for move in moves)
            c.v = a.u * b.u + c.v * a.u

        @kernel
        def measure(c: Row[Cells]) -> None:
            loss.value += c.v * c.v

        self.tables, self.kernels = (Cells, Other), (fetch, measure)

    def expected(self, u, v):
        def fitted(at):
            return np.where(self.periodic, at % self.other, at.clip(0, self.other - 1))

        cells, (strides, divisors) = np.argwhere(np.ones(self.shape)), self.ratio
        a, b = (
            tuple(fitted(fitted((cells * strides + x) // divisors) + y).T) for x, y in self.moves
        )
        seed, du = 2 * (u[a] * u[b] + v.ravel() * u[a]), np.zeros(u.shape)
        np.add.at(du, a, seed * (u[b] + v.ravel()))
        np.add.at(du, b, seed * u[a])
        return du, (seed * u[a]).reshape(v.shape)


@pytest.mark.devices("cpu", "wgpu", "cuda")
@pytest.mark.parametrize("seed", seeds(9))
def test_random_transfers(device, seed):
    case, store, rng = Transfers(seed), eager_store(device), np.random.default_rng(seed)
    (own, other), graph = case.tables, Graph(store)
    cells, _ = store.add(own, tuple(case.shape)), store.add(other, tuple(case.other))
    store[other.u] = u = rng.integers(-2, 3, case.other)
    store[own.v] = v = rng.integers(-2, 3, case.shape)
    for each in case.kernels:
        graph.call(each, cells)
    d = gradient(store, graph, loss, [other.u, own.v])
    d.run()
    for field, expected in zip((other.u, own.v), case.expected(u, v), strict=True):
        np.testing.assert_array_equal(store[d[field]], expected)
    assert "adjoint of fetch on Other" in {x.stage().program.name for x in staged(d._steps())}
