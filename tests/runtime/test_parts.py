"""Reading and loading some rows by id, in one process."""

import numpy as np
import pytest
from support.devices import eager_store
from support.sheets import Links, Nodes, links_of, sheet, spread

from relalg import DataError, Store


def test_parts_of_renumbered_tables(device):
    store, (tails, heads) = eager_store(device), links_of(12)
    nodes, _ = sheet(store)
    spread(nodes, Nodes.x, Nodes.y)
    np.testing.assert_array_equal(store.read_part(Links.head, [9, 2, 9]), heads[[9, 2, 9]])
    store.load_part(Links.tail, [5, 700, 5], [3, 4, 3])
    store.load_part(Nodes.x, heads[:2], [-1, -2])
    tails[[5, 700]], x = (3, 4), np.arange(144.0)
    x[heads[:2]] = -1, -2
    spread(nodes, Nodes.x, Nodes.y)
    np.testing.assert_array_equal(store[Nodes.y], np.bincount(tails, x[heads]))
    assert store.read_part(Nodes.pos, []).shape == (0, 2)
    assert len(store.owned(Nodes)) == 144
    assert store.comm is None


@pytest.mark.parametrize(
    ("field", "ids", "data", "message"),
    [
        (Nodes.x, [144], 1, "the ids include 144, but Nodes has 144 rows"),
        (Nodes.x, [-1], 1, "the ids include -1"),
        (Nodes.x, [0.5], 1, "whole numbers"),
        (Nodes.x, [True], 1, "whole numbers"),
        (Nodes.x, [[1]], 1, "a list of row ids"),
        (Nodes.x, [1, 2], [1, 2, 3], r"has shape \(2,\)"),
        (Nodes.x, [1, 1], [1, 2], "row 1 of Nodes.x is given two different values"),
        (Links.head, [3, 8], [0, 144], "row 8 of Links.head would be 144"),
    ],
)
def test_a_bad_part_changes_nothing(field, ids, data, message):
    store = Store("python")
    sheet(store)
    before = store[field]
    with pytest.raises(DataError, match=message):
        store.load_part(field, ids, data)
    np.testing.assert_array_equal(store[field], before)
