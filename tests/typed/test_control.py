import pytest

from relalg import (
    Field,
    Float32,
    Int32,
    Query,
    Relation,
    Row,
    StagingError,
    Var,
    Vec2f,
    for_each,
    is_none,
    kernel,
    loop_while,
    otherwise,
    row_id,
    select,
    when,
)


class Nodes(Relation):
    parent: Field["Nodes", Row["Nodes"] | None]
    children: Query["Nodes", "Nodes"] = Query(lambda n: n.parent)
    score: Field["Nodes", Int32]


def test_the_builders_compute_what_python_would(store):
    @kernel
    def score(n):
        total = Var(Int32(1))
        with for_each(n.children) as child:
            total.value += row_id(child)
        with loop_while(lambda: total.value < 10):
            total.value *= 3
        with when(is_none(n.parent)):
            n.score = -total.value
        with otherwise():
            n.score = total.value

    nodes = store.add(Nodes, 3)
    store[Nodes.parent] = [None, 0, 0]
    score(nodes)
    assert store[Nodes.score].tolist() == [-12, 27, 27]


def test_select_gives_a_weak_number_the_other_side_s_type(compute):
    def every(x):
        return select(x > 0, x, 0.1) * 1, select(x > 0, Vec2f(x), Vec2f(2, 3))

    scalars, vectors = compute(every, (Float32, Vec2f), (Float32, [1, -1]))
    assert scalars.tolist() == [1, float(Float32(0.1))]
    assert vectors.tolist() == [[1, 1], [2, 3]]


def test_is_none_needs_a_key():
    with pytest.raises(StagingError, match="needs a key"):
        is_none(0)
