"""A sweep over large planes runs in strips, prefetches its foremost lines and skips the caches."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store

from relalg import Field, Float32, Float64, Global, Grid3, Int32, Row, Store, Vec2d, index, kernel
from relalg.backends.cpu import device
from relalg.backends.cpu.grids.streams import leading_accesses
from relalg.backends.cpu.runtime.launch import BoundTask
from relalg.backends.memory import BLOCK

visits = Global(Int32)


class Cells(Grid3):
    u: Field[Cells, Float32]
    v: Field[Cells, Float32]
    pair: Field[Cells, Vec2d]
    count: Field[Cells, Float64]


@kernel
def smooth(c: Row[Cells]) -> None:
    c.v = c(-1, 0, 0).u + c(1, 0, 0).u + c(0, -1, 0).u + c(0, 1, 0).u + c(0, 0, 1).u
    visits.value += 1 + index(c).y


@kernel
def slide(c: Row[Cells]) -> None:
    c.v = c(0, 1, 0).u + c.u


@pytest.fixture
def bound(monkeypatch):
    """Has each task that is bound."""
    made, make = [], BoundTask.__init__
    monkeypatch.setattr(BoundTask, "__init__", lambda *args: made.append(args[0]) or make(*args))
    return made


@pytest.mark.parametrize(
    ("sweep", "shape", "is_cut"),
    [(smooth, (4, 700, 700), True), (smooth, (9, 200, 200), False), (slide, (4, 700, 700), False)],
)
def test_only_planes_that_outgrow_the_cache_are_cut(sweep, shape, is_cut):
    assert ("strips along" in sweep.explain(Store(threads=2).add(Cells, shape))) == is_cut


def test_each_thread_takes_its_rows_strip_by_strip(bound):
    store, shape = cpu_store(threads=2), (4, 6, BLOCK)
    cells, mask = store.add(Cells, shape), np.random.default_rng(0).random(shape) < 0.7
    smooth(cells.where(mask))
    half = [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]
    assert bound[-1].plan.division.rows.blocks.tolist() == [*half, *np.add(half, 12)]
    assert store[visits] == (1 + np.indices(shape)[1])[mask].sum()


def test_a_field_is_prefetched_at_its_foremost_line_unless_streams_are_few(bound):
    cells = cpu_store().add(Cells, (4, 6, 50))
    smooth(cells), slide(cells)
    many, few = map(leading_accesses, {each.task.program: None for each in bound})
    assert {str(node.column): lines for node, lines in many.items()} == {
        "Cells.u": (1, 0),
        "Cells.v": (0, 0),
    }
    assert not few
    assert "llvm.prefetch" in smooth.explain(cells, code="llvm")


@kernel
def derive(c: Row[Cells]) -> None:
    c.v, c.pair = c(0, 0, 1).u, Vec2d(Float64(c(1, 0, 0).u), c.count)
    c.count += 1


@pytest.mark.parametrize("length", [48, 131, 50])
@pytest.mark.parametrize("width", WIDTHS)
def test_fields_that_are_only_written_skip_the_caches(width, length, monkeypatch):
    store = cpu_store(width)
    cells = store.add(Cells, (3, 2, length))
    assert "nontemporal" not in derive.explain(cells, code="llvm")
    monkeypatch.setattr(device, "UNCACHED", 0)
    store[Cells.u] = store[Cells.count] = u = np.arange(6 * length).reshape(3, 2, -1)
    derive(cells)
    assert (store[Cells.v] == u.take(np.arange(length) + 1, 2, mode="clip")).all()
    assert (store[Cells.pair] == np.stack([u[[1, 2, 2]], u], -1)).all()
    assert (store[Cells.count] == u + 1).all()
    stores = derive.explain(cells, code="llvm").splitlines()
    kinds = {line.split()[3] for line in stores if "nontemporal" in line}
    whole_lines = {4: set(), 8: {"double>"}, 16: {"double>", "float>"}}
    assert kinds == (set() if length == 50 else whole_lines[width])


@pytest.mark.parametrize("ending", ["otherwise", "nothing", "a read", "a loop"])
def test_a_field_that_every_path_writes_is_not_loaded(ending, monkeypatch):
    @kernel
    def choose(c: Row[Cells]) -> None:
        if c.count == 0:
            c.v = 1
            return
        if c.count == 1:
            c.v = 2
        elif ending == "otherwise":
            c.v = 3
        elif ending == "a read":
            c.v += 3
        elif ending == "a loop":
            for _ in range(Int32(c.count) - 2):
                c.v = 3

    monkeypatch.setattr(device, "UNCACHED", 0)
    store, counts = cpu_store(16), np.arange(48).reshape(1, 1, 48) % 4
    cells = store.add(Cells, counts.shape)
    store[Cells.count], store[Cells.v] = counts, 7
    choose(cells)
    rest = {"otherwise": [3, 3], "nothing": [7, 7], "a read": [10, 10], "a loop": [7, 3]}[ending]
    assert (store[Cells.v] == np.array([1, 2, *rest])[counts]).all()
    assert ("nontemporal" in choose.explain(cells, code="llvm")) == (ending == "otherwise")
