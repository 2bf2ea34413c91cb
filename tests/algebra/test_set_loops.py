"""Kernels that loop over a set, count it, or test for being in it."""

from __future__ import annotations

import gc
import weakref

import numpy as np
import pytest
from support.devices import EACH_WIDTH, GPUS, eager_store
from support.seeds import seeds

from relalg import (
    DataError,
    DeviceError,
    EffectError,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Int32,
    KernelError,
    Relation,
    Row,
    SchemaError,
    Set,
    StagingError,
    Vec3f,
    Worklist,
    dot,
    emit,
    index,
    join,
    kernel,
    row_id,
    sqrt,
)
from relalg.export import Module
from relalg.runtime.context import context_of
from relalg.storage.renumber import new_order, renumber


class Bodies(Relation):
    pos: Field[Bodies, Vec3f]
    acc: Field[Bodies, Vec3f]
    mass: Field[Bodies, Float32]
    n: Field[Bodies, Int32]
    hits: Field[Bodies, Int32]


class Probes(Relation):
    n: Field[Probes, Int32]
    digest: Field[Probes, Int32]
    count: Field[Probes, Int32]
    best: Field[Probes, Row[Bodies] | None]


class Pairs(Relation):
    n: Field[Pairs, Int32]


class Cells(Grid2):
    n: Field[Cells, Int32]


@kernel
def digest(p: Row[Probes], rows: Set) -> None:
    """The result depends on the order."""
    p.digest, p.count = 0, Int32(len(rows))
    for b in rows:
        p.digest = (3 * p.digest + b.n + row_id(b) + p.n) % 10007


def digests(store, values, ids):
    found = np.zeros_like(store[Probes.n])
    for i in ids:
        found = (3 * found + values[i] + i + store[Probes.n]) % 10007
    return found


def check_digest(store, rows, field):
    digest(store.all(Probes), rows)
    assert np.array_equal(store[Probes.digest], digests(store, store[field].ravel(), rows.ids()))
    assert (store[Probes.count] == len(rows)).all()


def filled(device="cpu", count=37):
    store, rng = eager_store(device), np.random.default_rng(0)
    bodies, probes = store.add(Bodies, count), store.add(Probes, 19)
    store[Bodies.n], store[Probes.n] = rng.integers(0, 50, count), rng.integers(0, 50, 19)
    return store, bodies, probes


def shuffle(store, relation, rng):
    """Store a table's rows in a random order, among holes."""
    storage = context_of(store).storage
    rows = storage.rows(relation.__table__)
    buffer, order = new_order(rows.count + 20)
    order[:] = -1
    order[rng.permutation(len(order))[: rows.count]] = np.arange(rows.count)
    renumber(storage, rows, buffer)


@pytest.mark.smoke
@pytest.mark.devices("python", *EACH_WIDTH, *GPUS)
def test_gravity_between_all_pairs(device):
    (store, bodies, _), rng = filled(device), np.random.default_rng(1)
    store[Bodies.pos], store[Bodies.mass] = rng.normal(size=(37, 3)), rng.uniform(1, 2, 37)

    @kernel
    def attract(a: Row[Bodies]) -> None:
        for b in bodies:
            if b != a:
                r = b.pos - a.pos
                a.acc += r * b.mass / (dot(r, r) * sqrt(dot(r, r)))

    attract(bodies)
    r = store[Bodies.pos] - store[Bodies.pos][:, None]
    cubes = np.linalg.norm(r, axis=2) ** 3 + np.eye(37)
    want = (r * (store[Bodies.mass] / cubes)[..., None]).sum(axis=1)
    assert np.allclose(store[Bodies.acc], want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", seeds(3))
def test_rows_come_by_id_however_the_table_is_moved_and_resized(seed, device):
    (store, bodies, _), rng = filled(device), np.random.default_rng(seed)
    kept = rng.random(37) < 0.4
    store[Bodies.hits] = kept
    subset = bodies.where(kept)
    changes = [
        lambda: shuffle(store, Bodies, rng),
        lambda: store.append(Bodies, 21, {Bodies.n: rng.integers(0, 50, 21)}),
        lambda: store.delete(bodies.where(rng.random(len(bodies)) < 0.5) - subset),
        lambda: shuffle(store, Probes, rng),
    ]
    for change in (0, *rng.permutation(4), 0):
        for rows in bodies, subset:
            check_digest(store, rows, Bodies.n)
        changes[change]()
    store.delete(bodies)
    check_digest(store, bodies, Bodies.n)


def test_built_ins_take_a_set(device):
    store, bodies, probes = filled(device)
    odd = bodies.where(store[Bodies.n] % 2 == 1)
    none = odd - odd

    @kernel
    def look(p: Row[Probes]) -> None:
        p.best = min((b for b in odd if b.n > p.n), key=lambda b: b.n, default=None)
        p.digest = sum(a.n for a in odd if any(b.n == a.n + p.n for b in bodies))
        p.count = sum(i * b.n for i, b in enumerate(odd)) + sum(b in odd for b in bodies)
        p.count += 1000 * (p.best in odd) + (p in odd) + all(b.n < 0 for b in none) + bool(none)

    look(probes)
    n, theirs, ids = store[Bodies.n], store[Probes.n], odd.ids()
    best = [min((i for i in ids if n[i] > x), key=n.__getitem__, default=-1) for x in theirs]
    assert store[Probes.best].tolist() == best
    assert -1 in best
    assert store[Probes.digest].tolist() == [sum(a for a in n[ids] if a + x in n) for x in theirs]
    rest = np.arange(len(ids)) @ n[ids] + len(ids) + 1
    assert store[Probes.count].tolist() == [rest + 1000 * (i >= 0) for i in best]


@pytest.mark.devices("python", *EACH_WIDTH, *GPUS)
def test_a_loop_reduces_into_its_rows_and_into_globals_until_it_breaks(device):
    store, bodies, probes = filled(device)
    turns = Global(Int32)
    shuffle(store, Bodies, np.random.default_rng(0))

    @kernel
    def visit(p: Row[Probes]) -> None:
        for b in bodies:
            if b.n == p.n:
                break
            if b.n > p.n:
                b.hits += p.n
                b.mass = max(b.mass, Float32(p.n))
            turns.value += 1

    visit(probes)
    n, theirs = store[Bodies.n], store[Probes.n][:, None]
    reached = np.cumsum(n == theirs, axis=1) == 0
    assert store[turns] == reached.sum()
    assert np.array_equal(store[Bodies.hits], (theirs * (reached & (n > theirs))).sum(axis=0))
    assert np.array_equal(store[Bodies.mass], (theirs * (reached & (n > theirs))).max(axis=0))


@pytest.mark.parametrize(
    "shape", [(3, 5), pytest.param((2, 130), marks=pytest.mark.slow("python")), (0, 4)], ids=str
)
def test_a_grid_is_gone_through_in_c_order(shape, device):
    store, _, _ = filled(device)
    cells = store.add(Cells, shape)
    store[Cells.n] = n = np.random.default_rng(0).integers(0, 50, shape)
    check_digest(store, cells, Cells.n)
    check_digest(store, cells.where(n > 40), Cells.n)
    total = Field(Cells, Int32)

    @kernel
    def column_sums(c: Row[Cells]) -> None:
        total[c] = sum(d(0, 1).n for d in cells if index(d).y == index(c).y)

    column_sums(cells)
    shifted = n[:, np.minimum(np.arange(shape[1]) + 1, shape[1] - 1)]
    assert (store[total] == shifted.sum(axis=0)).all()


def test_a_graph_follows_a_joins_output_and_a_checkpoint(device, tmp_path):
    store, bodies, probes = filled(device)
    pairs, limit, graph = store.add(Pairs), Global(Int32), Graph(store)

    @join
    def close(p: Row[Probes], b: Row[Bodies]) -> None:
        if p.n + b.n < limit.value:
            emit(Pairs).n = b.n

    graph.call(close, probes, bodies)
    graph.call(digest, probes, pairs)
    for store[limit] in 20, 0, 9:
        graph.run()
        assert (store[Probes.count] == len(pairs)).all()
        assert (store[Probes.digest] == digests(store, store[Pairs.n], pairs.ids())).all()
    check_digest(store, bodies, Bodies.n)
    store.save(tmp_path / "saved")
    store.append(Bodies, 3)
    check_digest(store, bodies, Bodies.n)
    store.load(tmp_path / "saved")
    assert len(bodies) == 37
    check_digest(store, bodies, Bodies.n)


def test_a_graph_counts_the_rows_that_a_kernel_before_it_has_emitted():
    store, bodies, probes = filled()
    pairs, graph = store.add(Pairs), Graph(store)

    @kernel
    def pick(b: Row[Bodies]) -> None:
        if b.n < 10:
            emit(Pairs).n = b.n

    graph.call(pick, bodies)
    graph.call(kernel(lambda p: setattr(p, "count", Int32(len(pairs)))), probes)
    graph.run()
    assert (store[Probes.count] == np.count_nonzero(store[Bodies.n] < 10)).all()


def test_a_graph_follows_rows_that_are_added_and_refuses_a_lost_subset_before_it_starts():
    store, bodies, probes = filled()
    first, graph = bodies.where(np.arange(37) < 5), Graph(store)

    @kernel
    def tally(p: Row[Probes]) -> None:
        p.n += Int32(len(bodies))

    graph.call(tally, probes)
    graph.call(digest, probes, first)
    store[Probes.n] = 0
    graph.run()
    store.append(Bodies, 3)
    graph.run()
    store.delete(first)
    with pytest.raises(DataError, match="dates from before rows of Bodies were deleted"):
        graph.run()
    with pytest.raises(DataError, match="dates from before rows of Bodies were deleted"):
        digest(probes, first)
    assert (store[Probes.n] == 77).all()


def test_the_race_check_sees_that_every_row_is_read():
    _, bodies, _ = filled()

    @kernel
    def centre(a: Row[Bodies]) -> None:
        a.n -= sum(b.n for b in bodies)

    @kernel
    def overwrite(a: Row[Bodies]) -> None:
        for b in bodies:
            b.hits = a.n

    with pytest.raises(EffectError, match=r"(?s)races on Bodies\.n.*reads it on another row"):
        centre(bodies)
    with pytest.raises(EffectError, match=r"races on Bodies\.hits"):
        overwrite(bodies)


def test_a_set_must_be_of_the_kernels_store_and_of_rows():
    (_, bodies, probes), (_, elsewhere, _) = filled(), filled()
    with pytest.raises(DataError, match="a set of Bodies, which is of another store"):
        digest(probes, elsewhere)
    with pytest.raises(SchemaError, match="needs the rows of a table"):
        digest(probes, bodies.product(bodies))
    with pytest.raises(KernelError, match="of nothing"):
        kernel(lambda p, rows: setattr(p, "n", min(b.n for b in rows)))(probes, bodies - bodies)


@pytest.mark.parametrize("make", [lambda rows: rows, Worklist], ids=["set", "worklist"])
def test_a_hosts_row_or_a_number_is_refused_on_the_left_of_in(make):
    _, bodies, probes = filled("python")
    rows, first = make(bodies), bodies[0]
    with pytest.raises(StagingError, match="is a row of the host"):
        kernel(lambda p: setattr(p, "n", Int32(first in rows)))(probes)
    with pytest.raises(StagingError, match="`in` needs a row, not"):
        kernel(lambda p: setattr(p, "n", Int32(p.n in rows)))(probes)


def test_a_set_in_a_kernel_is_refused_in_a_join_and_in_export(tmp_path):
    store, bodies, probes = filled()

    @join
    def pairs(p: Row[Probes], b: Row[Bodies]) -> None:
        p.count += Int32(len(bodies))

    @kernel
    def count(p: Row[Probes]) -> None:
        p.count = Int32(len(bodies))

    with pytest.raises(StagingError, match="a set of Bodies works only in a kernel"):
        pairs(probes, bodies)
    module = Module("counts", store)
    with pytest.raises(DeviceError, match="uses a set of Bodies, so it cannot be exported"):
        module.kernel("count", count, probes), module.write(tmp_path)


def test_a_kernel_does_not_keep_the_store_of_a_set_that_it_was_given():
    store, bodies, probes = filled()
    digest(probes, bodies)
    context = weakref.ref(context_of(store))
    gc.disable()
    try:
        del store, bodies, probes
        assert context() is None
    finally:
        gc.enable()
