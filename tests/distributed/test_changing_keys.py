"""Keys that are written, swapped and copied between the launches that follow them."""

from __future__ import annotations

import numpy as np
import pytest
from support.sheets import Links, Nodes, both, sheet

from relalg import DataError, Field, Grid2, Int32, Relation, Row, Struct, kernel, row_id

pytestmark = pytest.mark.ranks(3)


class Hook(Struct):
    to: Row[Nodes] | None
    weight: Int32


class Cells(Grid2, periodic=True):
    height: Field[Cells, Int32]
    hits: Field[Cells, Int32]


class Pins(Relation):
    cell: Field[Pins, Row[Cells]]
    later: Field[Pins, Row[Cells]]
    seen: Field[Pins, Int32]


def test_structs_that_hold_keys(comm):
    first, second = Field(Nodes, Hook), Field(Nodes, Hook)

    @kernel
    def cast(n: Row[Nodes], turn: int) -> None:
        for link in n.links:
            if (row_id(link) + turn) % 3 == 0:
                first[n] = Hook(link.head, row_id(link))

    @kernel
    def reach(n: Row[Nodes]) -> None:
        if (near := first[n].to) is None:
            return
        if (far := first[near].to) is not None:
            second[n] = Hook(far, first[far].weight + first[near].weight)

    @kernel
    def weigh(link: Row[Links]) -> None:
        first[link.head].weight += 1

    def history(store):
        nodes, links = sheet(store, 7)
        for turn in range(2):
            for change in (
                lambda turn=turn: cast(nodes, turn),
                lambda: weigh(links),
                lambda: store.swap(first, second),
                lambda: store.copy(second, first),
            ):
                change()
                reach(nodes)
                yield store[second].tolist()

    shared, alone = both(comm)
    assert list(history(shared)) == list(history(alone))


def test_keys_into_a_grid_that_change_at_every_step(comm):
    @kernel
    def step(pin: Row[Pins]) -> None:
        pin.later = pin.cell(pin.cell.height % 7, -2)
        pin.seen += pin.later(1, 1).height

    @kernel
    def deposit(pin: Row[Pins]) -> None:
        pin.cell(0, 1).hits += row_id(pin.cell)

    stores = both(comm)
    for store in stores:
        numbers = np.random.default_rng(1)
        _, pins = store.add(Cells, (40, 30)), store.add(Pins, 40)
        store[Cells.height] = numbers.integers(0, 99, (40, 30))
        for turn in range(8):
            if turn % 6 == 0:
                store[Pins.cell] = numbers.integers(0, 1200, 40)
            step(pins)
            store.swap(Pins.cell, Pins.later)
            deposit(pins)
    for field in Pins.cell, Pins.seen, Cells.hits:
        np.testing.assert_array_equal(stores[0][field], stores[1][field], err_msg=str(field))


def test_unset_keys_go_with_a_swap_and_a_copy(comm):
    key, spare = Field(Nodes, Row[Nodes]), Field(Nodes, Row[Nodes])

    @kernel
    def hop(n: Row[Nodes]) -> None:
        n.y += key[key[n]].x

    @kernel
    def point(n: Row[Nodes], below: int) -> None:
        for link in n.links:
            if row_id(n) < below:
                key[n] = link.head

    def history(store):
        nodes, _ = sheet(store, 6)
        for change in (
            lambda: store.__setitem__(key, np.arange(36) * 7 % 36),
            lambda: store.swap(key, spare),
            lambda: point(nodes, 35),
            lambda: point(nodes, 36),
            lambda: store.copy(Field(Nodes, Row[Nodes]), key),
            lambda: store.swap(key, spare),
        ):
            change()
            try:
                hop(nodes)
            except DataError:
                yield "unset"
            yield store[Nodes.y].tolist()

    shared, alone = (list(history(store)) for store in both(comm))
    assert shared == alone
    assert shared.count("unset") == 3
