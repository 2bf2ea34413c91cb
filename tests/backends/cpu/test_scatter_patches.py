"""Deposits on neighbouring cells, and on a few cells of a large grid, equal NumPy's."""

import itertools
from typing import Literal

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store
from support.grid_reads import GRIDS
from support.seeds import seeds

from relalg import (
    Field,
    Float32,
    Float64,
    Int32,
    Int64,
    Relation,
    Row,
    Vec,
    clamp,
    export,
    kernel,
    locate,
    maximum,
)


class Deposits:
    """Particles that each reduce small whole numbers, so that any order gives the same bits."""

    def __init__(self, shape, offsets, scalar=Float32, length=3, *, periodic=False, way="locate"):
        self.shape, self.offsets, self.periodic, self.way = shape, offsets, periodic, way
        point, vector = Vec[Literal[len(shape)], Int32], Vec[Literal[length], scalar]

        class Nodes(GRIDS[len(shape)], periodic=periodic):
            mass: "Field[Nodes, scalar]"
            flow: "Field[Nodes, vector]"
            peak: "Field[Nodes, scalar]"

        class Particles(Relation):
            at: "Field[Particles, point]"
            load: "Field[Particles, vector]"

        def cell(at, offset):
            if way == "neighbour":
                return locate(Nodes, at)(*offset)
            moved = at + point(*offset)
            if way == "by hand":
                pairs = zip(moved, shape, strict=True)
                moved = point(*(x % n if periodic else clamp(x, 0, n - 1) for x, n in pairs))
            return locate(Nodes, moved)

        @kernel
        def deposit(p: Row[Particles]) -> None:
            if p.load[0] != 1:
                for k, offset in enumerate(offsets):
                    node = cell(p.at, offset)
                    node.mass += p.load[-1] + k
                    node.peak = maximum(node.peak, p.load[0] - k)
                    if k % 4:
                        node.flow += p.load * k

        self.nodes, self.particles, self.kernel = Nodes, Particles, deposit

    def _fitted(self, at):
        return at % self.shape if self.periodic else np.clip(at, 0, np.subtract(self.shape, 1))

    def check(self, store, count, rng):
        nodes, particles = self.nodes, self.particles
        store.add(nodes, self.shape)
        rows = store.add(particles, count)
        store[nodes.mass], store[nodes.peak] = 5, -9
        mass, flow, peak = (store[x].copy() for x in (nodes.mass, nodes.flow, nodes.peak))
        for _ in range(2):  # the second launch must find the accumulators cleared
            at = rng.integers(-2, np.add(self.shape, 2), (count, len(self.shape)))
            load = rng.integers(-3, 4, store[particles.load].shape)
            store[particles.at], store[particles.load] = at, load
            self.kernel(rows)
            at, load = at[load[:, 0] != 1], load[load[:, 0] != 1]
            for k, offset in enumerate(self.offsets):
                start = self._fitted(at) if self.way == "neighbour" else at
                cells = tuple(self._fitted(start + offset).T)
                np.add.at(mass, cells, load[:, -1] + k)
                np.maximum.at(peak, cells, load[:, 0] - k)
                np.add.at(flow, cells, load * k * bool(k % 4))
        for field, expected in (nodes.mass, mass), (nodes.flow, flow), (nodes.peak, peak):
            np.testing.assert_array_equal(store[field], expected)
        return rows


def box(*sides):
    return list(itertools.product(*(range(-1, side - 1) for side in sides)))


@pytest.mark.parametrize("seed", seeds(18))
def test_random_patches(seed):
    rng = np.random.default_rng(seed)
    axes = rng.integers(2, 4) if seed % 18 < 12 else 1
    shape = tuple(rng.choice([1, 2, 3, 7, 16, 21, 40], axes, p=[0.05] * 3 + [0.25, 0.2, 0.2, 0.2]))
    whole = box(*rng.integers(2, 4, axes - 1), rng.integers(2, 6))
    offsets = [whole[i] for i in rng.permutation(len(whole))[: rng.integers(5, 14)]]
    case = Deposits(
        tuple(map(int, shape)),
        offsets,
        (Float32, Float64, Int32, Int64)[seed % 4],
        int(rng.integers(1, 6)),
        periodic=bool(rng.integers(2)),
        way=("locate", "neighbour", "by hand")[rng.integers(3)],
    )
    case.check(cpu_store(WIDTHS[seed % 3], threads=int(rng.integers(1, 5))), 333, rng)


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["locate", "neighbour", "by hand"])
def test_a_patch_is_not_written_out_for_each_lane(way):
    case = Deposits((20, 30), box(3, 3), way=way)
    rows = case.check(cpu_store(16), 100, np.random.default_rng(0))
    assert case.kernel.explain(rows, code="llvm").count("fadd <4 x float>") < 16 + 9 * 2


@pytest.mark.sampled
@pytest.mark.parametrize("threads", [3, 1])
@pytest.mark.parametrize("offsets", [box(2, 2), [(0, 0)]], ids=["patch", "cell"])
def test_few_rows_fold_only_what_they_touch(threads, offsets):
    case = Deposits((301, 203), offsets, length=1, periodic=True)
    rows = case.check(cpu_store(threads=threads), 150, np.random.default_rng(threads))
    assert "only touched rows are folded" in case.kernel.explain(rows)


@pytest.mark.slow
@pytest.mark.parametrize("count", [40, 5000])
def test_an_exported_library_deposits_alike(count, tmp_path):
    case, store = Deposits((301, 203), box(3, 3)), cpu_store()
    rows = case.check(store, count, np.random.default_rng(0))
    module = export.Module("deposits", store)
    module.kernel("deposit", case.kernel, rows)
    library = export.load(module.write(tmp_path))
    theirs = library.store({"Nodes": case.shape, "Particles": count}, threads=3)
    theirs["Particles.at"], theirs["Particles.load"] = store[case.particles.at], 2
    store[case.particles.load], store[case.nodes.flow] = 2, 0
    for _ in range(2):
        theirs.run("deposit"), case.kernel(rows)
    np.testing.assert_array_equal(theirs["Nodes.flow"], store[case.nodes.flow])


def test_explain_tells_of_threads_that_cannot_pay_for_a_copy():
    case, store = Deposits((401, 203), [(0, 0)]), cpu_store(threads=8)
    rows = case.check(store, 300, np.random.default_rng(0))
    assert "only 2 threads run, since each needs a copy of Nodes" in case.kernel.explain(rows)
