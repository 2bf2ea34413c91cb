"""A resumed run has the bits of an unbroken one, whatever its indexes have been through."""

from __future__ import annotations

import numpy as np
import pytest
from support.checkpoints import rewrite

from relalg import (
    BVH,
    Box3,
    DataError,
    Field,
    Int32,
    Relation,
    Row,
    Scan,
    SpatialHash,
    Store,
    Vec3f,
    floor,
    join,
    kernel,
    length,
)

COUNT = 1500


class Grains(Relation):
    pos: Field[Grains, Vec3f]
    force: Field[Grains, Vec3f]


class Pegs(Relation):
    pos: Field[Pegs, Vec3f]


@join
def repel(a, b):
    if length(d := b.pos - a.pos) < 1:
        a.force -= d
        b.force += d


@join
def deflect(peg, grain):
    if length(d := grain.pos - peg.pos) < 1:
        grain.force += d


@join
def attract(grain, peg):
    if length(d := grain.pos - peg.pos) < 1:
        grain.force -= 0.5 * d


@kernel
def move(g: Row[Grains], dt: float):
    g.pos += dt * g.force
    g.force = Vec3f(0)


def box(row):
    return Box3.around(row.pos, margin=0.5)


def cell(row):
    return floor(row.pos).astype(Int32)


def cells(row):
    return cell(row) - 1, cell(row) + 1


def one_tree(store):
    tree, grains = BVH(box), store.all(Grains)
    return lambda: repel.using(tree, tree)(grains, grains)


def a_new_tree_each_step(store):
    return lambda: one_tree(store)()


def trees_on_subsets(store):
    tree, grains = BVH(box), store.all(Grains)
    some, others = (grains.where(np.arange(COUNT) % 2 == k) for k in (0, 1))
    return lambda: [repel.using(tree, tree)(*sets) for sets in ((some, others), (some, some))]


def a_grid_that_a_later_join_builds(store):
    """The pegs ask first, in their grid's order if there is one."""
    pegs, grains = store.all(Pegs), store.all(Grains)
    fixed, moving, scan = SpatialHash(cells), SpatialHash(cell), Scan(cell)

    def step():
        deflect.using(fixed, moving)(pegs, grains)
        attract.using(scan, fixed)(grains, pegs)

    return step


def started(threads):
    store, random = Store(threads=threads), np.random.default_rng(0)
    for relation in (Grains, Pegs):
        store.add(relation, COUNT)
        store[relation.pos] = random.random((COUNT, 3)) * 9
    return store


def run(store, forces, dt):
    for _ in range(5):
        forces()
        move(store.all(Grains), dt)
    return store[Grains.pos].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "dt"), [(1, 0.01), (3, 0.08)], ids=["refits", "sorts"])
@pytest.mark.parametrize(
    "joins", [one_tree, a_new_tree_each_step, trees_on_subsets, a_grid_that_a_later_join_builds]
)
def test_a_resumed_run_has_the_same_bits(joins, threads, dt, tmp_path):
    unbroken, saved, resumed = started(threads), started(threads), Store(threads=threads)
    forces, others = joins(unbroken), joins(saved)
    assert run(unbroken, forces, dt) == run(saved, others, dt)
    wanted = run(unbroken, forces, dt)
    saved.save(tmp_path / "run")
    assert run(saved, others, dt) == wanted
    resumed.load(tmp_path / "run", Grains, Pegs)
    assert run(resumed, joins(resumed), dt) == wanted
    saved.load(tmp_path / "run")  # whose indexes have moved on since
    assert run(saved, others, dt) == wanted


def saved_with(tmp_path, joins, leaves=lambda ids: ids, **members):
    store = started(1)
    run(store, joins(store), 0.01)
    store.save(tmp_path / "run")

    def change(manifest):
        for index in manifest["hints"]["tables"][0]["indexes"]:
            ids = np.frombuffer(manifest["blocks"][index["leaves"]], "<i4")
            manifest["blocks"][index["leaves"]] = leaves(ids).astype("<i4").tobytes()
            index.update(members)

    rewrite(tmp_path / "run", change)
    return store


@pytest.mark.parametrize(
    "change",
    [
        {"leaves": lambda ids: ids + 1},
        {"leaves": lambda ids: ids - 1},
        {"leaves": lambda ids: ids // 2},
        {"wear": -1.0},
        {"wear": "little"},
    ],
)
def test_a_damaged_order_is_refused(change, tmp_path):
    saved_with(tmp_path, one_tree, **change)
    with pytest.raises(DataError, match="damaged"):
        Store().load(tmp_path / "run", Grains, Pegs)


@pytest.mark.slow
@pytest.mark.parametrize("leaves", [lambda ids: ids[1:], lambda ids: COUNT - 1 - ids, np.sort])
def test_an_order_of_other_rows_loses_no_pair(leaves, tmp_path):
    store, resumed = saved_with(tmp_path, trees_on_subsets, leaves, wear=1e30), Store()
    resumed.load(tmp_path / "run", Grains, Pegs)
    for each in (store, resumed):
        trees_on_subsets(each)()
    np.testing.assert_allclose(resumed[Grains.force], store[Grains.force], atol=1e-5)
