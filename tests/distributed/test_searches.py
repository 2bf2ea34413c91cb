"""`Neighbours` and loops over a set, on a store that ranks share."""

from __future__ import annotations

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
from support.devices import DEVICES, eager_store
from support.seeds import seeds

from relalg import (
    Box2,
    DataError,
    DeviceError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    KernelError,
    Neighbours,
    Relation,
    Row,
    Store,
    Tree,
    Vec2f,
    Vec2i,
    Vec3d,
    dot,
    floor,
    index,
    kernel,
    locate,
    row_id,
)
from relalg.runtime.context import context_of
from relalg.staging import ir
from relalg.staging.passes.rebuild import rebuild
from relalg.typed.fields import column_of

pytestmark = [pytest.mark.ranks(2), pytest.mark.devices("cpu")]
CUTOFF, SPACING, DT = 2.5, 1.2, 0.005


class Atoms(Relation):
    pos: Field[Atoms, Vec3d]
    vel: Field[Atoms, Vec3d]
    force: Field[Atoms, Vec3d]


class Kinds(Relation):
    weight: Field[Kinds, Int32]
    hits: Field[Kinds, Int32]


class Dots(Relation):
    pos: Field[Dots, Vec2f]
    other: Field[Dots, Vec2f]
    n: Field[Dots, Int32]
    seen: Field[Dots, Int32]
    hits: Field[Dots, Int32]


class Probes(Relation):
    pos: Field[Probes, Vec2f]
    seen: Field[Probes, Int32]
    best: Field[Probes, Row[Dots] | None]


class Cells(Grid2, periodic=True):
    n: Field[Cells, Int32]


def tables_of(store):
    return context_of(store).executor._tables


def ghosts(store, relation):
    local = tables_of(store).of(relation.__table__)
    return len(local.ids()) - len(local.ownership.owned)


def liquid(store, shape, is_periodic):
    """Lennard-Jones atoms that flow along the box. Each pair is computed once, for both."""
    rng, count, energy = np.random.default_rng(0), np.prod(shape), Global(Float64)
    atoms, sides = store.add(Atoms, count), SPACING * np.array(shape)
    lattice = rng.permutation(np.indices(shape).reshape(3, -1).T)
    store[Atoms.pos] = SPACING * lattice + rng.uniform(-0.05, 0.05, (count, 3))
    store[Atoms.vel] = rng.normal(size=(count, 3)) + np.outer(lattice[:, 1] - 2, [2, 0, 0])
    near = Neighbours(atoms, lambda a: a.pos, CUTOFF, period=sides if is_periodic else None)

    @kernel
    def interact(a: Row[Atoms]) -> None:
        for b, r in near.around(a.pos):
            if row_id(a) < row_id(b):
                s = 1 / dot(r, r)
                pull = 48 * s**4 * (0.5 - s**3) * r
                a.force += pull
                b.force -= pull
                energy.value += 4 * s**3 * (s**3 - 1)

    @kernel
    def move(a: Row[Atoms]) -> None:
        a.vel += DT * a.force
        a.pos += DT * a.vel
        a.force = Vec3d(0)

    step = Graph(store)
    step.call(interact, atoms)
    step.call(move, atoms)
    return step, energy


@pytest.mark.smoke
@pytest.mark.sampled
@pytest.mark.ranks(2, 1, 3, 4)
def test_lennard_jones_equals_one_process(comm):
    shared, alone, shape, is_periodic = Store(comm=comm), Store(), (48, 5, 5), comm.size % 2 == 0
    (step, energy), (same_step, same_energy) = (
        liquid(x, shape, is_periodic) for x in (shared, alone)
    )
    step.run(), same_step.run()
    first, epochs = shared.owned(Atoms).ids(), set()
    for _ in range(100):
        step.run(), same_step.run()
        epochs.add(tables_of(shared).epoch)
        # Two layers of under two radii each, with room for the density to vary
        assert ghosts(shared, Atoms) < 25 * 4 * CUTOFF / SPACING
    for field in Atoms.pos, Atoms.vel:
        assert np.allclose(shared[field], alone[field], rtol=0, atol=1e-9)
    assert shared[energy] == pytest.approx(alone[same_energy], rel=1e-11)
    last = shared.owned(Atoms).ids()
    assert len(last) == pytest.approx(1200 / comm.size, rel=0.1)
    assert comm.size == 1 or len(np.setdiff1d(last, first)) > 5
    assert len(epochs) < 15  # the halo lasts for many steps


def scattered(comm, device="cpu", count=240, seed=0):
    """Coordinates are multiples of 1/16, so that no test of distance depends on rounding."""
    store, rng = eager_store(device, threads=1, comm=comm), np.random.default_rng(seed)
    dots, probes = store.add(Dots, count), store.add(Probes, 60)
    store[Dots.pos], store[Probes.pos] = (
        rng.integers(0, [640, 64], (n, 2)) / 16 for n in (count, 60)
    )
    store[Dots.n] = rng.integers(1, 100, count)
    return store, dots, probes, rng


def within(points, others, radius, period=(None, None)):
    with np.errstate(invalid="ignore"):
        r = others.astype(np.float64) - points[:, None]
        for axis, length in enumerate(period):
            r[..., axis] -= length * np.rint(r[..., axis] / length) if length else 0
        return (r**2).sum(axis=2) < radius**2


@kernel
def tally(d, near) -> None:
    d.seen = 0
    for b, _ in near.around(d.pos):
        d.seen += b.n
        b.hits += 1


def check_tally(store, over, near, searched, *reach):
    relation = Dots if over is store.all(Dots) else Probes
    store[Dots.hits] = 0
    tally(over, near)
    found = within(store[relation.pos], store[Dots.pos], *reach)
    found &= np.isin(np.arange(found.shape[1]), searched.ids())
    assert np.array_equal(store[relation.seen], found @ store[Dots.n])
    assert np.array_equal(store[Dots.hits], found.sum(axis=0))


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize("seed", seeds(2))
def test_searches_equal_brute_force_whatever_happens_between_them(comm, seed, tmp_path):
    store, dots, probes, rng = scattered(comm, seed=seed)
    period, radius = [(40, 4), (None, None), (40, None)][seed % 3], Global(Float32, 1)
    some = dots.where(np.arange(240) % 3 > 0)
    searches = {x: Neighbours(x, lambda d: d.pos, radius, period=period) for x in (dots, some)}

    def shift(field, steps, share=1.0):
        pos = store[field]
        store[field] = pos + rng.integers(-steps, steps + 1, pos.shape) / 16 * (
            rng.random((len(pos), 1)) < share
        )

    def lose():
        pos = store[Dots.pos].copy()
        pos[~np.isfinite(pos)] = 2
        pos[rng.integers(len(pos), size=3), 0] = np.nan, np.inf, -np.inf
        store[Dots.pos] = pos

    def swap():
        store[Dots.other] = rng.permutation(store[Dots.pos])
        store.swap(Dots.pos, Dots.other)

    def reload():
        store.save(path := comm.bcast(tmp_path) / "saved")
        swap()
        check_tally(store, dots, searches[dots], dots, store[radius], period)
        store.load(path)

    changes = [
        *[lambda: shift(Dots.pos, 2)] * 4,
        lambda: shift(Dots.pos, 900, 0.02),
        lambda: shift(Probes.pos, 100),
        lambda: store.__setitem__(Dots.n, rng.integers(1, 100, len(dots))),
        lambda: store.__setitem__(radius, rng.choice([0.25, 1.03125, 2])),
        lambda: store.append(Dots, 9, {Dots.pos: rng.integers(0, 64, (9, 2)) / 16, Dots.n: 5}),
        lambda: store.delete(dots.where(rng.random(len(dots)) < 0.3) - some),
        lose,
        swap,
    ]
    for change in (*(changes[i] for i in rng.permutation(len(changes))), reload):
        for searched, near in searches.items():
            for over in dots, probes:
                check_tally(store, over, near, searched, store[radius], period)
        change()
    check_tally(store, probes, searches[dots], dots, store[radius], period)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.devices(*DEVICES)
def test_another_tables_rows_go_to_the_points_that_they_search_round(comm, device):
    store, dots, probes, _ = scattered(comm, device)
    near = Neighbours(dots, lambda d: d.pos, 1, period=(40, None))
    for _ in range(2):
        check_tally(store, probes, near, dots, 1, (40, None))
        assert ghosts(store, Dots) < 40
        store[Probes.pos] = np.add(store[Probes.pos], (0.125, 0))
    assert "the points of Neighbours(Dots): " in tally.explain(probes, near)


@pytest.mark.slow
def test_searches_nest_follow_keys_and_keep_rows(comm):
    store, dots, probes, rng = scattered(comm)
    store.add(Kinds, 5)
    kind = Field(Dots, Row[Kinds])
    store[Kinds.weight], store[kind] = weights, kinds = np.arange(5), rng.integers(5, size=240)
    near = Neighbours(dots, lambda d: d.pos + Vec2f(kind[d].weight, 0), 1)

    @kernel
    def look(p: Row[Probes]) -> None:
        p.best = max((b for b, _ in near.around(p.pos)), key=row_id, default=None)
        for b, _ in near.around(p.pos):
            kind[b].hits += 1
            p.seen += sum(c.n for c, _ in near.around(b.pos - Vec2f(5, 0)))

    look(probes)
    pos = store[Dots.pos] + np.outer(weights[kinds], [1, 0])
    found = within(store[Probes.pos], pos, 1)
    further = within(store[Dots.pos] - (5, 0), pos, 1)
    assert np.array_equal(store[Probes.seen], found @ (further @ store[Dots.n]))
    assert np.array_equal(store[Kinds.hits], np.bincount(kinds, found.sum(axis=0)))
    assert np.array_equal(store[Probes.best], (found * np.arange(1, 241)).max(axis=1) - 1)


@pytest.mark.slow
def test_a_kernel_may_both_locate_cells_and_search(comm):
    store, dots, _, rng = scattered(comm)
    store.add(Cells, (40, 4))
    store[Cells.n] = n = rng.integers(0, 9, (40, 4))
    near = Neighbours(dots, lambda d: d.pos, 1, period=(40, 4))

    @kernel
    def look(d: Row[Dots]) -> None:
        cell = locate(Cells, floor(d.pos).astype(Int32))
        found = near.around(d.pos + Vec2f(cell.n, 0))
        d.seen = sum(locate(Cells, floor(b.pos).astype(Int32) + Vec2i(7, 0)).n for b, _ in found)

    for _ in range(2):
        look(dots)
        pos = store[Dots.pos]
        x, y = np.floor(pos).astype(int).T
        found = within(pos + np.outer(n[x % 40, y], [1, 0]), pos, 1, (40, 4))
        assert np.array_equal(store[Dots.seen], found @ n[(x + 7) % 40, y])
        store[Dots.pos] = np.add(pos, (13, 0))


def test_the_cells_of_a_grid_can_be_searched_by_a_position_that_reads_a_global(comm):
    store, dots, _, rng = scattered(comm, "python", count=30)
    cells, shift = store.add(Cells, (40, 2)), Global(Vec2f)
    store[Cells.n] = n = rng.integers(0, 9, (40, 2))
    near = Neighbours(cells, lambda c: index(c).astype(Float32) + shift.value, 1, period=(40, None))

    @kernel
    def look(d: Row[Dots]) -> None:
        d.seen = sum(c(1, 0).n for c, _ in near.around(d.pos))

    for store[shift] in (0, 0), (0.125, 0), (7, 1):
        look(dots)
        centres = np.indices((40, 2)).reshape(2, -1).T + store[shift]
        found = within(store[Dots.pos], centres, 1, (40, None))
        assert np.array_equal(store[Dots.seen], found @ np.roll(n, -1, axis=0).ravel())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("case", ["no rows", "one point", "given ranks"])
def test_rows_that_cannot_be_shared_evenly(comm, case):
    store, dots, probes, _ = scattered(comm, count=0 if case == "no rows" else 240)
    if case == "one point":
        store[Dots.pos] = store[Probes.pos][0]
    if case == "given ranks":
        store.partition(Dots, np.arange(240) % 2)
    near = Neighbours(dots, lambda d: d.pos, 1)
    for over in dots, probes:
        check_tally(store, over, near, dots, 1)
    if case == "given ranks":
        assert (store.owned(Dots).ids() % 2 == comm.rank).all()


@pytest.mark.slow
def test_errors_reach_every_rank_and_leave_the_store_usable(comm):
    store, dots, _, _ = scattered(comm)
    radius, some = Global(Float32, 3), dots.where(np.arange(240) < 9)

    def position(d):
        assert d.n >= 0, "no place"
        return d.pos

    near, lost = (Neighbours(x, position, radius, period=4) for x in (dots, some))
    with pytest.raises(DataError, match="above half the period"):
        tally(dots, near)
    store[radius], n = 1, store[Dots.n]
    store[Dots.n] = np.where(np.arange(240) == 200, -1, n)
    with pytest.raises(KernelError, match=r"(?s)on row 200.*no place"):
        tally(dots, near)
    store[Dots.n] = n
    tally(dots, lost)
    store.delete(some)
    with pytest.raises(DataError, match="dates from before"):
        tally(dots, lost)
    check_tally(store, dots, near, dots, 1, (4, 4))


def test_a_kernel_fails_rather_than_search_further_than_its_inspector_saw(comm):
    from relalg.distributed.inspector import Inspector  # which starts MPI

    store, dots, probes, _ = scattered(comm, "python", count=40)
    original, near = Inspector.program, Neighbours(dots, lambda d: d.pos, 1)
    store[Probes.pos] = 20

    def blind(self, *, records):
        def replace(_, node):
            if isinstance(node, ir.LoadField) and node.column is column_of(Probes.pos):
                return [ir.Op(node.type, "abs", args=(ir.Const(node.type, np.float32(9)),))]
            return [node]

        return rebuild(original(self, records=records), replace)

    with (
        mock.patch.object(Inspector, "program", blind),
        pytest.raises(KernelError, match=r"row 0 of Probes: .* rounding .* Neighbours\(Dots\)"),
    ):
        tally(probes, near)


def test_a_tree_is_refused_by_name(comm):
    _, dots, _, _ = scattered(comm, "python")

    def look():
        tree = Tree(dots, lambda d: Box2.around(d.pos))
        kernel(lambda d: setattr(d, "n", Int32(len(tree.overlapping(Box2.around(d.pos))))))(dots)

    with pytest.raises(DeviceError, match=r"Tree.* runs on one rank"):
        look()


def test_kernels_share_one_build_until_the_positions_change(comm):
    _, dots, _, _ = scattered(comm)
    near = Neighbours(dots, lambda d: d.pos, 1)
    for _ in range(3):
        tally(dots, near)
    with mock.patch("relalg.spatial.cell_lists.grouping.group", side_effect=AssertionError):
        tally(dots, near)


@pytest.mark.ranks(1, 3)
@pytest.mark.devices("python", "cpu")
def test_loops_over_sets_see_every_row_in_order(comm, device):
    store, dots, probes, rng = scattered(comm, device, count=30)
    cells, some = store.add(Cells, (6, 3)), dots.where(np.arange(30) % 4 == 1)
    store[Cells.n] = rng.integers(0, 9, (6, 3))
    corners = cells.where(np.isin(np.arange(18), (0, 2, 15, 17)))

    @kernel
    def digest(p: Row[Probes], rows) -> None:
        p.seen = row_id(p)
        for b in rows:
            p.seen = (3 * p.seen + b.n + row_id(b)) % 10007

    @kernel
    def count(d: Row[Dots]) -> None:
        d.seen = Int32(len(cells)) * (d in some)
        for b in some:
            b.hits += 1

    count(dots)
    assert np.array_equal(store[Dots.seen], 18 * (np.arange(30) % 4 == 1))
    assert np.array_equal(store[Dots.hits], 30 * (np.arange(30) % 4 == 1))
    for _ in range(2):
        for rows, field in (dots, Dots.n), (some, Dots.n), (cells, Cells.n), (corners, Cells.n):
            digest(probes, rows)
            want, n = np.arange(60), store[field].ravel()
            for i in rows.ids():
                want = (3 * want + n[i] + i) % 10007
            assert np.array_equal(store[Probes.seen], want)
        store.append(Dots, 4, {Dots.n: 7})
        store[Cells.n] = store[Cells.n] + 1


def test_counting_or_testing_a_searched_set_adds_no_ghosts(comm):
    store, dots, probes, _ = scattered(comm, "python", count=80)
    near, is_odd = Neighbours(dots, lambda d: d.pos, 1), np.arange(80) % 2 == 1
    odd = dots.where(is_odd)

    @kernel
    def look(d: Row[Dots]) -> None:
        d.seen = Int32(len(probes)) + sum(b.n for b, _ in near.around(d.pos) if b in odd)

    found = within(store[Dots.pos], store[Dots.pos], 1) & is_odd
    for count in 60, 63:
        look(dots)
        assert np.array_equal(store[Dots.seen], count + found @ store[Dots.n])
        assert ghosts(store, Dots) < 12
        store.append(Probes, 3)


def test_a_store_that_has_been_searched_is_freed_at_once(comm):
    def search():
        store, dots, _, _ = scattered(comm)
        near = Neighbours(dots, lambda d: d.pos, 1)
        tally(dots, near)
        return weakref.ref(tables_of(store).context)

    gc.disable()
    try:
        assert search()() is None
    finally:
        gc.enable()
