"""Large launches go up and down their table in turn, where that cannot show."""

from __future__ import annotations

import numpy as np

from relalg import Field, Float32, Global, Grid2, Row, Store, kernel
from relalg.backends.cpu.schedule import Division
from relalg.backends.memory import Selection

SHAPE = 1001, 999


class Cells(Grid2, periodic=True):
    u: Field[Cells, Float32]
    v: Field[Cells, Float32]


def filled():
    store = Store(threads=2)
    cells = store.add(Cells, SHAPE)
    store[Cells.u] = u = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    return store, cells, u


def test_each_part_keeps_its_blocks_and_begins_near_its_end():
    forwards = Division.even(Selection.first(16 * 3200 - 5), 2)
    blocks, masks = forwards.backwards().rows
    assert [blocks[0], blocks[1600]] == [1500, 3100]
    assert (np.sort(blocks[:1600]) == np.arange(1600)).all()
    assert (masks[np.argsort(blocks)] == forwards.rows.masks).all()


def test_both_directions_run_each_row_of_a_subset_once(monkeypatch):
    backwards, made = Division.backwards, []
    monkeypatch.setattr(Division, "backwards", lambda x: made.append(x) or backwards(x))
    store, cells, u = filled()

    @kernel
    def add(c: Row[Cells]) -> None:
        c.v += c(1, -1).u

    chosen, want = cells.where(u > -1), np.zeros_like(u)
    for _ in range(3):
        add(chosen)
        want += np.where(u > -1, np.roll(u, (-1, 1), (0, 1)), 0)
        assert (store[Cells.v] == want).all()
    assert made


def test_a_sum_has_the_same_bits_at_each_launch():
    store, cells, _ = filled()
    total, found = Global(Float32), set()

    @kernel
    def add_up(c: Row[Cells]) -> None:
        total.value += c.u

    for _ in range(3):
        store[total] = 0
        add_up(cells)
        found.add(float(store[total]))
    assert len(found) == 1
