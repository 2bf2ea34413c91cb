"""A sweep over large planes runs in strips, and prefetches only its foremost lines."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import cpu_store

from relalg import Field, Float32, Global, Grid3, Int32, Row, Store, index, kernel
from relalg.backends.cpu.launch import BoundTask
from relalg.backends.cpu.streams import leading_accesses
from relalg.backends.memory import BLOCK

visits = Global(Int32)


class Cells(Grid3):
    u: Field[Cells, Float32]
    v: Field[Cells, Float32]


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
    many, few = (leading_accesses(each.task.program) for each in bound)
    assert {str(node.column): lines for node, lines in many.items()} == {
        "Cells.u": (1, 0),
        "Cells.v": (0, 0),
    }
    assert not few
    assert "llvm.prefetch" in smooth.explain(cells, code="llvm")
