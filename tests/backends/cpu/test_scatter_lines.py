"""Stencils that scatter into their neighbours equal NumPy."""

from typing import Literal

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store
from support.grid_reads import GRIDS
from support.seeds import seeds

from relalg import (
    Bool,
    Field,
    Float32,
    Float64,
    Int64,
    Row,
    UInt8,
    Vec,
    export,
    kernel,
    maximum,
)
from relalg.backends.cpu.reductions import scatter_lines
from relalg.backends.cpu.runtime import scatter_strategy
from relalg.backends.memory import BLOCK


class Pushes:
    def __init__(self, offsets, scalar=Float32, length=1, *, periodic=False):
        vector = Vec[Literal[length], scalar]

        class Cells(GRIDS[len(offsets[0])], periodic=periodic):
            u: "Field[Cells, vector]"
            du: "Field[Cells, vector]"
            peak: "Field[Cells, scalar]"
            seen: "Field[Cells, Bool]"

        @kernel
        def push(c: Row[Cells]) -> None:
            for k, offset in enumerate(offsets):
                cell = c(*offset)
                cell.du[k % length] += c.u[0]
                cell.peak = maximum(cell.peak, c.u[-1])
            if c.u[0] == 3:
                cell.du += c.u
                cell.seen |= c.u[-1] > 2

        self.cells, self.kernel, self.offsets, self.periodic = Cells, push, offsets, periodic

    def check(self, store, chosen, rng):
        cells, shape = self.cells, chosen.shape
        rows = store.add(cells, shape)
        rows = rows if chosen.all() else rows.where(chosen)
        du, peak, seen = (store[x].copy() for x in (cells.du, cells.peak, cells.seen))
        for _ in range(2):  # the second launch must find the accumulators cleared
            store[cells.u] = rng.integers(6, size=du.shape)
            self.kernel(rows)
            u = store[cells.u][chosen]
            for k, offset in enumerate(self.offsets):
                at = np.argwhere(chosen) + offset
                at = tuple((at % shape if self.periodic else at.clip(0, np.add(shape, -1))).T)
                np.add.at(du[..., k % u.shape[1]], at, u[:, 0])
                np.maximum.at(peak, at, u[:, -1])
            np.add.at(du, at, u * (u[:, :1] == 3))
            np.logical_or.at(seen, at, (u[:, 0] == 3) & (u[:, -1] > 2))
        for field, expected in (cells.du, du), (cells.peak, peak), (cells.seen, seen):
            np.testing.assert_array_equal(store[field], expected)
        return rows


@pytest.mark.parametrize("seed", seeds(18))
def test_random_stencils(seed):
    rng = np.random.default_rng(seed)
    outer = rng.choice([1, 2, 5, 9], rng.integers(1, 3) if seed % 18 < 12 else 0)
    shape = (*outer, rng.choice([1, 3, 8, 17, 32, 61, 150]))
    offsets = [
        (*rng.integers(-1, 2, len(outer)).tolist(), int(rng.choice([-1, 0, 1, 1, -2, 2, 7, -20])))
        for _ in range(rng.integers(1, 6))
    ]
    scalar, length = (Float32, Float64, Int64, UInt8)[seed % 4], int(rng.integers(1, 4))
    case = Pushes(offsets, scalar, length, periodic=bool(rng.integers(2)))
    way = rng.choice(scatter_strategy.STRATEGIES)
    store = cpu_store(WIDTHS[seed % 3], int(rng.choice([1, 3, 7])), way)
    case.check(store, rng.random(shape) < rng.choice([1, 0.9, 0.03]), rng)


def test_a_stencil_is_not_written_out_for_each_lane():
    case, rng = Pushes([(0, -1), (0, 1), (1, 0)], length=9), np.random.default_rng(0)
    rows = case.check(cpu_store(16, scatter="copies"), np.ones((5, 70), bool), rng)
    assert "fadd <4 x float>" not in case.kernel.explain(rows, code="llvm")
    assert "Cells.du is scattered into a copy" in case.kernel.explain(rows)


def test_chunks_of_one_colour_do_not_write_back_each_others_records(monkeypatch):
    plans, colours = [], scatter_strategy._colours

    def noted(*args):
        plans.append(colours(*args))
        return plans[-1]

    monkeypatch.setattr(scatter_strategy, "_colours", noted)
    store = cpu_store(16, 2, "colours")
    Pushes([(0, -1), (0, 1)]).check(store, np.ones((32, 2 * BLOCK), bool), np.random.default_rng(0))
    for phase in plans[0].phases:  # each part is a line of two blocks
        parts = sorted(part for share in phase for part in share)
        assert 2 * (np.diff(parts).min() - 1) >= 2 * scatter_lines.OVERREACH


@pytest.mark.slow
@pytest.mark.parametrize("way", ["copies", "gather"])
def test_an_exported_library_scatters_alike(tmp_path, way):
    case = Pushes([(0, -1), (0, 1), (1, 0)], length=3, periodic=True)
    store = cpu_store(scatter=way)
    rows = case.check(store, np.ones((23, 70), bool), np.random.default_rng(0))
    module = export.Module("pushes", store)
    module.kernel("push", case.kernel, rows)
    theirs = export.load(module.write(tmp_path)).store({"Cells": (23, 70)}, threads=3)
    theirs["Cells.u"], store[case.cells.du] = store[case.cells.u], 0
    theirs.run("push"), case.kernel(rows)
    np.testing.assert_array_equal(theirs["Cells.du"], store[case.cells.du])


@pytest.mark.parametrize("way", ["copies", "gather"])
def test_an_untouched_zero_keeps_its_sign(way):
    case, store = Pushes([(0, 1)]), cpu_store(scatter=way)
    rows = store.add(case.cells, (1, 9))
    store[case.cells.u], store[case.cells.du] = 1, -0.0
    case.kernel(rows)
    assert np.signbit(store[case.cells.du]).ravel().tolist() == [True] + [False] * 8
