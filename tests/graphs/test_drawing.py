import re

import pytest
from support.items import Items, add, count, fill, tally, tick

from relalg import DataError, Graph, Store


@pytest.fixture
def graph():
    store = Store("python")
    (items, _), graph = fill(store), Graph(store)
    some = items.where(lambda item: item.x < 4)
    with graph.loop_while(lambda: count.value < 3, limit=5):
        graph.scalar(tick)
        with graph.when(lambda: count.value > 1):
            graph.call(add, some, 1)
        with graph.otherwise(), graph.repeat(2):
            graph.swap(Items.x, Items.y)
    graph.call(tally, items)
    return graph


def test_text(graph):
    assert str(graph).splitlines() == [
        "loop while, at most 5 times  (reads count)",
        "  tick  (reads count; writes count)",
        "  when  (reads count)",
        "    add over 4 rows of Items  (reads Items.x; writes Items.x)",
        "  otherwise",
        "    repeat 2",
        "      swap Items.x and Items.y",
        "tally over Items  (reads Items.x; reduces total)",
    ]


def test_dot_has_the_flow_of_control(graph):
    edges = re.findall(r'(\w+) -> (\w+) \[label="(\w*)"\]', graph.draw("dot"))
    assert {" ".join(edge).strip() for edge in edges} == {
        *("start n0", "n0 n1 again", "n1 n2", "n2 n3 yes", "n2 n4 no", "n4 n5 again", "n5 n4"),
        *("n3 n0", "n4 n0 done", "n0 n6 done", "n6 end"),
    }


def test_odd_names_stay_text():
    def step():
        pass

    step.__name__ = 'größe"]; x -> y\n&lt;\\'
    graph = Graph(Store("python"))
    graph.scalar(step)
    assert graph.draw() == 'größe"]; x -> y &lt;\\'
    assert r'n0 [shape=box, label="größe\"]; x -> y &amp;lt;\\"];' in graph.draw("dot")


def test_an_unknown_form_is_refused(graph):
    with pytest.raises(DataError, match='"text" or "dot"'):
        graph.draw("svg")
