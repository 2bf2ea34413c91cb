"""A rank's box of a periodic grid, where that passes the grid's end."""

from __future__ import annotations

import numpy as np
import pytest
from support.sheets import both

from relalg import Field, Grid2, Int32, Query, Relation, Row, kernel, row_id

pytestmark = pytest.mark.ranks(3)
SHAPE = 24, 2


class Cells(Grid2, periodic=True):
    seen: Field[Cells, Int32]
    zone: Field[Cells, Row[Zones]]


class Zones(Relation):
    order: Field[Zones, Int32]
    cells: Query[Zones, Cells] = Query(lambda cell: cell.zone)


def test_an_offset_that_goes_round_the_outside_of_the_box(comm):
    @kernel
    def look(c: Row[Cells]) -> None:
        c.seen = 100 * row_id(c(23, 0)) + row_id(c(-46, 1))

    stores = both(comm)
    for store in stores:
        look(store.add(Cells, SHAPE))
    np.testing.assert_array_equal(*(store[Cells.seen] for store in stores))


def test_a_query_finds_the_cells_at_both_ends_in_order(comm):
    @kernel
    def visit(zone: Row[Zones]) -> None:
        for cell in zone.cells:
            zone.order = 31 * zone.order + row_id(cell)

    stores = both(comm)
    for store in stores:
        store.add(Cells, SHAPE)
        zones = store.add(Zones, 6)
        store[Cells.zone] = (np.arange(24)[:, None] + 2) % 24 // 4
        visit(zones)
    np.testing.assert_array_equal(*(store[Zones.order] for store in stores))


def test_ghosts_are_fetched_again_once_the_box_has_grown(comm):
    height = Field(Cells, Int32)

    @kernel
    def near(c: Row[Cells]) -> None:
        c.seen += height[c(1, 0)]

    @kernel
    def far(c: Row[Cells]) -> None:
        c.seen += row_id(c(3, 0))

    stores = both(comm)
    for store in stores:
        cells = store.add(Cells, SHAPE)
        store[height] = np.arange(1, 25)[:, None]
        for launch in near, far, near:
            launch(cells)
    np.testing.assert_array_equal(*(store[Cells.seen] for store in stores))
