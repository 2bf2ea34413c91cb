"""What names rows by id refuses use once a join has replaced them, even by as many."""

import numpy as np
import pytest
from support.beads import Beads, Links, count, fill, link, pull
from support.devices import waiting_store

from relalg import DataError, Graph, Map, Row, Store, join, kernel, row_id


def refused():
    return pytest.raises(DataError, match=r"Links.* deleted or replaced")


@kernel
def copy_gap(p: Row[Beads], c: Row[Links]) -> None:
    p.force = c.gap


@kernel
def name(p: Row[Beads], c: Row[Links]) -> None:
    p.total = row_id(c)


@join
def meet(c: Row[Links], p: Row[Beads]) -> None:
    count.value += 1


@join
def meet_with(p: Row[Beads], q: Row[Beads], c: Row[Links]) -> None:
    count.value += row_id(c)


class Old:
    def __init__(self, store):
        self.store, self.beads, self.links = fill(store)
        link(self.beads, self.beads, 2.5)
        self.some = self.links.where(np.arange(len(self.links)) % 2 == 0)
        self.row, self.map = self.links[5], store.map(Links.a)
        self.query, self.pairs = store.map(Beads.links), self.beads.product(self.links)
        self.pair = self.pairs[3]

    def replace(self):
        link(self.beads, self.beads, 2.5)


ON_THE_HOST = """
len(some); some.ids(); some[0]; list(some); links[0] in some; some | links; links - some
some.where(lambda c: c.gap > 0); some.identity(); beads.product(some); some.retag(Links)
len(map); map.pairs(); list(map); map.reverse(); map.domain(); map.range(); map.wrap()
map.to_scipy(); links.apply(map); beads.apply(query); store.map(Links.b) | map
store.map(Links.b) == map; (links[0], beads[0]) in map; store.map(Beads.links).apply_range(map)
store.map(Links.b).intersect_domain(some); Map.from_pairs(some, beads, [[0, 0]])
row.gap; row.a; row_id(row); row in links; len(pairs); pairs.unwrap(); pair.first; pair.second
pull.explain(some); pull.reads(some, Links.gap)
"""


@pytest.mark.sampled
@pytest.mark.parametrize("use", ON_THE_HOST.strip().replace("\n", "; ").split("; "))
def test_on_the_host(use):
    old = Old(Store("python"))
    names = globals() | vars(old) | {"Map": Map}
    eval(use, names)
    old.replace()
    with refused():
        eval(use, names)


LAUNCHES = {
    "a subset": lambda o: pull(o.some),
    "a row": lambda o: copy_gap(o.beads, o.row),
    "a row of which no field is read": lambda o: name(o.beads, o.row),
    "a join's subset": lambda o: meet(o.some, o.beads),
    "a join's row": lambda o: meet_with(o.beads, o.beads, o.row),
}


@pytest.mark.sampled
@pytest.mark.parametrize("what", LAUNCHES)
def test_in_launches_and_graphs(device, what):
    old = Old(waiting_store(device))
    graph, outer = Graph(old.store), Graph(old.store)
    graph.call(LAUNCHES[what], old)
    outer.call(graph)
    uses = [graph, outer, lambda: LAUNCHES[what](old), lambda: Graph(old.store).call(uses[2])]
    for use in uses * 2:
        use()
    old.replace()
    before = old.store[count]
    for use in uses * 2:
        with refused():
            use()
    assert old.store[count] == before


@pytest.mark.parametrize("reach", [0.5, 2.5])
@pytest.mark.parametrize("field", [Links.u, Links.a])
def test_an_array_that_a_graph_loads(device, field, reach):
    store, beads, links = fill(waiting_store(device))
    link(beads, beads, reach)
    graph, data = Graph(store), np.arange(len(links)) % 7
    graph.call(store.__setitem__, field, data)
    graph.run()
    assert store[field].tolist() == data.tolist()
    link(beads, beads, 2.5)
    with refused():
        graph.run()


def test_a_loop_over_rows_does_not_go_on_into_others():
    old = Old(Store("python"))
    loops = [iter(old.links), iter(old.map)]
    assert all(map(next, loops))
    old.replace()
    for loop in loops:
        with refused():
            next(loop)


def test_they_can_still_be_shown_and_equal_no_new_row():
    old = Old(Store("python"))
    assert (repr(old.row), old.row == old.links[5]) == ("Links[5]", True)
    old.replace()
    assert all("replaced" in repr(x) for x in (old.some, old.map, old.pairs, old.pair))
    assert repr(old.row) == "Links[gone]"
    assert old.some._repr_html_() is None
    assert old.row != old.links[5]


def test_snapshots_of_other_tables_last():
    old = Old(Store())
    few, bead = old.beads.where(np.arange(len(old.beads)) < 3), old.row.b
    old.replace()
    assert (few.ids().tolist(), bead.x, len(bead.links)) == ([0, 1, 2], 4, 2)
    assert old.store.all(Links) is old.links
