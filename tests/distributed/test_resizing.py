"""Rows come and go on ranks as they do in one process, and invariants are checked alike."""

from __future__ import annotations

import numpy as np
import pytest
from support.domains import grid_schema
from support.trusses import (
    SCHEMA,
    Bars,
    Joints,
    Plots,
    assert_same,
    gather,
    refusal,
    step,
    truss,
)

from relalg import (
    DataError,
    Field,
    Graph,
    Int64,
    RelalgError,
    Relation,
    Row,
    Store,
    invariant,
    kernel,
    row_id,
)
from relalg.domains import grid, particles


def edit(store, numbers):
    """Append or delete at random."""
    joints, bars = store.all(Joints), store.all(Bars)
    count, choice = int(numbers.integers(0, 6)), numbers.integers(4)
    if choice == 0 or not len(joints):
        buddies = numbers.integers(-1, len(joints) + count, count)
        return store.append(Joints, count, {Joints.load: 5, Joints.buddy: buddies}).ids().tolist()
    if choice == 1:
        ends = numbers.integers(0, len(joints), (2, count))
        return store.append(Bars, count, {Bars.tail: ends[0], Bars.head: ends[1]}).ids().tolist()
    if choice == 2:
        return store.delete(bars.where(numbers.random(len(bars)) < 0.2))
    goes = np.append(numbers.random(len(joints)) < 0.15, False)
    store.delete(bars.where(goes[store[Bars.tail]] | goes[store[Bars.head]]))
    buddies = store[Joints.buddy]
    store[Joints.buddy] = np.where(goes[buddies] & ~goes[:-1], -1, buddies)
    return store.delete(joints.where(goes[:-1]))


def check_edits(comm, joints, device, turns):
    store, oracle = truss(comm, joints=joints, device=device), truss(joints=joints)
    (graph := Graph(store)).call(step, store)
    ours, theirs = (np.random.default_rng(joints + comm.size) for _ in range(2))
    for turn in range(turns):
        assert edit(store, ours) == edit(oracle, theirs)
        if turn % 3:
            graph.run() if turn % 2 else step(store)
            step(oracle)
        assert_same(store, oracle)
    return store, oracle


@pytest.mark.parametrize("joints", [3, 70])
def test_random_edits_between_launches(comm, tmp_path, joints):
    store, oracle = check_edits(comm, joints, "python", 16)
    store.save(tmp_path / "run")
    resumed = truss(comm)
    resumed.load(tmp_path / "run", *SCHEMA)
    assert_same(resumed, oracle)


@pytest.mark.ranks(2)
def test_compiled_kernels_follow(comm):
    check_edits(comm, 70, "cpu", 8)


@pytest.mark.ranks(3)
def test_subsets_rows_and_graphs_follow(comm):
    stores = truss(comm), truss()
    stores[0].partition(Joints, np.arange(11) % 3)
    for store in stores:
        joints, graph = store.all(Joints), Graph(store)
        early = store.append(Joints, 2)
        late = store.append(Joints, 3, {Joints.load: [7, 8, 9], Joints.buddy: [14, 15, 0]})
        row, gone = late[1], early[0]
        graph.call(gather, late)
        graph.run()
        store.delete(early)
        graph.run()
        assert (len(joints), late.ids().tolist()) == (14, [11, 12, 13])
        assert (row_id(row), row.total, row.buddy.load) == (12, 18, 9)
        for use in (early.ids, lambda gone=gone: gone.load):
            assert "deleted or replaced" in refusal(comm, use)
    assert_same(*stores)
    ids = stores[0].owned(Joints).ids()
    assert ids[ids < 11].tolist() == list(range(comm.rank, 11, 3))


@pytest.mark.ranks(3)
def test_single_rows_are_spread_evenly(comm):
    store = Store("python", comm=comm)
    store.add(Joints)
    for _ in range(9):
        store.append(Joints, 1)
    assert len(store.owned(Joints)) == 3


@pytest.mark.ranks(3)
def test_refusals_are_those_of_one_process(comm):
    def borrowing(store):
        with store.borrow(Joints.load):
            store.append(Joints, 1)

    store, oracle = truss(comm), truss()
    for call in [
        lambda s: s.append(Bars, 1),
        lambda s: s.append(Bars, 2, {Bars.tail: [0, 11], Bars.head: 0}),
        lambda s: s.append(Joints, 2, {Joints.buddy: [12, 13]}),
        lambda s: s.append(Joints, 2, {Joints.load: [1, 2, 3]}),
        lambda s: s.append(Joints, 1, {Bars.tail: 0}),
        lambda s: s.append(Joints, 1, [1]),
        lambda s: s.append(Joints, -1),
        lambda s: s.append(Joints, 2**31),
        lambda s: s.append(Plots, 1),
        lambda s: s.delete(s.all(Plots)),
        lambda s: s.delete(s.all(Joints)),
        lambda s: s.delete(s.all(Joints).where(np.arange(11) > 5)),
        borrowing,
    ]:
        texts = {refusal(comm, call, each, kind=RelalgError) for each in (store, oracle)}
        assert len(texts) == 1
    own = {Joints.load: comm.rank}
    assert "different data" in refusal(comm, store.append, Joints, 1, own)
    assert "different data" in refusal(comm, store.append, Joints, comm.rank)
    assert "different data" in refusal(comm, store.delete, store.owned(Bars))
    assert "on rank 0" in refusal(comm, store.append, Joints, comm.rank - 1)
    assert_same(store, oracle)


@pytest.mark.ranks(2)
def test_an_outside_key_is_unset_on_new_rows(comm):
    anchor = Field(Joints, Row[Joints])

    @kernel
    def pull(j: Row[Joints]) -> None:
        j.total += anchor[j].load

    store = truss(comm)
    store[anchor] = 10
    new = store.append(Joints, 1)
    with pytest.raises(DataError, match="never loaded"):
        pull(store.all(Joints))
    store.delete(new)
    pull(store.all(Joints))
    assert (store[Joints.total] == store[Joints.load][10]).all()


@pytest.mark.ranks(3)
def test_particles_are_emitted_and_removed(comm):
    schema = cells, _, _ = grid_schema(2)

    class Dust(particles.Particles2[cells]): ...

    @kernel
    def drift(p, box) -> None:
        p.pos.x += 1.5
        box.scatter(cells.q, p.pos, 1.0)

    found = []
    for store in (Store("python", comm=comm), Store("python")):
        box = grid.Grid(store, schema, (9, 4))
        cloud = particles.Cloud(store, Dust, box, [])
        for turn in range(7):
            store.append(Dust, 3, {Dust.pos: [(turn / 4, y) for y in (0.5, 1, 3)], Dust.cell: 0})
            drift(cloud.particles, box)
            cloud.update()
            store.delete(cloud.particles.where(lambda p: p.pos.x > 7))
        found.append([store[field].tolist() for field in (Dust.pos, Dust.cell, cells.q)])
    assert found[0] == found[1]


class Rungs(Relation):
    height: Field[Rungs, Int64]
    above: Field[Rungs, Row[Rungs] | None]


@invariant
def rises(r: Row[Rungs]) -> None:
    if r.above is not None:
        assert row_id(r) < row_id(r.above)
        assert r.height < r.above.height


@pytest.mark.ranks(1, 3)
def test_invariants(comm):
    texts = set()
    for store in (Store("python", comm=comm), Store("python")):
        store.add(Rungs, 9)
        store[Rungs.height], store[Rungs.above] = range(9), [*range(1, 9), -1]
        store.check()
        store[Rungs.height] = [0, 1, 2, 3, 4, 5, 5, 7, 0]
        texts.add(refusal(comm, store.check).split("\nThis happened on rank")[0])
    (text,) = texts
    assert "an invariant does not hold: in rises, on row 5" in text
