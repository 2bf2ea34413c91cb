"""Joins, operations, views and kernels in one library equal those of a store, in any order."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import cpu_store
from support.seeds import seeds

from relalg import (
    BVH,
    Box2,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Int32,
    Query,
    Relation,
    Row,
    SpatialHash,
    Store,
    Vec2i,
    View,
    abort,
    argmin,
    clone,
    delete,
    emit,
    export,
    invariant,
    join,
    kernel,
    new,
    operation,
    row_id,
    viewdef,
)


class Plots(Grid2):
    soil: Field[Plots, Int32]


class Ants(Relation):
    at: Field[Ants, Vec2i]
    goal: Field[Ants, Vec2i]
    food: Field[Ants, Int32]
    home: Field[Ants, Row[Plots]]
    loads: Query[Ants, Loads] = Query(lambda x: x.ant)
    meetings: Query[Ants, Meetings] = Query(lambda x: x.pair)
    rumours: Query[Ants, Rumours] = Query(lambda x: x.about)
    friends: Query[Ants, Friends] = Query(lambda x: x.of)


class Loads(Relation):
    """No edit touches these, so they are sliced by a table that changes size."""

    ant: Field[Loads, Row[Ants]]
    mass: Field[Loads, Int32]


class Meetings(Relation):
    pair: Field[Meetings, tuple[Row[Ants], Row[Ants]]]
    talk: Field[Meetings, Int32]


class Friends(View):
    of: Field[Friends, Row[Ants]]
    home: Field[Friends, Row[Plots]]
    visits: Field[Friends, Int32]
    gap: Field[Friends, Float32]
    best: Field[Friends, Int32]


class Rumours(Relation):
    about: Field[Rumours, Row[Ants]]
    size: Field[Rumours, Int32]


width, count, scent = Global(Int32, 3), Global(Int32), Field(Ants, Int32)


@viewdef
def befriend(m: Row[Meetings]) -> None:
    for a, b in m.pair, m.pair[::-1]:
        f = emit(Friends)
        f.of, f.home = a, b.home


@invariant
def meets_another(m: Row[Meetings]) -> None:
    assert m.pair[0] != m.pair[1]


def is_near(p, q):
    return abs(p.x - q.x) <= 2 and abs(p.y - q.y) <= 2


@join
def meet(a: Row[Ants], b: Row[Ants], but: Row[Ants]) -> None:
    if a != b and is_near(a.at, b.at) and but not in (a, b):
        m = emit(Meetings)
        m.pair, m.talk = (a, b), (a.food + scent[b] + b.home.soil) % 7


@join
def overhear(m: Row[Meetings], a: Row[Ants]) -> None:
    if is_near(m.pair[0].at, a.at) and m.talk % 3 == 0:
        r = emit(Rumours)
        r.about, r.size = a, m.talk + row_id(m)


@join
def visit(f: Row[Friends], a: Row[Ants]) -> None:
    if is_near(f.of.at, a.at):
        f.visits += a.food % 5 + f.home.soil % 3
        with argmin(Friends.gap, f, Float32(a.food % 11)):
            f.best = row_id(a)


@operation
def breed(a: Row[Ants], like: Row[Ants]) -> None:
    if (a.food + like.food) % 3:
        abort()
    child = clone(a)
    child.at, child.food = a.goal, a.food // 2 + 1
    m = new(Meetings)
    m.pair = a, child
    width.value = 2 + a.food % 3


@operation
def starve(a: Row[Ants]) -> None:
    if a.food % 4 == 0 or any(x.ant == a for x in a.loads):
        abort()
    for m in a.meetings:
        delete(m)
    for r in a.rumours:
        delete(r)
    delete(a)


@operation
def part(m: Row[Meetings]) -> None:
    if m.talk % 2:
        delete(m)


@operation
def move(f: Row[Friends]) -> None:
    if f.visits % 4 == 1:
        f.of.home = f.home


@operation
def dig(p: Row[Plots]) -> None:
    p.soil = (p(-1, 0).soil + p(0, -1).soil + 1) % 13


@kernel
def eat(a: Row[Ants]) -> None:
    gain = sum(x.mass for x in a.loads) + sum(f.visits + f.best for f in a.friends)
    a.food = (a.food + gain + sum(m.talk for m in a.meetings) + row_id(a)) % 101
    a.goal = Vec2i(a.at.x + a.food % 3 - 1, a.at.y + a.food % 5 - 2)


@kernel
def gossip(m: Row[Meetings]) -> None:
    m.talk += row_id(m) % 3
    scent[m.pair[1]] += m.talk
    count.value += 1


@kernel
def tread(f: Row[Friends]) -> None:
    f.gap = 99
    f.home.soil += row_id(f) % 2


def cells(a):
    return (a.at - 1) // width.value, (a.at + 1) // width.value


def box(a):
    return Box2.around(a.at.astype(Float32), margin=1)


GRID, TREE = SpatialHash(cells), BVH(box)
OVERHEAR = overhear.using(SpatialHash(lambda m: cells(m.pair[0])), GRID)
VISIT = visit.using(BVH(lambda f: box(f.of)), TREE)
LOADED = [Plots.soil, Ants.at, Ants.goal, Ants.food, Ants.home, Loads.ant, Loads.mass]
FIELDS = [*LOADED, Meetings.pair, Meetings.talk, Rumours.about, Rumours.size]
FIELDS += [Friends.of, Friends.home, Friends.visits, Friends.best]


def colony(store, ants, rng):
    store.add(Plots, (3, 18)), store.add(Ants, ants), store.add(Loads, ants)
    store.add(Meetings), store.add(Friends), store.add(Rumours)
    store[Ants.at] = store[Ants.goal] = rng.integers(0, 3 * ants**0.5, (ants, 2))
    store[Ants.food], store[Loads.mass] = rng.integers(0, 100, (2, ants))
    store[Ants.home], store[Loads.ant] = (
        rng.integers(0, 54, ants),
        rng.integers(0, 1 + ants // 4, ants),
    )
    return store


def calls(store):
    """Each function's kind, and what it is given."""
    ants, meetings, friends = map(store.all, (Ants, Meetings, Friends))
    return {
        "meet": ("join", meet.using(GRID, GRID), ants, ants, ants[0]),
        "meet_by_tree": ("join", meet.using(TREE, TREE), ants, ants, ants[0]),
        "overhear": ("join", OVERHEAR, meetings, ants),
        "visit": ("join", VISIT, friends, ants),
        "breed": ("operation", breed, ants, ants[0]),
        "starve": ("operation", starve, ants),
        "part": ("operation", part, meetings),
        "move": ("operation", move, friends),
        "dig": ("operation", dig, store.all(Plots)),
        "eat": ("kernel", eat, ants),
        "gossip": ("kernel", gossip, meetings),
        "tread": ("kernel", tread, friends),
    }


def run(store, name, row):
    if name == "walk":
        return store.swap(Ants.at, Ants.goal)
    kind, function, *given = calls(store)[name]
    given = [store.all(Ants)[row] if isinstance(x, Ants) else x for x in given]
    return (function.each if kind == "operation" else function)(*given)


def assert_equal(store, oracle, note):
    for name, thing in {"scent": scent, "width": width, "count": count}.items():
        np.testing.assert_array_equal(store[name], oracle[thing], f"{name}, {note}")
    for field in FIELDS:
        name = field._column.name
        np.testing.assert_array_equal(store[name], oracle[field], f"{name}, {note}")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    example = colony(cpu_store(), 40, np.random.default_rng(0))
    module = export.Module("colony", example)
    module.name(scent=scent, width=width, count=count)
    for name, (kind, *given) in calls(example).items():
        getattr(module, kind)(name, *given)
    (graph := Graph(example)).swap(Ants.at, Ants.goal)
    module.graph("walk", graph)
    return export.load(module.write(tmp_path_factory.mktemp("colony"))), example


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2))
def test_calls_in_any_order(exported, seed):
    """The first seed's oracle is the example, which exporting has left as it was."""
    (library, example), rng = exported, np.random.default_rng(seed)
    oracle = colony(Store(), int(rng.choice([3, 60, 400])), rng) if seed else example
    ants = len(oracle.all(Ants))
    store = library.store({"Plots": (3, 18), "Ants": ants, "Loads": ants}, threads=1 + seed % 3)
    for field in LOADED:
        store[field._column.name] = oracle[field]
    names = rng.choice([*calls(oracle), "walk"], 80).tolist()
    for i, name in enumerate(names):
        if name == "breed" and len(oracle.all(Meetings)) > 5000:
            continue
        row = int(rng.integers(len(oracle.all(Ants))))
        rows = [row] * name.startswith(("meet", "breed"))
        assert store.run(name, *rows) == run(oracle, name, row), names[: i + 1]
        if rng.random() < 0.3:
            assert_equal(store, oracle, f"after {names[: i + 1]}")
    assert_equal(store, oracle, "at the end")
