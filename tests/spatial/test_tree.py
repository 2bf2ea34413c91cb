"""A `Tree`'s searches give what trying every row does."""

from __future__ import annotations

import gc
import itertools
import math
import types
import weakref
from typing import Literal

import numpy as np
import pytest
from support.devices import DEVICES, WIDTHS, eager_store
from support.seeds import seeds

from relalg import (
    Array,
    Box2,
    Box3,
    DataError,
    DeviceError,
    Dop,
    EffectError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    KernelError,
    Query,
    Relation,
    Row,
    SchemaError,
    Sphere,
    StagingError,
    Store,
    Struct,
    Tree,
    Vec,
    Vec2f,
    Vec3d,
    Vec3f,
    dot,
    emit,
    export,
    index,
    join,
    kernel,
    length,
    maximum,
    minimum,
    row_id,
)
from relalg.frontend.specialiser import specialiser_of
from relalg.runtime.context import context_of
from relalg.spatial.median_splits import split_order
from relalg.storage.renumber import reorder


class Worlds(Relation):
    things: Query[Worlds, Things] = Query(lambda t: t.world)
    probes: Query[Worlds, Probes] = Query(lambda p: p.world)


class Things(Relation):
    world: Field[Things, Row[Worlds] | None]  # of those in the set that is searched
    at: Field[Things, Vec3d]
    size: Field[Things, Vec3d]
    pos: Field[Things, Vec3f]
    mark: Field[Things, Int32]


class Probes(Relation):
    world: Field[Probes, Row[Worlds]]
    at: Field[Probes, Vec3d]
    way: Field[Probes, Vec3d]
    pos: Field[Probes, Vec3f]
    found: Field[Probes, tuple[Vec3d, Vec3d]]
    tried: Field[Probes, tuple[Vec3d, Vec3d]]
    thing: Field[Probes, Row[Things] | None]
    gap: Field[Probes, Float32]


class Cube(Struct):
    centre: Vec3f
    half: Float32

    def union(self, other):
        return Cube(self.centre, max(self.half, max(abs(other.centre - self.centre)) + other.half))

    def overlaps(self, other):
        return not max(abs(other.centre - self.centre)) > self.half + other.half


class BoxedCube(Cube):
    def union(self, other):
        whole = Cube.union(self, other)
        return BoxedCube(whole.centre, whole.half * 1.001)

    @property
    def box(self):
        return Box3.around(self.centre, margin=self.half)


VOLUMES = {  # each holds the box from `lo` to `hi`
    "box3f": (Vec3f, Box3.around),
    "box3d": (Vec3d, Box3.around),
    "box2f": (Vec2f, Box2.around),
    "sphere": (Vec3f, Sphere.around),
    "dop": (Vec3d, lambda lo, hi: Dop[Literal[18]].around(lo, margin=length(hi - lo))),
    "own": (Vec3f, lambda lo, hi: BoxedCube(lo, max(hi - lo))),
}


def scene(store, rng, count):
    """Boxes and rays on a coarse lattice, so that they tie and graze, or else anywhere."""
    on_lattice, offset = rng.random() < 0.6, rng.choice([0, 0, 1000.1])
    step = rng.choice([1, 0.1, 1e-3])

    def points(n, low, high):
        values = rng.integers(low, high, (n, 3)) if on_lattice else rng.uniform(low, high, (n, 3))
        return step * values.astype(float)

    store.add(Worlds, 1)
    things, probes = store.add(Things, count), store.add(Probes, 24)
    at, size = offset + points(count, -5, 6), points(count, 0, 3) * rng.integers(2)
    start, way = offset + points(24, -7, 8), points(24, -2, 3)
    if count:  # these aim at a corner
        way[12:] = at[rng.integers(count, size=12)] - start[12:]
    way[0], way[1, :2], way[2, 0], way[3, 1] = 0, -0.0, np.nan, np.inf
    start[4, 0], start[5, 1] = np.nan, -np.inf
    if count > 4 and rng.random() < 0.5:
        at[1, 0], size[2, 1], at[3] = np.nan, np.inf, np.inf
    chosen = rng.random(count) < rng.choice([0.6, 1])
    store[Things.at], store[Things.size], store[Things.world] = at, size, chosen - 1
    store[Probes.at], store[Probes.way], store[Probes.world] = start, way, 0
    return things if chosen.all() else things.where(chosen), probes, step


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.slow("python")
@pytest.mark.parametrize("seed", seeds(6))
def test_searches_equal_brute_force(device, seed):
    vec, make = list(VOLUMES.values())[seed % len(VOLUMES)]
    real, far = type(vec(0)[0]), Global(Float32)

    def cast(v):
        return vec(*(real(v[i]) for i in range(len(vec(0)))))

    def ends(t):
        return cast(t.at), cast(t.at) + cast(t.size)

    def distance(p, t):
        lo, hi = ends(t)
        return length(maximum(maximum(lo - cast(p.at), cast(p.at) - hi), 0))

    def reach(p, t):
        near, end, start, way = real(0), real(math.inf), cast(p.at), cast(p.way)
        for lo, hi, x, dx in zip(*ends(t), start, way, strict=True):
            if not abs(dx) < math.inf or not abs(x) < math.inf or (dx == 0 and not lo <= x <= hi):
                return real(math.inf)
            if dx != 0:
                near = maximum(near, minimum((lo - x) / dx, (hi - x) / dx))
                end = minimum(end, maximum((lo - x) / dx, (hi - x) / dx))
        return near if near <= end else real(math.inf)

    def least(p, measure, within):
        best, value = None, within
        for t in p.world.things:
            if measure(p, t) < value:
                best, value = t, measure(p, t)
        return best, value

    def packed(found, rows, summary):
        row, value = found
        parts = -1 if row is None else row_id(row), value, sum(map(summary, rows))
        return Vec3d(*map(Float64, parts))

    def near(p):
        return make(cast(p.at), cast(p.at) + abs(cast(p.way)))

    def search(p, tree):
        within = real(far.value)
        nearest = tree.nearest(cast(p.at), lambda t: distance(p, t), within)
        first = tree.first_hit(cast(p.at), cast(p.way), lambda t: reach(p, t), within)
        p.found = (
            packed(nearest, tree.overlapping(near(p)), lambda t: 1000 + row_id(t) ** 2),
            packed(first, [], row_id),
        )
        rows = (t for t in p.world.things if make(*ends(t)).overlaps(near(p)))
        p.tried = (
            packed(least(p, distance, within), rows, lambda t: 1000 + row_id(t) ** 2),
            packed(least(p, reach, within), [], row_id),
        )

    rng, store = np.random.default_rng(seed), eager_store(device, WIDTHS[-1 - seed // 2 % 3])
    things, probes, step = scene(store, rng, 40 if device == "python" else 700)
    tree, run = Tree(things, lambda t: make(*ends(t))), kernel(search)
    for within in (math.inf, 2 * step, step):  # along the curve, by median splits, and rebuilt
        store[far] = within
        if within == step:
            store[Things.at] = rng.permutation(store[Things.at])
        run(probes, tree)
        np.testing.assert_array_equal(store[Probes.found], store[Probes.tried])
    assert (store[Probes.found][:, :, 0] >= 0).any()


def cloud(device="cpu", count=300):
    store, rng = eager_store(device), np.random.default_rng(0)
    things, probes = store.add(Things, count), store.add(Probes, 20)
    store[Things.pos], store[Probes.pos] = rng.random((count, 3)), rng.random((20, 3))
    return store, things, probes, Tree(things, lambda t: Box3.around(t.pos))


def gaps(store):
    return np.linalg.norm(store[Probes.pos][:, None] - store[Things.pos], axis=2)


@kernel
def look(p: Row[Probes], tree: Tree[Things]) -> None:
    p.thing, p.gap = tree.nearest(p.pos, lambda t: length(t.pos - p.pos))


@pytest.mark.slow("python")
def test_a_tree_follows_its_set_as_rows_come_move_and_go(device):
    store, things, probes, tree = cloud(device, 0)
    rng, graph = np.random.default_rng(1), Graph(store)
    graph.call(look, probes, tree)
    graph.run()
    assert (store[Probes.thing] == -1).all()
    assert (store[Probes.gap] == np.inf).all()
    for count in (1, 3, 13, 1, 239, 1):  # to either side of a full level
        store.append(Things, count)
        store[Things.pos] = rng.random((len(things), 3))
        graph.run()
        assert (store[Probes.thing] == gaps(store).argmin(axis=1)).all()
    storage = context_of(store).storage
    reorder(storage, storage.rows(Things.__table__), rng.permutation(len(things)))
    look(probes, tree)
    assert (store[Probes.thing] == gaps(store).argmin(axis=1)).all()
    store[Things.pos], store[Probes.thing] = 0.5, -1
    store.delete(things.where(things.ids() < 200))
    look(probes, tree)
    assert (store[Probes.thing] == 0).all()


def test_a_tree_is_refitted_only_when_what_it_reads_has_changed():
    store, things, probes, _ = cloud()
    margin, settings = Global(Float32), {"scale": 1.0}
    tree = Tree(things, lambda t: Box3.around(t.pos, margin=margin.value * settings["scale"]))

    @kernel
    def count(p: Row[Probes]) -> None:
        p.gap = Float32(len(tree.overlapping(Box3.around(p.pos))))

    def launches():
        count(probes)
        ways = abs(store[Probes.pos][:, None] - store[Things.pos]).max(axis=2)
        assert (store[Probes.gap] == (ways <= store[margin] * settings["scale"]).sum(axis=1)).all()
        return sum(x.launches for name, x in store.profile().items() if name.startswith("Tree"))

    first = launches()
    store[Things.mark], store[Probes.pos] = 1, 0.5
    assert launches() == first > 0
    store[margin] = 0.125
    assert launches() > first
    settings["scale"] = 2.0
    launches()


def test_a_tree_is_split_at_medians_once_searches_have_paid_for_that():
    store, rng = Store(), np.random.default_rng(0)
    things, probes = store.add(Things, 1000), store.add(Probes, 1500)
    store[Things.pos], store[Probes.pos] = rng.random((1000, 3)), rng.random((1500, 3))
    tree = Tree(things, lambda t: Box3.around(t.pos))
    for moved, order in [(1e-3, "Hilbert"), (1e-3, "median"), (1e-3, "median"), (9, "Hilbert")]:
        store[Things.pos] = store[Things.pos] + rng.normal(0, moved, (1000, 3))
        look(probes, tree)
        assert (store[Probes.thing] == gaps(store).argmin(axis=1)).all()
        assert order in look.explain(probes, tree)


@pytest.mark.parametrize("count", [5, 16, 17, 100, 256])
def test_median_splits_part_each_run_by_a_plane(count):
    points = np.random.default_rng(count).random((count, 3))
    order = split_order(list(points.T), 4)
    assert sorted(order) == list(range(count))
    for half in (4, 8, 16, 32, 64, 128):
        for start in range(0, count - half, 2 * half):
            run = points[order[start : start + 2 * half]]
            along = run[:, np.ptp(run, axis=0).argmax()]
            assert along[:half].max() <= along[half:].min()


def test_a_distance_depends_on_the_python_that_it_reads_and_no_more():
    store, _, probes, tree = cloud()
    settings, stagings = types.SimpleNamespace(scale=1.0, step=0), []

    def distance(p, t):
        return settings.scale * length(t.pos - p.pos)

    @kernel
    def scaled(p: Row[Probes]) -> None:
        _, p.gap = tree.nearest(p.pos, lambda t: distance(p, t))

    for settings.step, settings.scale in enumerate([1.0, 1.0, 2.0]):
        scaled(probes)
        stagings.append(*itertools.chain(*specialiser_of(scaled).variants.values()))
        np.testing.assert_allclose(store[Probes.gap], settings.scale * gaps(store).min(1), 1e-6)
    assert stagings[0] is stagings[1] is not stagings[2]


def test_a_search_does_not_depend_on_the_rest_of_a_subclass():
    class Counted(Tree):
        step = 0

    _, things, probes, _ = cloud()
    tree, stagings = Counted(things, lambda t: Box3.around(t.pos)), []

    @kernel
    def count(p: Row[Probes]) -> None:
        p.gap = Float32(len(tree.overlapping(Box3.around(p.pos))))

    for tree.step in range(2):
        count(probes)
        stagings.append(*itertools.chain(*specialiser_of(count).variants.values()))
    assert stagings[0] is stagings[1]


@pytest.mark.slow("python")
def test_searches_nest_and_stand_in_loops(device):
    store, _, probes, tree = cloud(device, 40)

    def spacing(t):
        return tree.nearest(t.pos, lambda u: math.inf if u == t else length(u.pos - t.pos))[1]

    @kernel
    def wander(p: Row[Probes]) -> None:
        at = p.pos
        for _ in range(row_id(p) % 3 + 1):
            t, _ = tree.nearest(at, lambda t: length(t.pos - at) + spacing(t))  # noqa: B023
            assert t is not None
            t.mark += 1
            at = 1 - t.pos
        p.gap = sum(spacing(t) for t in tree.overlapping(Box3.around(at, margin=0.25)))

    wander(probes)
    pos, marks = store[Things.pos], np.zeros(40)
    spacings = (np.linalg.norm(pos[:, None] - pos, axis=2) + 9 * np.eye(40)).min(axis=1)
    for i, at in enumerate(store[Probes.pos]):
        for _ in range(i % 3 + 1):
            t = (np.linalg.norm(pos - at, axis=1) + spacings).argmin()
            marks[t], at = marks[t] + 1, 1 - pos[t]
        want = spacings[abs(pos - at).max(axis=1) <= 0.25].sum()
        assert store[Probes.gap][i] == pytest.approx(want, 1e-5)
    assert (store[Things.mark] == marks).all()


@pytest.mark.slow("python", "cpu4")
@pytest.mark.devices(*DEVICES, "cpu4")
def test_a_distance_may_loop_over_rows_and_index_values_from_outside(device):
    store, _, probes, tree = cloud(device, 90)
    worlds = store.add(Worlds, 1)
    store[Probes.world], store[Things.world], store[Things.mark] = 0, 0, np.arange(90) % 40

    @kernel
    def weighted(p: Row[Probes]) -> None:
        costs = Array[Literal[40], Float32](0)
        for i in range(row_id(p)):
            costs[i] += 0.5
        p.thing, _ = tree.nearest(p.pos, lambda t: length(t.pos - p.pos) + costs[t.mark])
        _, p.gap = tree.nearest(p.pos, lambda t: length(t.pos - p.pos) * len(p.world.probes))

    @kernel
    def in_a_query(w: Row[Worlds]) -> None:
        for p in w.probes:
            p.gap += tree.nearest(p.pos, lambda t: length(t.pos - p.pos))[1]  # noqa: B023

    weighted(probes)
    in_a_query(worlds)
    costs = 0.5 * (store[Things.mark] < np.arange(20)[:, None])
    assert (store[Probes.thing] == (gaps(store) + costs).argmin(axis=1)).all()
    np.testing.assert_allclose(store[Probes.gap], 21 * gaps(store).min(axis=1), 1e-5)
    if device == "cpu":
        text = weighted.explain(probes)
        assert "indexes a large value from outside it" in text
        assert "since its function loops over rows" in text


class Touches(Relation):
    thing: Field[Touches, Row[Things]]
    spectrum: Field[Touches, Vec[Literal[40], Float32]]


@pytest.mark.slow
@pytest.mark.long
def test_overlaps_may_stop_early_and_emit_rows_that_a_tree_then_follows(device):
    store, things, probes, _ = cloud(device, 60)
    touches, dop = store.add(Touches), Dop[Literal[26]]
    tree = Tree(things, lambda t: dop.around(t.pos))
    later = Tree(touches, lambda x: dop.around(x.thing.pos))

    @kernel
    def touch(p: Row[Probes]) -> None:
        near = tree.overlapping(dop.around(p.pos, margin=0.15))
        p.gap = Float32(0 if near else -1)
        for t in near:
            if t.pos.x < 0.5:
                emit(Touches).thing = t
                break

    @kernel
    def pick(p: Row[Probes]) -> None:
        def distance(x):
            scaled = x.spectrum * 2 + p.pos.x
            return length(x.thing.pos - p.pos) + scaled[row_id(x)] + sum(scaled)

        p.gap = later.nearest(p.pos, distance)[1]

    for scale in (1, 0.5):
        store[Probes.pos] = scale * store[Probes.pos]
        touch(probes)
        pos, found = store[Things.pos], store[Touches.thing]
        sure, may = gaps(store) < 0.15, gaps(store) < 0.15 * 1.2
        assert (sure.any(axis=1) <= (store[Probes.gap] == 0)).all()
        assert (may.any(axis=1) >= (store[Probes.gap] == 0)).all()
        counts = [(x & (pos[:, 0] < 0.5)).any(axis=1).sum() for x in (sure, may)]
        assert 0 < counts[0] <= len(found) <= counts[1]
        store[Touches.spectrum] = spectra = np.random.default_rng(0).random((len(found), 40)) / 99
        pick(probes)
        costs = 2 * (spectra.diagonal() + spectra.sum(axis=1)) + 41 * store[Probes.pos][:, :1]
        np.testing.assert_allclose(store[Probes.gap], (gaps(store)[:, found] + costs).min(1), 1e-5)


class Pixels(Grid2):
    depth: Field[Pixels, Float32]


@pytest.mark.long
def test_a_grid_searches_for_signed_distances_with_a_shape_of_its_own(device):
    store, things, _, _ = cloud(device, 30)
    pixels, tree = store.add(Pixels, (3, 19)), Tree(things, lambda t: Sphere(t.pos, Float32(0.25)))

    class Plane(Struct):
        y: Float32

        def overlaps(self, ball):
            return abs(ball.centre.y - self.y) <= ball.radius

    @kernel
    def shade(c: Row[Pixels]) -> None:
        at = Vec3f(index(c)[0] / 3, index(c)[1] / 19, 0.5)
        c.depth = tree.nearest(at, lambda t: length(t.pos - at) - 0.25)[1]
        c.depth += len(tree.overlapping(Plane(at.y)))

    shade(pixels)
    x, y = np.indices((3, 19))
    ways = np.stack([x / 3, y / 19, 0 * x + 0.5], axis=2)[:, :, None] - store[Things.pos]
    want = np.linalg.norm(ways, axis=3).min(axis=2) - 0.25 + (abs(ways[..., 1]) <= 0.25).sum(axis=2)
    np.testing.assert_allclose(store[Pixels.depth], want, atol=1e-5)


@pytest.mark.long
def test_a_hit_behind_the_origin_is_a_miss(device):
    store, _, probes, tree = cloud(device, 20)
    store[Things.pos], store[Probes.pos] = np.outer(range(20), [1, 0, 0]), [7.5, 0, 0]

    @kernel
    def shoot(p: Row[Probes]) -> None:
        way = Vec3f(2, 0, 0)
        p.thing, p.gap = tree.first_hit(p.pos, way, lambda t: dot(t.pos - p.pos, way) / 4)

    shoot(probes)
    assert (store[Probes.thing] == 8).all()
    assert (store[Probes.gap] == 0.25).all()


@pytest.mark.devices("python", "cpu")
def test_a_failure_in_a_distance_names_the_row_that_searched(device):
    store, _, probes, tree = cloud(device)

    def distance(p, t):
        assert row_id(p) != 13 or t != p.thing, f"at thing {row_id(t)}"
        return length(t.pos - p.pos)

    @kernel
    def checked(p: Row[Probes]) -> None:
        _, p.gap = tree.nearest(p.pos, lambda t: distance(p, t))

    look(probes, tree)
    with pytest.raises(KernelError, match=rf"row 13 of Probes.*at thing {store[Probes.thing][13]}"):
        checked(probes)


@pytest.mark.devices("python", "cpu")
def test_a_squared_distance_is_caught(device):
    _, _, probes, tree = cloud(device)

    @kernel
    def squared(p: Row[Probes]) -> None:
        _, p.gap = tree.nearest(p.pos, lambda t: dot(t.pos - p.pos, t.pos - p.pos))

    with pytest.raises(KernelError, match="not its square"):
        squared(probes)


@pytest.mark.slow
@pytest.mark.wgpu
def test_a_search_that_lavapipe_cuts_short_is_an_error():
    store, _, probes, tree = cloud("wgpu", 100_000)
    if "llvmpipe" not in context_of(store).device.describe():
        pytest.skip("only lavapipe limits loops")
    store[Things.pos] = 0
    with pytest.raises(DeviceError, match="65,535 turns"):
        look(probes, tree)


def test_a_resumed_run_sums_in_the_same_order(tmp_path):
    def run(store, steps):
        things, probes = store.all(Things), store.all(Probes)
        tree = Tree(things, lambda t: Box3.around(t.pos, margin=0.3))

        @kernel
        def weigh(p: Row[Probes]) -> None:
            p.gap += sum(t.pos.x for t in tree.overlapping(Box3.around(p.pos)))

        for _ in range(steps):
            store[Things.pos] = store[Things.pos] + 0.01 * np.sin(50 * store[Things.pos])
            weigh(probes)
        return store[Probes.gap]

    store = cloud()[0]
    run(store, 2)
    store.save(tmp_path / "run")
    (resumed := cloud()[0]).load(tmp_path / "run")
    assert (run(resumed, 2) == run(store, 2)).all()


def test_a_tree_of_cells_that_is_dropped_frees_its_store():
    def place(c):
        return Vec2f(*map(Float32, index(c)))

    @kernel
    def pick(p: Row[Probes], tree: Tree[Pixels]) -> None:
        at = Vec2f(p.pos.x, p.pos.y)
        cell, _ = tree.nearest(at, lambda c: length(place(c) - at))
        if cell is not None:
            cell.depth += 1

    def run():
        store = Store()
        pixels, probes = store.add(Pixels, (5, 130)), store.add(Probes, 2)
        store[Probes.pos] = [[1.2, 128.7, 0], [9, 3, 0]]
        pick(probes, Tree(pixels, lambda c: Box2.around(place(c))))
        assert np.argwhere(store[Pixels.depth]).tolist() == [[1, 129], [4, 3]]
        return weakref.ref(context_of(store))

    gone = run()
    gc.collect()
    gc.collect()  # the first may only have made the kernel forget its code
    assert gone() is None


def test_a_search_is_not_exported(tmp_path):
    store, _, probes, tree = cloud()
    module, graph = export.Module("m", store), Graph(store)
    graph.call(look, probes, tree)
    with pytest.raises(DeviceError, match=r"uses Tree\(<lambda>\), so it cannot be exported"):  # noqa: PT012
        module.graph("g", graph)
        module.write(tmp_path)


def _writes(t):
    t.mark += 1
    return Float32(9)


def _remembers(p, tree):
    tries = 0

    def distance(t):
        nonlocal tries
        tries += 1
        return length(t.pos - p.pos)

    tree.nearest(p.pos, distance)
    p.gap = tries


def _collects(p, tree):
    seen = []
    tree.nearest(p.pos, lambda t: seen.append(t) or t.pos.x)


def _cubes(t):
    return Cube(t.pos, Float32(1))


MISTAKES = {
    "needs a Vec3f for its point": lambda p, tree: tree.nearest(p.at, lambda t: t.pos.x),
    "needs a Vec3f for its direction": lambda p, tree: tree.first_hit(p.pos, Vec2f(0), _writes),
    "compares holds Float32, not Vec3f": lambda p, tree: tree.nearest(p.pos, lambda t: t.pos),
    "needs a function for distance": lambda p, tree: tree.nearest(p.pos, 1.0),
    "may only read": lambda p, tree: tree.nearest(p.pos, _writes),
    "tries, which belongs to another function": _remembers,
    "list": _collects,
    "may be None": lambda p, tree: tree.nearest(p.pos, lambda t: t.pos.x)[0].mark,
    "needs a volume": lambda p, tree: tree.overlapping(p.pos),
    "do not mix": lambda p, tree: len(tree.overlapping(Sphere.around(p.pos))),
    "cannot be intersected": lambda p, tree: p.world.things & tree.overlapping(Box3.around(p.pos)),
    "belongs on the host": lambda p, tree: Tree(None, _cubes),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused_at_their_line(message):
    store, _, probes, tree = cloud()
    store.add(Worlds, 1)

    @kernel
    def wrong(p: Row[Probes]) -> None:
        MISTAKES[message](p, tree)

    with pytest.raises((StagingError, EffectError), match=rf"(?s){message}.*test_tree\.py"):
        wrong(probes)


def test_a_tree_is_refused_where_it_cannot_work():
    (store, things, probes, tree), elsewhere = cloud(), cloud()[2]

    @kernel
    def drift(t: Row[Things]) -> None:
        t.pos += Float32(len(tree.overlapping(Box3.around(t.pos))))

    @join
    def pairs(p: Row[Probes], t: Row[Things]) -> None:
        p.gap += tree.nearest(t.pos, lambda u: length(u.pos - t.pos))[1]

    with pytest.raises(EffectError, match=r"races on Things\.pos"):
        drift(things)
    with pytest.raises(StagingError, match="works only in a kernel"):
        pairs(probes, things)
    with pytest.raises(StagingError, match="only inside a kernel"):
        tree.nearest(Vec3f(0), length)
    with pytest.raises(DataError, match="of another store"):
        look(elsewhere, tree)
    with pytest.raises(StagingError, match="give Cube a property `box`"):
        look(probes, Tree(things, _cubes))
    with pytest.raises(SchemaError, match="needs a set of rows"):
        Tree(Things, _cubes)
    few = things.where(things.ids() > 297)
    stale = Tree(few, lambda t: Box3.around(t.pos))
    look(probes, stale)
    store[Probes.thing] = -1
    store.delete(things.where(things.ids() == 0))
    look(probes, stale)
    assert set(store[Probes.thing]) <= set(few.ids())
