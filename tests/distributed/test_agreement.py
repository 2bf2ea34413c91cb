"""Ranks may differ in all that a script cannot see, and are told of any other difference."""

from __future__ import annotations

import gc

import numpy as np
import pytest
from support.sheets import Nodes, sheet

from relalg import DataError, Field, Float64, Global, Graph, Grid2, Row, Store, kernel
from relalg.frontend import specialiser

pytestmark = pytest.mark.ranks(2)


class Cells(Grid2):
    heat: Field[Cells, Float64]


def test_data_is_compared_by_value_however_it_is_broadcast(comm):
    store, line = Store("python", comm=comm), np.array([1.0, np.nan, 1.0])
    store.add(Cells, (3, 3))
    for data in 7, line, line[:, None]:
        whole = np.broadcast_to(data, (3, 3))
        store[Cells.heat] = whole.copy() if comm.rank else data
        np.testing.assert_array_equal(store[Cells.heat], whole)
    with pytest.raises(DataError, match="have different data"):
        store[Cells.heat] = line if comm.rank else line[:, None]


def test_ranks_that_pin_different_fields_are_told(comm):
    store = Store("python", comm=comm)
    sheet(store, 4)
    store.add(Cells, (3, 3))
    with pytest.raises(DataError, match=r"Cells\.heat to aos, but rank 1 .* Nodes\.x to aos"):
        store.pin_layout(Nodes.x if comm.rank else Cells.heat, "aos")


def test_one_rank_may_collect_dropped_fields_long_before_another(comm):
    @kernel
    def bump(n: Row[Nodes], field: Field[Nodes, Float64]) -> None:
        field[n] += 1

    store, garbage = Store("python", comm=comm), []
    nodes, _ = sheet(store, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(specialiser, "_MOST_VARIANTS", 3)
        for _ in range(6):
            garbage.append(Field(Nodes, Float64))
            bump(nodes, garbage[-1])
            bump(nodes, Nodes.y)
            if comm.rank == 0:
                garbage.clear()
                gc.collect()
    assert (store[Nodes.y] == 6).all()


def test_a_global_that_starts_at_another_value_on_each_rank_is_refused(comm):
    rate = Global(Float64, comm.rank)

    @kernel
    def fill(n: Row[Nodes]) -> None:
        n.y = rate.value

    def double() -> None:
        rate.value *= 2

    store = Store("python", comm=comm)
    nodes, _ = sheet(store, 4)
    with pytest.raises(DataError, match="different data while preparing to launch fill"):
        fill(nodes)
    (graph := Graph(store)).scalar(double)
    graph.run()
    with pytest.raises(DataError, match="can no longer be used"):
        store[Nodes.y]


def test_a_rank_that_picks_another_store_is_told(comm):
    stores = [Store("python", comm=comm) for _ in range(2)]
    for heat, store in enumerate(stores):
        store.add(Cells, (4, 4))
        store[Cells.heat] = heat
    with pytest.raises(DataError, match=r"0 and 1 are reading Cells\.heat on different stores"):
        stores[comm.rank][Cells.heat]
    assert stores[1][Cells.heat].all()
