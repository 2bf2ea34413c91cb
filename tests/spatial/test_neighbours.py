"""`Neighbours`: the loops that it stands in, when it is rebuilt, and what it refuses."""

from __future__ import annotations

import gc
import weakref
from typing import Literal

import numpy as np
import pytest
from support.clouds import Cloud, brute_force, cloud_of
from support.devices import COMPILED, eager_store

from relalg import (
    Array,
    Bool,
    Box2,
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
    Neighbours,
    Query,
    Relation,
    Row,
    StagingError,
    Store,
    Tree,
    Vec2f,
    Vec3f,
    Worklist,
    dot,
    emit,
    index,
    kernel,
    length,
    row_id,
)
from relalg.export import Module
from relalg.runtime.context import context_of
from relalg.spatial.cell_lists import CellList
from relalg.storage.renumber import reorder
from relalg.typed.fields import column_of

IN_ORDER = "gathers them one by one"


class Kinds(Relation):
    weight: Field[Kinds, Int32]
    total: Field[Kinds, Int32]
    dots: Query[Kinds, Dots] = Query(lambda d: d.kind)


class Dots(Relation):
    pos: Field[Dots, Vec2f]
    vel: Field[Dots, Vec2f]
    kind: Field[Dots, Row[Kinds]]
    maybe: Field[Dots, Row[Kinds] | None]
    mass: Field[Dots, Int32]
    count: Field[Dots, Int32]
    other: Field[Dots, Int32]
    gap: Field[Dots, Float32]
    listed: Field[Dots, Array[Literal[12], Int32]]
    flag: Field[Dots, Bool]
    closest: Field[Dots, Row[Dots] | None]


class Bonds(Relation):
    ends: Field[Bonds, tuple[Row[Dots], Row[Dots]]]
    total: Field[Bonds, Int32]


class Cells(Grid2):
    mass: Field[Cells, Int32]


class Scene:
    def __init__(self, device="cpu", count=40, side=6, period=None, scatter=None):
        self.store, rng = eager_store(device, scatter=scatter), np.random.default_rng(0)
        self.kinds, self.dots = self.store.add(Kinds, 5), self.store.add(Dots, count)
        self.pos = rng.integers(0, 256 * side, (count, 2)) / 256
        self.mass, self.kind = rng.integers(1, 100, count), rng.integers(0, 5, count)
        self.store[Dots.pos], self.store[Dots.mass] = self.pos, self.mass
        self.store[Dots.kind], self.store[Kinds.weight] = self.kind, np.arange(5) + 1
        self.near = Neighbours(self.dots, lambda d: d.pos, 1.0, period=period)
        self.pairs, self.ways = brute_force(self.pos, self.pos, 1.0, period)


@pytest.mark.parametrize("period", [None, 6.0])
@pytest.mark.sampled
def test_a_loop_takes_break_continue_return_and_the_built_ins(device, period):
    s = Scene(device, period=period)
    near, store, others = s.near, s.store, s.pairs & ~np.eye(40, dtype=bool)

    def has_heavy(a):
        for b, _ in near.around(a.pos):  # noqa: SIM110
            if b.mass > 80:
                return True
        return False

    @kernel
    def look(a: Row[Dots]) -> None:
        a.count, a.other = 0, sum(b.mass for b, _ in near.around(a.pos))
        a.gap = min((length(r) for b, r in near.around(a.pos) if b != a), default=9.0)
        a.flag = has_heavy(a) and not any(b.mass < 10 for b, _ in near.around(a.pos))
        best = 9.0
        for b, r in near.around(a.pos):
            if b == a:
                continue
            if length(r) < best:
                a.closest, best = b, length(r)
        for _ in near.around(a.pos):
            a.count += 1
            if a.count == 3:
                break

    look(s.dots)
    gaps = np.where(others, np.linalg.norm(s.ways, axis=2), 9)
    assert (store[Dots.other] == s.pairs @ s.mass).all()
    assert store[Dots.gap] == pytest.approx(gaps.min(axis=1))
    assert (store[Dots.flag] == (s.pairs @ (s.mass > 80)) & ~(s.pairs @ (s.mass < 10))).all()
    assert (store[Dots.closest] == np.where(others.any(axis=1), gaps.argmin(axis=1), -1)).all()
    assert (store[Dots.count] == np.minimum(s.pairs.sum(axis=1), 3)).all()


@pytest.mark.slow
def test_searches_nest_and_stand_in_other_loops(device):
    s = Scene(device)
    near, store = s.near, s.store
    wide = Neighbours(s.dots, lambda d: d.pos + Vec2f(0.5, 0), 2.0)

    @kernel
    def nested(a: Row[Dots], turns: int) -> None:
        for b, _ in near.around(a.pos):
            a.count += sum(b.mass * c.mass for c, _ in wide.around(b.pos))
        for k in range(turns):
            if a.mass % 2 == 0:
                a.other += sum(k * b.mass for b, _ in near.around(a.pos + Vec2f(k, 0)))

    @kernel
    def by_kind(k: Row[Kinds]) -> None:
        for a in k.dots:
            for b, _ in near.around(a.pos):
                k.total += a.mass * b.mass
            k.total += sum(b.kind.weight + len(b.kind.dots) for b, _ in near.around(a.pos))

    nested(s.dots, 3)
    by_kind(s.kinds)
    further = brute_force(s.pos + np.array([0.5, 0]), s.pos, 2.0)[0]
    assert (store[Dots.count] == s.pairs @ (s.mass * (further @ s.mass))).all()
    shifted = (k * brute_force(s.pos, s.pos + np.array([k, 0]), 1.0)[0] @ s.mass for k in (1, 2))
    assert (store[Dots.other] == sum(shifted) * (s.mass % 2 == 0)).all()
    each = s.mass * (s.pairs @ s.mass) + s.pairs @ (s.kind + 1 + np.bincount(s.kind)[s.kind])
    assert (store[Kinds.total] == np.bincount(s.kind, each)).all()


def test_a_loop_scatters_to_both_rows_and_into_globals(device):
    s = Scene(device, 60, period=6.0)
    near, store, pairs, farthest = s.near, s.store, Global(Int32), Global(Float32)

    @kernel
    def share(a: Row[Dots]) -> None:
        for b, r in near.around(a.pos):
            if row_id(a) < row_id(b):
                a.count += b.mass
                b.count += a.mass
                pairs.value += 1
                farthest.value = max(farthest.value, dot(r, r))

    share(s.dots)
    assert (store[Dots.count] == s.pairs @ s.mass - s.mass).all()
    assert store[pairs] == (s.pairs.sum() - 60) // 2
    assert store[farthest] == (s.ways**2).sum(axis=2).max()


@pytest.mark.parametrize("shape", [(7, 6), (2, 130)])
@pytest.mark.sampled
@pytest.mark.long
def test_a_grid_searches_and_is_searched(device, shape):
    s = Scene(device)
    near, store, cells = s.near, s.store, s.store.add(Cells, shape)
    nodes = Neighbours(cells, lambda c: index(c).astype(Float32), 1.0)

    @kernel
    def deposit(c: Row[Cells]) -> None:
        c.mass = sum(b.mass + index(c).y for b, _ in near.around(index(c).astype(Float32)))

    @kernel
    def sample(a: Row[Dots]) -> None:
        a.count = sum(c.mass + c(0, 1).mass for c, _ in nodes.around(a.pos))

    deposit(cells)
    sample(s.dots)
    at = np.indices(shape).reshape(2, -1).T
    pairs = brute_force(s.pos, at, 1.0)[0]
    mass = (pairs @ s.mass + pairs.sum(axis=1) * at[:, 1]).reshape(shape)
    assert (store[Cells.mass] == mass).all()
    both = mass + np.concatenate([mass[:, 1:], mass[:, -1:]], axis=1)
    assert (store[Dots.count] == both.ravel() @ pairs).all()


@pytest.mark.slow
@pytest.mark.long
def test_a_kernel_emits_from_a_loop_and_after_one(device):
    s = Scene(device)
    near, store = s.near, s.store
    store.add(Bonds)

    @kernel
    def bond(a: Row[Dots]) -> None:
        total = sum(b.mass for b, _ in near.around(a.pos))
        for b, _ in near.around(a.pos):
            if b != a:
                new = emit(Bonds)
                new.ends, new.total = (a, b), total

    bond(s.dots)
    ends = store[Bonds.ends]
    assert sorted(ends.tolist()) == np.argwhere(s.pairs & ~np.eye(40, dtype=bool)).tolist()
    assert (store[Bonds.total] == (s.pairs @ s.mass)[ends[:, 0]]).all()


@pytest.mark.slow
def test_no_row_moves_between_the_counting_and_the_writing_of_emits():
    s, rng = Scene(count=300), np.random.default_rng(0)
    near, store = s.near, s.store
    store.add(Bonds)

    @kernel
    def bond(a: Row[Dots]) -> None:
        a.count = 0
        for b, _ in near.around(a.pos):
            if b.mass < 20:
                break
            emit(Bonds).ends = a, b
            a.count += 1

    weigh = counting(near)
    for _ in range(12):
        store[Dots.pos] = rng.integers(0, 8, (300, 2)) / 2
        weigh(s.dots)  # which brings a renumbering nearer
        bond(s.dots)
        assert (np.bincount(store[Bonds.ends][:, 0], minlength=300) == store[Dots.count]).all()


def test_the_keys_of_found_rows_follow_the_rows_that_they_lead_to():
    s = Scene()
    near, store, storage = s.near, s.store, context_of(s.store).storage
    store[Dots.maybe] = s.kind

    @kernel
    def alike(a: Row[Dots]) -> None:
        a.count = sum(Int32(b.maybe == a.maybe) for b, _ in near.around(a.pos))

    for _ in range(3):
        alike(s.dots)
        assert (store[Dots.count] == (s.pairs & (s.kind[:, None] == s.kind)).sum(axis=1)).all()
        store[Dots.pos] = s.pos
        alike(s.dots)
        reorder(storage, storage.rows(Kinds.__table__), np.roll(np.arange(5), 1))


@pytest.mark.slow
@pytest.mark.parametrize("period", [None, float(np.float32(0.7))])
def test_rounding_loses_no_row_at_the_edge_of_a_cell_or_of_the_box(period):
    store, rng = Store(), np.random.default_rng(0)
    dots, radius = store.add(Dots, 256), Global(Float32)
    weigh = counting(Neighbours(dots, lambda d: d.pos, radius, period=period))
    store[Dots.mass] = 1
    for origin in 0, -37.3, 4321.9, 3e5:
        for reach in np.float32(0.7 / np.array([2, 2.001, 3, 3.001, 7.3])).tolist():
            lattice = np.indices((16, 16)).reshape(2, -1).T * rng.uniform(0.999, 1.001, 2)
            store[Dots.pos], store[radius] = origin + reach * lattice, reach
            weigh(dots)
            pos, error = store[Dots.pos], 3e-7 * reach + 1e-6 * (period or 0)
            least, most = (
                brute_force(pos, pos, reach + x, period)[0].sum(axis=1) for x in (-error, error)
            )
            assert ((least <= store[Dots.count]) & (store[Dots.count] <= most)).all()


@pytest.mark.slow
@pytest.mark.long
def test_a_loop_follows_keys_and_indexes_a_global(device):
    s, table = Scene(device), Global(Array[Literal[6], Int32], np.arange(6) ** 2)
    near, store = s.near, s.store

    @kernel
    def mix(a: Row[Dots]) -> None:
        for b, _ in near.around(a.pos):
            if a.kind != b.kind:
                a.count += a.kind.weight * table.value[b.kind.weight] + a.mass // b.mass

    mix(s.dots)
    terms = np.outer(s.kind + 1, (s.kind + 1) ** 2) + s.mass[:, None] // s.mass
    assert (store[Dots.count] == (terms * s.pairs * (s.kind[:, None] != s.kind)).sum(axis=1)).all()


@pytest.mark.slow
@pytest.mark.long
def test_a_loop_fills_arrays_at_computed_indices(device):
    s = Scene(device, period=6.0)
    near, store = s.near, s.store

    @kernel
    def note(a: Row[Dots]) -> None:
        a.count, bins = 0, Array[Literal[20], Int32](*[0] * 20)
        for b, _ in near.around(a.pos):
            a.listed[a.count] = b.mass
            a.count += 1
            bins[b.mass // 5] += 1
        for k in range(20):
            a.other += bins[k] * sum(k + 1 for _ in near.around(a.pos))

    note(s.dots)
    masses = [sorted(s.mass[row]) for row in s.pairs]
    assert [sorted(row[row > 0]) for row in store[Dots.listed]] == masses
    assert (store[Dots.other] == (s.pairs @ (s.mass // 5) + s.pairs.sum(1)) * s.pairs.sum(1)).all()


def test_a_kernel_that_searches_may_become_a_gather():
    s = Scene(count=200, scatter="gather")
    near = s.near

    @kernel
    def total(a: Row[Dots]) -> None:
        a.kind.total += sum(b.mass for b, _ in near.around(a.pos))

    total(s.dots)
    assert (s.store[Kinds.total] == np.bincount(s.kind, s.pairs @ s.mass)).all()
    assert "a gather over Kinds" in total.explain(s.dots)


@pytest.mark.slow
@pytest.mark.long
def test_it_mixes_with_trees_set_loops_and_worklists(device):
    s = Scene(device)
    near, store, kinds = s.near, s.store, s.kinds
    tree = Tree(s.dots, lambda d: Box2.around(d.pos))
    front = Worklist(s.dots.where(lambda d: d.mass > 70))

    def crowd(b):
        return sum(c.mass for c, _ in near.around(b.pos))

    @kernel
    def reach(a: Row[Dots]) -> None:
        a.gap = tree.nearest(a.pos, lambda b: length(b.pos - a.pos) + Float32(crowd(b)))[1]
        for b, _ in near.around(a.pos):
            front.add(b)
            a.count += sum(k.weight * b.mass for k in kinds)
            a.other += sum(c.mass for c in tree.overlapping(Box2.around(b.pos)))
        for k in kinds:
            k.total += k.weight * crowd(a)

    reach(front)
    front.advance()
    ran, masses = s.mass > 70, s.pairs @ s.mass
    gaps = np.linalg.norm(s.pos[:, None] - s.pos, axis=2) + masses
    assert store[Dots.gap] == pytest.approx(gaps.min(axis=1) * ran)
    assert (store[Dots.count] == 15 * masses * ran).all()
    assert (store[Dots.other] == masses * ran).all()
    assert (store[Kinds.total] == np.arange(1, 6) * (masses @ ran)).all()
    assert store[front.size] == s.pairs[ran].any(axis=0).sum()


def counting(near):
    @kernel
    def weigh(a: Row[Dots]) -> None:
        a.count = sum(b.mass for b, _ in near.around(a.pos))

    return weigh


@kernel
def drift(a: Row[Dots]) -> None:
    a.pos += a.vel


def test_kernels_share_a_build_until_what_it_reads_changes(monkeypatch):
    s, builds, build = Scene("python"), [], CellList._describe_rows
    monkeypatch.setattr(CellList, "_describe_rows", lambda *x: builds.append(x) or build(*x))
    first, second = counting(s.near), counting(s.near)
    first(s.dots)
    s.store[Dots.mass] = 1
    second(s.dots)
    assert len(builds) == 1
    drift(s.dots)
    first(s.dots)
    second(s.dots)
    assert len(builds) == 2


def test_a_dropped_field_is_freed_with_its_copy():
    s = Scene()
    near, scratch = s.near, context_of(s.store).storage.scratch

    @kernel
    def weigh(a: Row[Dots], weight: Field[Dots, Int32]) -> None:
        a.count = sum(weight[b] for b, _ in near.around(a.pos))

    def run(value):
        s.store[weight := Field(Dots, Int32)] = value
        weigh(s.dots, weight)
        assert (s.store[Dots.count] == value * s.pairs.sum(axis=1)).all()
        return weakref.ref(column_of(weight))

    columns = [run(2), run(3)]
    gc.collect()
    gc.collect()  # the first may only have made the kernel forget its code
    assert [column() for column in columns] == [None, None]
    assert not any("by cell" in column.name for column in scratch)


def test_a_single_precision_radius_may_be_half_a_double_precision_period():
    points = np.array([[0, 0], [0.0625, 0], [0.1, 0.1]])
    cloud = Cloud("python", cloud_of(2, np.float64), 3, 1, Global(Float32, 0.1), 0.2)
    cloud.check(points, points[:1], *brute_force(points, points[:1], 0.1, 0.2))


def test_it_follows_fields_python_state_and_rows_in_a_graph_too(device, tmp_path):
    s, scale = Scene(device), [1.0]
    store, weigh = s.store, counting(Neighbours(s.dots, lambda d: scale[0] * d.pos, 1.0))
    graph = Graph(store)
    graph.call(drift, s.dots)
    graph.call(weigh, s.dots)

    def check(run):
        run()
        pairs = brute_force(scale[0] * store[Dots.pos], store[Dots.pos], 1.0)[0]
        assert (store[Dots.count] == pairs @ store[Dots.mass]).all()

    store[Dots.vel] = s.pos[::-1] / 4
    check(graph.run)
    check(graph.run)
    store.swap(Dots.mass, Dots.other)
    check(lambda: weigh(s.dots))
    store.swap(Dots.mass, Dots.other)
    scale[0] = 0.5
    check(lambda: weigh(s.dots))
    store.save(tmp_path / "state")
    store.delete(s.dots.where(lambda d: d.mass < 30))
    check(lambda: weigh(s.dots))
    store.append(Dots, 40, {Dots.pos: s.pos, Dots.mass: s.mass, Dots.kind: s.kind})
    check(lambda: weigh(s.dots))
    store.load(tmp_path / "state")
    check(lambda: weigh(s.dots))
    with store.borrow(Dots.pos) as pos:
        pos *= 0.5
    check(lambda: weigh(s.dots))


@pytest.mark.devices(*COMPILED)
@pytest.mark.slow
def test_a_resumed_run_gives_the_same_bits(device, tmp_path):
    def stepper(store):
        near = Neighbours(store.all(Dots), lambda d: d.pos, 1.0, period=9.0)

        @kernel
        def push(a: Row[Dots]) -> None:
            for _, r in near.around(a.pos):
                a.vel -= 0.03 * r

        def run(steps):
            for _ in range(steps):
                push(store.all(Dots))
                push(store.all(Dots))
                drift(store.all(Dots))
            return store[Dots.pos]

        return run

    store, resumed = Scene(device, 500, 9).store, Scene(device, 500, 9).store
    run = stepper(store)
    run(3)
    store.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    assert (stepper(resumed)(12) == run(12)).all()
    if device == "cpu":
        assert context_of(store).storage.rows(Dots.__table__).orders > 2


def test_a_table_is_put_in_cell_order_while_its_rows_come_and_go():
    store, rng, schema = eager_store("cpu"), np.random.default_rng(0), cloud_of(2, np.float32)
    table = schema.Points
    points = store.add(table, 500)
    near = Neighbours(points, lambda p: p.pos, 1.0)

    @kernel
    def count(p: Row[table]) -> None:
        p.seen = sum(1 for _ in near.around(p.pos))

    rows, moves = context_of(store).storage.rows(table.__table__), 0
    for _ in range(8):
        store.delete(points.where(points.ids() == 0))
        store.append(table, 1)
        store[table.pos] = pos = rng.integers(0, 9 * 64, (500, 2)) / 64
        before = rows.orders
        count(points)
        moves += rows.orders > before
        assert (store[table.seen] == brute_force(pos, pos, 1.0)[0].sum(axis=1)).all()
    assert 2 <= moves <= 4


def test_empty_sets_find_nothing(device):
    for points, probes in (0, 3), (3, 0):
        a, b = np.zeros((points, 3), np.float32), np.zeros((probes, 3), np.float32)
        Cloud(device, cloud_of(3, np.float32), points, probes, 1.0).check(
            a, b, *brute_force(a, b, 1)
        )


@pytest.mark.slow
def test_no_row_is_found_twice_at_half_the_period():
    store = Store()
    dots = store.add(Dots, 400)
    for period in np.random.default_rng(0).uniform(1, 3, 3):
        store[Dots.pos] = np.column_stack([np.arange(400) / 400 * period, np.zeros(400)])
        near = Neighbours(dots, lambda d: d.pos, period / 2, period=period)
        store[Dots.mass] = 1
        counting(near)(dots)
        assert set(store[Dots.count]) <= {399, 400}


def test_an_outlier_makes_no_large_grid_and_explain_says_what_is_slow():
    s = Scene()
    near, weigh = s.near, counting(s.near)
    assert "40 rows in a box of" in (text := weigh.explain(s.dots))
    assert "with copies of Dots.mass" in text
    assert "slow" not in text
    s.pos[0] = 1e7
    s.store[Dots.pos] = s.pos
    assert "40 rows in 8,192 hashed bins" in weigh.explain(s.dots)

    @kernel
    def last(a: Row[Dots]) -> None:
        for b, _ in near.around(a.pos):
            a.count = b.mass

    assert IN_ORDER in last.explain(s.dots)


def test_a_failure_in_a_loop_names_its_row():
    s = Scene()
    near = s.near

    @kernel
    def check(a: Row[Dots]) -> None:
        for b, _ in near.around(a.pos):
            assert row_id(a) != 17 or b != a

    with pytest.raises(KernelError, match="on row 17 of Dots"):
        check(s.dots)


@pytest.mark.parametrize(
    ("radius", "period", "message"),
    [
        (0, None, "is 0, and must be finite and above 0"),
        (np.nan, None, "is nan, and must be finite"),
        (np.inf, None, "is inf, and must be finite"),
        (2.1, 4, "is 2.1, which is above half the period of 4"),
        (2.1, (None, 4), "above half the period"),
        ("1", None, "a radius is a number"),
        (Global(Int32), None, "a Global of one float"),
        (1, -4, "a period is a finite number above 0"),
        (1, (4, np.inf), "a period is a finite number above 0"),
    ],
)
def test_a_bad_radius_or_period_is_refused_at_once(radius, period, message):
    with pytest.raises(DataError, match=message):
        Neighbours(Store().add(Dots, 1), lambda d: d.pos, radius, period=period)


def test_a_global_radius_is_checked_at_each_build_and_nothing_is_lost():
    s = Scene("python", period=6.0)
    radius = Global(Float32, 1)
    weigh = counting(Neighbours(s.dots, lambda d: d.pos, radius, period=6.0))
    for bad, message in (-1, "above 0"), (3.5, "above half"), (1e-30, "can hold its square"):
        s.store[radius] = bad
        with pytest.raises(DataError, match=f"radius, is.*{message}.*\n.*test_neighbours.py"):
            weigh(s.dots)
    assert not s.store[Dots.count].any()
    s.store[radius] = 1
    weigh(s.dots)
    assert (s.store[Dots.count] == s.pairs @ s.mass).all()


def test_mistakes_in_a_kernel_are_refused():
    s = Scene("python")
    near = s.near

    def moves(a):
        for _, r in near.around(a.pos):
            a.pos += r

    mistakes = [
        (lambda a: sum(b.weight for b, _ in near.around(a.pos)), StagingError, "weight"),
        (moves, EffectError, r"races on Dots\.pos"),
        (
            lambda a: near.around(Vec3f(0)),
            StagingError,
            r"Neighbours\(Dots\) holds Vec2f, not Vec3f",
        ),
        (lambda a: list(near.around(a.pos)), StagingError, "cannot collect"),
        (lambda a: next(near.around(a.pos)), StagingError, "step through"),
        (lambda a: Neighbours(s.dots, lambda d: d.pos, 1), StagingError, "belongs on the host"),
    ]
    for body, error, message in mistakes:
        with pytest.raises(error, match=f"^.*{message}"):  # not in the line that it quotes
            kernel(body)(s.dots)
    with pytest.raises(StagingError, match="for a position, not Float32"):
        counting(Neighbours(s.dots, lambda d: d.gap, 1))(s.dots)
    with pytest.raises(StagingError, match="has 3 periods for a Vec2f"):
        counting(Neighbours(s.dots, lambda d: d.pos, 1, period=[4, 4, 4]))(s.dots)
    with pytest.raises(StagingError, match="only inside a kernel"):
        near.around(Vec2f(0))


def test_export_refuses_it_by_name(tmp_path):
    s = Scene()
    module = Module("dots", s.store)
    with pytest.raises(DeviceError, match=r"uses Neighbours\(Dots\), so it cannot be exported"):
        module.kernel("weigh", counting(s.near), s.dots), module.write(tmp_path)
