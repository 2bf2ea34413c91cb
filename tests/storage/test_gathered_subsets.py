"""A scatter over a subset stays a gather if the subset has every referrer of its targets."""

import numpy as np
import pytest
from support.devices import cpu_store
from support.sheets import Links, Nodes, links_of, sheet

from relalg import Row, kernel


@kernel
def pull(link: Row[Links]) -> None:
    link.tail.y += link.head.x
    link.head.count += 1


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_subset_of_a_sliced_table(is_closed):
    store, (tails, heads) = cpu_store(scatter="gather"), links_of(12)
    _, links = sheet(store)
    assert "a gather over Nodes" in pull.explain(links)
    key = tails if "Links.tail" in pull.explain(links).partition("a gather")[2] else heads
    chosen = key % 3 == 0
    chosen[np.argmax(chosen)] = is_closed
    some = links.where(chosen)
    assert ("a gather over Nodes" in pull.explain(some)) == is_closed
    pull(some)
    np.testing.assert_array_equal(store[Nodes.y], np.bincount(tails[chosen], heads[chosen], 144))
    np.testing.assert_array_equal(store[Nodes.count], np.bincount(heads[chosen], minlength=144))
