"""Exported joins give brute force's pairs and the oracle's rows, on data unlike their example's."""

from __future__ import annotations

import numpy as np
import pytest
from support import pair_bodies as bodies
from support.devices import cpu_store
from support.joins import (
    TRAVERSALS,
    UNIT,
    Balls,
    Found,
    Others,
    Tiles,
    add_balls,
    box,
    covered,
    find,
    scattered,
    touching,
    using,
)
from support.seeds import seeds

from relalg import (
    BVH,
    DataError,
    Field,
    Float32,
    Global,
    Graph,
    Int32,
    KernelError,
    Query,
    Relation,
    Row,
    SpatialHash,
    Store,
    Vec3f,
    argmin,
    dot,
    emit,
    export,
    fields_of,
    floor,
    join,
    kernel,
    merge,
    row_id,
)

FAR = (np.nan, np.inf, -1e30, 3e38, 2**31 * 6 * UNIT, -(2**31) * 6 * UNIT)
USUAL = ["scan", "box3", "scan-tree", "ranges3", "point-range3", "range-point2", "huge-points"]


def scenes(rng, count):
    """Close, nudged, too sparse for a box of bins, astray, and half at one place."""
    pos = scattered(rng, count)
    yield pos
    yield pos + rng.integers(-1, 2, pos.shape) * UNIT
    yield pos + rng.choice([-4096, 0, 4096], (count, 1))
    yield np.where(rng.random(pos.shape) < 0.03, rng.choice(FAR, pos.shape), pos)
    yield np.where(rng.random((count, 1)) < 0.5, -UNIT, pos)
    yield scattered(rng, count)


def brute_force(store, tables, ids, is_self):
    (p, r), (q, s) = (
        (store[f"{table}.pos"].reshape(-1, 3)[rows], store[f"{table}.radius"].ravel()[rows])
        for table, rows in zip(tables, ids, strict=True)
    )
    with np.errstate(all="ignore"):
        touch = ((p[:, None] - q) ** 2).sum(axis=2) <= (r[:, None] + s) ** 2
    a, b = np.nonzero(np.triu(touch) if is_self else touch)
    return ids[0][a].tolist(), ids[1][b].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(len(USUAL)))
def test_every_traversal_finds_what_brute_force_does(seed, tmp_path):
    rng, example = np.random.default_rng(seed), cpu_store()
    way = using(find, [*USUAL, *TRAVERSALS][seed % (len(USUAL) + len(TRAVERSALS))])
    example.add(Found)
    balls, others = (add_balls(example, table, 4, rng) for table in (Balls, Others))
    tiles, some = add_balls(example, Tiles, (1, 1), rng), balls.where(np.ones(4, bool))
    sides = {"Balls": balls, "Others": others, "Tiles": tiles, "some": some}
    calls = [("Balls", "Balls"), [("some", "Others"), ("Tiles", "Balls"), ("some",) * 2][seed % 3]]
    module = export.Module("pairs", example)
    module.name(some=some)
    for left, right in calls:
        module.join(left + right, way, sides[left], sides[right])
    library, found = export.load(module.write(tmp_path)), 0

    for count, threads in (0, 1), (1, 2), (int(rng.integers(100, 400)), 1 + seed % 4):
        sizes = {"Balls": count, "Others": 70, "Tiles": (9, 5)}
        store = library.store(sizes, threads=threads)
        ids = {table: np.arange(np.prod(size)) for table, size in sizes.items()}
        for positions in zip(*(scenes(rng, len(ids[table])) for table in sizes), strict=True):
            for table, pos in zip(sizes, positions, strict=True):
                shape = store.shape(table)
                store[f"{table}.pos"] = pos.reshape(*shape, 3)
                store[f"{table}.radius"] = rng.integers(0, 4, shape) * UNIT
            for left, right in calls * 2:
                ids["some"] = np.flatnonzero(rng.random(count) < 0.7)
                store.choose("some", ids["some"])
                store.run(left + right)
                tables = [name.replace("some", "Balls") for name in (left, right)]
                a, b = brute_force(store, tables, (ids[left], ids[right]), left == right)
                assert (store["Found.a"].tolist(), store["Found.b"].tolist()) == (a, b)
                found += len(a)
    assert found > 1000


@pytest.mark.slow
def test_sums_and_argmins_with_filters_and_tiles(tmp_path):
    example, rng, ways = cpu_store(), np.random.default_rng(0), {}
    example.add(bodies.Teams, 2)
    relations = bodies.Motes, bodies.Specks
    sets = {
        bodies.Motes: example.add(bodies.Motes, 3000),
        bodies.Specks: example.add(bodies.Specks, 3),
    }
    module = export.Module("crowds", example)
    module.name(tally=bodies.tally)
    for name, places, indexes, right in (
        ("pull", ["total", "team"], "cells3", bodies.Motes),
        ("nearest", ["best"], "ranges", bodies.Motes),
        ("gather", ["best", "wide"], "scan", bodies.Specks),
        ("press", ["total"], "ranges", bodies.Motes),
        ("probe", ["wide"], "cells2", bodies.Specks),
    ):
        effects = [
            bodies.Effect(role, place, lambda a, b: a.x - b.x + b.weight, lambda a, b: a.id != b.id)
            for place in (*places, "tally")
            for role in (0, 1)
        ]
        way, pair = bodies.join_of(effects, (bodies.Motes, right)), bodies.INDEXES[indexes]()
        ways[name] = way.using(*pair) if pair else way, effects, (bodies.Motes, right)
        module.join(name, ways[name][0], sets[bodies.Motes], sets[right])
    library = export.load(module.write(tmp_path))
    store = library.store({"Motes": 3000, "Specks": 3, "Teams": 2}, threads=3)
    for per_cell, has_strays in (0.4, False), (30, False), (3, True):
        for relation in relations:
            bodies.scatter(example, relation, rng, per_cell, has_strays=has_strays)
        for name, (way, effects, tables) in ways.items():
            given = [f"Motes.{x}" for x in ("pos", "weight", "team")]
            changed = {f"{t.__name__}.{e.place}" for e in effects for t in tables[e.role :][:1]}
            changed |= {x.replace("best", "winner") for x in changed}
            changed = {x for x in changed if x.partition(".")[2] in bodies.STARTS}
            given += ["Specks.pos", "Specks.weight"]
            fields = {f"{t.__name__}.{x}": f for t in relations for x, f in fields_of(t).items()}
            for key in given:
                store[key] = example[fields[key]]
            for key in changed:
                store[key] = bodies.STARTS[key.partition(".")[2]]
            store["tally"] = 0
            store.run(name)
            bodies.check(example, way, effects, [sets[table] for table in tables], tables)
            assert store["tally"] == example[bodies.tally]
            for key in changed:
                np.testing.assert_array_equal(store[key], example[fields[key]], key)


class Grains(Relation):
    pos: Field[Grains, Vec3f]
    radius: Field[Grains, Float32]
    count: Field[Grains, Int32]
    gap: Field[Grains, Float32]
    nearest: Field[Grains, Row[Grains] | None]
    contacts: Query[Grains, Contacts] = Query(lambda c: c.a)


class Contacts(Relation, primary_key=("a", "b")):
    a: Field[Contacts, Row[Grains]]
    b: Field[Contacts, Row[Grains]]
    age: Field[Contacts, Int32]


class Sparks(Relation):
    at: Field[Sparks, Row[Grains]]
    number: Field[Sparks, Int32]


total, width = Global(Int32), Global(Float32, 0.5)


@join
def track(a: Row[Grains], b: Row[Grains], step: int) -> None:
    assert step >= 0 or row_id(a) != 7, f"a step of {step}"
    if a != b and touching(a, b):
        c, is_new = merge(Contacts)
        c.age += 100 if is_new else step
        for i in range(row_id(b) % 3):
            spark = emit(Sparks)
            spark.at, spark.number = a, i


@track.keep_if
def is_even(c: Row[Contacts]) -> bool:
    c.age += 1
    return c.age % 2 == 0


@join
def tally(a: Row[Grains], b: Row[Grains], but: Row[Grains]) -> None:
    if touching(a, b) and a != but:
        a.count += 1
        b.count += 1000
        total.value += 1


@join
def pick(a: Row[Grains], b: Row[Grains]) -> None:
    if a != b and touching(a, b):
        for ours, theirs in (a, b), (b, a):
            with argmin(Grains.gap, ours, dot(a.pos - b.pos, a.pos - b.pos)):
                ours.nearest = theirs


@kernel
def scatter(c: Row[Contacts]) -> None:
    c.b.count += c.age
    total.value += c.age


@kernel
def drift(g: Row[Grains]) -> None:
    g.pos.x += Float32((sum(c.age for c in g.contacts) + row_id(g)) % 3 - 1) * UNIT


@kernel
def mark(c: Row[Contacts]) -> None:
    c.age += 2


def cells(g):
    return tuple(floor((g.pos + r) / width.value).astype(Int32) for r in (-g.radius, g.radius))


TREE, GRID, FINE = BVH(box), SpatialHash(cells), SpatialHash(covered(1))
FIELDS = [Grains.pos, Grains.count, Grains.gap, Grains.nearest, Sparks.at, Sparks.number]
FIELDS += [Contacts.a, Contacts.b, Contacts.age]


def heap(store, count):
    store.add(Contacts), store.add(Sparks)
    grains, graph = add_balls(store, Grains, count, np.random.default_rng(count)), Graph(store)
    with graph.repeat(3):
        graph.call(track.using(GRID, GRID), grains, grains, 1)
        graph.call(scatter, store.all(Contacts))
        graph.call(store.__setitem__, Grains.gap, np.inf)
        graph.call(pick.using(TREE, TREE), grains, grains)
        graph.call(drift, grains)
    return grains, graph


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    example = cpu_store()
    grains, graph = heap(example, 0)
    example.append(Grains, 1)
    module, contacts = export.Module("heap", example), example.all(Contacts)
    module.name(total=total, width=width, young=(young := contacts - contacts))
    module.graph("go", graph)
    module.join("track", track.using(GRID, GRID), grains, grains, 0)
    module.join("tally", tally.using(GRID, GRID), grains, grains, grains[0])
    module.kernel("mark", mark, young)
    return export.load(module.write(tmp_path_factory.mktemp("heap")))


def both(library, count=40, **sizes):
    oracle, store = Store("python"), library.store({"Grains": count, **sizes}, threads=3)
    grains, graph = heap(oracle, count)
    store["Grains.pos"], store["Grains.radius"] = oracle[Grains.pos], oracle[Grains.radius]
    return store, oracle, grains, graph


def assert_equal(store, oracle):
    for field in FIELDS:
        name = field._column.name
        np.testing.assert_array_equal(store[name], oracle[field], err_msg=name)
    assert store["total"] == oracle[total]


@pytest.mark.slow
def test_merges_argmins_and_kernels_over_outputs_in_one_graph(library):
    store, oracle, grains, graph = both(library)
    for turn in range(2):
        store.run("go"), graph.run()
        store["width"] = 0.25 + turn
        store.run("tally", 5), tally(grains, grains, grains[5])
        assert_equal(store, oracle)
    assert store.shape("Contacts")[0] > 30
    assert store.shape("Sparks")[0] > 20


@pytest.mark.slow
def test_a_failure_leaves_the_earlier_rows(library):
    store, oracle, grains, _ = both(library)
    store.run("track", 1), track(grains, grains, 1)
    with pytest.raises(KernelError, match=r"in track.*Grains\[7\].*a step of -2"):
        store.run("track", -2)
    store["width"] = 1e-4
    with pytest.raises(DataError, match=r"gives Grains\[\d+\] over 32768 cells"):
        store.run("track", 1)
    assert_equal(store, oracle)
    store["width"] = 0.5
    store.run("track", 1), track(grains, grains, 1)
    assert_equal(store, oracle)


def test_a_merge_starts_from_loaded_rows(library):
    store, *_ = both(library, Contacts=3)
    store["Grains.pos"] = np.arange(40)[:, None]
    with pytest.raises(DataError, match=r"Contacts.a was never loaded"):
        store.run("track", 1)
    store["Contacts.a"], store["Contacts.b"], store["Contacts.age"] = [5, 2, 5], 9, [1, 3, 4]
    with pytest.raises(DataError, match="row 2 of Contacts repeats"):
        store.run("track", 1)
    store["Contacts.a"] = [5, 2, 6]
    store.choose("young", [1])
    store.run("mark")
    store.run("track", 1)
    assert (store["Contacts.a"].tolist(), store["Contacts.age"].tolist()) == ([2, 5], [6, 2])
    with pytest.raises(DataError, match="young had a row that has since gone"):
        store.run("mark")
