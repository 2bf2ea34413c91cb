"""Gradients through searches, against differences of brute force in NumPy."""

from __future__ import annotations

import math

import numpy as np
import pytest
from scipy.spatial import KDTree
from support.devices import cpu_store
from support.differences import assert_matches, least_memory, slopes

from relalg import (
    Box2,
    Field,
    Float64,
    Global,
    Graph,
    Neighbours,
    Relation,
    Row,
    Store,
    Tree,
    Vec2d,
    Vec3d,
    dot,
    grad,
    gradient,
    jvp,
    kernel,
    length,
)
from relalg.domains.trimesh import TriTree


class Drops(Relation):
    pos: Field[Drops, Vec2d]
    push: Field[Drops, Vec2d]
    mass: Field[Drops, Float64]


class Probes(Relation):
    pos: Field[Probes, Vec2d]


loss, shift = Global(Float64), Global(Float64)
RADIUS = 0.3


def scattered(count, seed=0):
    random = np.random.default_rng(seed)
    return random.random((count, 2)), random.uniform(0.5, 1.5, count)


def pairs(points, others, period=None, radius=RADIUS):
    """The way from each point to each other one, and a weight that is zero beyond the radius."""
    ways = others[None] - points[:, None]
    ways = ways - period * np.round(ways / period) if period else ways
    return ways, np.maximum(radius**2 - (ways**2).sum(-1), 0)


@kernel
def measure(p: Row[Drops]) -> None:
    loss.value += p.pos.x * p.pos.y * p.mass


@pytest.mark.parametrize("is_tight", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("period", [None, 0.9])
@pytest.mark.sampled
def test_particles_that_move(device, period, is_tight):
    store = Store(device)
    drops = store.add(Drops, 10)
    near = Neighbours(drops, lambda p: p.pos, RADIUS, period=period)

    @kernel
    def repel(p: Row[Drops]) -> None:
        p.push = Vec2d(0)
        for q, way in near.around(p.pos):
            p.push -= q.mass * way * (RADIUS**2 - dot(way, way))

    @kernel
    def move(p: Row[Drops]) -> None:
        p.pos += 3 * p.push / p.mass

    def model(pos, mass):
        for _ in range(6):
            ways, weights = pairs(pos, pos, period)
            pos = pos - 3 * (ways * (weights * mass)[..., None]).sum(1) / mass[:, None]
        return (pos.prod(1) * mass).sum()

    run = Graph(store)
    with run.repeat(6):
        run.call(repel, drops)
        run.call(move, drops)
    run.call(measure, drops)
    starts = dict(zip((Drops.pos, Drops.mass), scattered(10), strict=True))
    memory = least_memory(store, run, loss, starts) if is_tight else None
    d = assert_matches(store, run, loss, starts, model, memory)
    assert not is_tight or "checkpoints" in d.explain()


def test_a_position_function_of_a_subset_and_its_restored_inputs(device):
    store = Store(device)
    drops, probes = store.add(Drops, 12), store.add(Probes, 5)
    chosen = np.arange(12) % 3 > 0
    near = Neighbours(drops.where(chosen), lambda p: p.pos * p.mass + shift.value, RADIUS)

    @kernel
    def sample(p: Row[Probes]) -> None:
        for _, way in near.around(Vec2d(p.pos.x * 0.9, p.pos.y)):
            loss.value += way.x * (RADIUS**2 - dot(way, way))

    @kernel
    def spoil(p: Row[Drops]) -> None:
        p.mass = 40

    def run():
        sample(probes)
        spoil(drops)
        store[shift] = 7

    def model(pos, mass, points, by):
        ways, weights = pairs(points * [0.9, 1], (pos * mass[:, None] + by)[chosen])
        return (ways[..., 0] * weights).sum()

    pos, mass = scattered(12)
    starts = {Drops.pos: pos, Drops.mass: mass, Probes.pos: scattered(5, 1)[0], shift: 0.05}
    assert_matches(store, run, loss, starts, model)
    assert (store[Drops.mass] == 40).all()


@pytest.mark.slow
def test_a_loop_that_is_no_sum_over_more_neighbours_than_the_stack_holds(device):
    store = Store(device)
    drops, probes = store.add(Drops, 50), store.add(Probes, 2)
    near = Neighbours(drops, lambda p: p.pos, 0.6)

    @kernel
    def shade(p: Row[Probes]) -> None:
        light, least = Float64(1), Float64(9)
        for q, way in near.around(p.pos):
            light *= 1 - 0.2 * q.mass * (0.36 - dot(way, way))
            least = min(least, length(way))
        loss.value += light * least

    def model(pos, mass, points):
        ways, weights = pairs(points, pos, radius=0.6)
        assert (weights > 0).sum(1).max() > 32
        return (1 - 0.2 * mass * weights).prod(1) @ np.linalg.norm(ways, axis=-1).min(1)

    pos, mass = scattered(50)
    starts = {Drops.pos: pos, Drops.mass: mass, Probes.pos: [[0.5, 0.45], [0.1, 0.2]]}
    assert_matches(store, lambda: shade(probes), loss, starts, model)


@pytest.mark.parametrize("way", ["set", "tree"])
@pytest.mark.sampled
def test_loops_over_a_set_and_over_overlaps(device, way):
    store = Store(device)
    drops = store.add(Drops, 9)
    tree = Tree(drops, lambda p: Box2.around(p.pos, margin=RADIUS))

    @kernel
    def attract(p: Row[Drops]) -> None:
        total = Float64(0)
        for q in drops if way == "set" else tree.overlapping(Box2.around(p.pos)):
            total += q.mass * max(RADIUS**2 - dot(q.pos - p.pos, q.pos - p.pos), 0)
        p.push = Vec2d(total, -total)

    @kernel
    def move(p: Row[Drops]) -> None:
        p.pos += p.push * p.mass

    def run():
        for _ in range(2):
            attract(drops)
            move(drops)
        measure(drops)

    def model(pos, mass):
        for _ in range(2):
            pos = pos + (pairs(pos, pos)[1] @ mass * mass)[:, None] * [1, -1]
        return (pos.prod(1) * mass).sum()

    starts = dict(zip((Drops.pos, Drops.mass), scattered(9), strict=True))
    assert_matches(store, run, loss, starts, model)


@pytest.mark.parametrize("turns", [None, 2])
@pytest.mark.sampled
def test_nearest_with_some_points_out_of_reach(device, turns):
    """With `turns`, the search is in a loop, so the adjoint has to search again."""
    store = Store(device)
    drops, probes = store.add(Drops, 20), store.add(Probes, 8)
    tree = Tree(drops, lambda p: Box2.around(p.pos))

    def stepped(at):
        q, distance = tree.nearest(at, lambda q: length(q.pos - at) * (1 + q.mass), shift.value)
        return at + distance * (Vec2d(0.5, 0.2) if q is None else q.pos)

    @kernel
    def creep(p: Row[Probes], count: int) -> None:
        if turns:
            for _ in range(count):
                p.pos = stepped(p.pos)
        else:
            p.pos = stepped(p.pos)

    @kernel
    def drift(p: Row[Drops]) -> None:
        p.pos *= 1.1

    @kernel
    def total(p: Row[Probes]) -> None:
        loss.value += p.pos.x * p.pos.y

    missed = set()

    def model(pos, mass, points, within):
        for _ in range(4):
            for _ in range(turns or 1):
                distances = np.linalg.norm(pairs(points, pos)[0], axis=-1) * (1 + mass)
                least = distances.min(1)[:, None]
                missed.update((least >= within).ravel())
                moves = least * pos[distances.argmin(1)], within * np.array([0.5, 0.2])
                points = points + np.where(least < within, *moves)
            pos = pos * 1.1
        return points.prod(1).sum()

    run = Graph(store)
    with run.repeat(4):
        run.call(creep, probes, turns or 0)
        run.call(drift, drops)
    run.call(total, probes)
    pos, mass = scattered(20)
    starts = {Drops.pos: pos, Drops.mass: mass, Probes.pos: scattered(8, 1)[0], shift: 0.25}
    assert_matches(store, run, loss, starts, model, least_memory(store, run, loss, starts))
    assert missed == {False, True}


@pytest.mark.parametrize("way", ["sum", "periodic", "product", "nearest"])
@pytest.mark.slow
def test_derivatives_by_the_point_inside_a_kernel(device, way):
    """The kernel's result is a derivative, so its gradient needs second ones."""
    store, period = Store(device), 0.9 if way == "periodic" else None
    drops, probes = store.add(Drops, 12), store.add(Probes, 3)
    near = Neighbours(drops, lambda p: p.pos, RADIUS, period=period)
    tree = Tree(drops, lambda p: Box2.around(p.pos))

    def energy(at):
        total = Float64(1)
        if way == "nearest":
            return tree.nearest(at, lambda q: length(q.pos - at))[1]
        for q, to in near.around(at):
            term = q.mass * (RADIUS**2 - dot(to, to)) ** 2
            total = total * (1 + term) if way == "product" else total + term
        return total

    @kernel
    def sample(p: Row[Probes]) -> None:
        along = jvp(energy, p.pos, Vec2d(1, 0))
        loss.value += grad(energy)(p.pos).y + 2 * along

    def model(pos, mass, points):
        ways, weights = pairs(points, pos, period)
        slope = (4 * mass * weights)[..., None] * ways
        if way == "product":
            factors = (1 + mass * weights**2)[..., None]
            slope *= factors.prod(1, keepdims=True) / factors
        if way == "nearest":
            sizes = np.linalg.norm(ways, axis=-1, keepdims=True)
            slope = -ways / sizes * (sizes == sizes.min(1, keepdims=True))
        return slope.sum((0, 1)) @ [2, 1]

    pos, mass = scattered(12)
    store[Drops.mass] = mass
    starts = {Drops.pos: pos, Probes.pos: scattered(3, 1)[0]}
    assert_matches(store, lambda: sample(probes), loss, starts, lambda x, y: model(x, mass, y))


@pytest.mark.slow
def test_many_particles_whose_table_is_renumbered_and_shared_by_threads():
    """Along one direction, since there are too many for a difference by each."""
    store, count, radius = cpu_store(), 40_000, 0.006
    drops = store.add(Drops, count)
    near = Neighbours(drops, lambda p: p.pos, radius, period=1)

    @kernel
    def repel(p: Row[Drops]) -> None:
        p.push = Vec2d(0)
        for q, way in near.around(p.pos):
            p.push -= q.mass * way * (1 - dot(way, way) / radius**2) ** 3

    @kernel
    def move(p: Row[Drops]) -> None:
        p.pos += 0.1 * p.push

    def model(pos):
        for _ in range(4):
            a, b = KDTree(pos % 1, boxsize=1).query_pairs(radius, output_type="ndarray").T
            ways = (pos[b] - pos[a] + 0.5) % 1 - 0.5
            ways *= 0.1 * (1 - (ways**2).sum(1, keepdims=True) / radius**2) ** 3
            np.add.at(pos, a, -mass[b, None] * ways)
            np.add.at(pos, b, mass[a, None] * ways)
        return pos.prod(1) @ mass

    run = Graph(store)
    with run.repeat(4):
        run.call(repel, drops)
        run.call(move, drops)
    run.call(measure, drops)
    store[Drops.pos], store[Drops.mass] = pos, mass = scattered(count)
    d = gradient(store, run, loss, [Drops.pos], memory=least_memory(store, run, loss, [Drops.pos]))
    d.run()
    way = scattered(count, 1)[0] - 0.5
    (slope,) = slopes(lambda x: model(pos + x * way), [0], 1e-7)
    assert store[loss] == pytest.approx(model(pos.copy()))
    assert np.vdot(store[d[Drops.pos]], way) == pytest.approx(slope, rel=1e-5)


class Corners(Relation):
    pos: Field[Corners, Vec3d]


class Faces(Relation):
    v: Field[Faces, tuple[Row[Corners], Row[Corners], Row[Corners]]]


class Rays(Relation):
    start: Field[Rays, Vec3d]
    way: Field[Rays, Vec3d]


TETRAHEDRON = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]], float)
FACES = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])


def surface(device, faces, count):
    store = Store(device)
    store.add(Corners, 4)
    tree = TriTree(store.add(Faces, len(faces)))
    store[Faces.v] = faces
    return store, tree, store.add(Rays, count)


def closest(corners, point):
    """The nearest of the point's projections on each face, side and corner."""
    found = []
    for face in corners[FACES]:
        for first, *rest in (face[[*x]] for x in [(0, 1, 2), (0, 1), (1, 2), (2, 0)]):
            sides = np.array(rest) - first
            shares = np.linalg.solve(sides @ sides.T, sides @ (point - first))
            found += [first] + [first + shares @ sides] * bool(min(shares) > 0 and sum(shares) < 1)
    return min(found, key=lambda x: np.linalg.norm(x - point))


@pytest.mark.slow
def test_closest_points_and_signed_distances(device):
    points = [[0.1, 0.2, 0.3], [0.7, 0.6, 0.5], [0.8, 0.7, -0.4], [-0.3, -0.2, -0.1]]
    store, tree, rays = surface(device, FACES, 4)

    @kernel
    def gauge(r: Row[Rays]) -> None:
        loss.value += tree.signed_distance(r.start) + tree.closest_point(r.start).point.x

    def model(corners, points):
        nearest = np.array([closest(corners, x) for x in points])
        return np.linalg.norm(nearest - points, axis=1) @ [-1, 1, 1, 1] + nearest[:, 0].sum()

    starts = {Corners.pos: TETRAHEDRON, Rays.start: points}
    assert_matches(store, lambda: gauge(rays), loss, starts, model)


def test_a_ray_cast(device):
    store, tree, rays = surface(device, FACES, 3)

    @kernel
    def cast(r: Row[Rays]) -> None:
        hit = tree.ray_cast(r.start, r.way)
        if hit.tri is not None:
            loss.value += hit.distance + hit.point.y * hit.weights[1]

    def model(corners, starts, ways):
        total = 0
        for start, way in zip(starts, ways, strict=True):
            hits = []
            for a, b, c in corners[FACES]:
                reach, u, v = np.linalg.solve(np.array([-way, b - a, c - a]).T, start - a)
                hits += [(reach, u)] * bool(min(reach, u, v, 1 - u - v) > 0)
            reach, u = min(hits, default=(0, 0))
            total += reach + (start + reach * way)[1] * u
        return total

    starts = {
        Corners.pos: TETRAHEDRON,
        Rays.start: [[1, 1, 1], [0.2, 0.3, -1], [3, 3, 3]],
        Rays.way: [[-1, -0.9, -0.8], [0.1, -0.1, 2], [1, 0.2, 0.1]],
    }
    assert_matches(store, lambda: cast(rays), loss, starts, model)


def test_a_ray_through_the_edge_between_two_faces_of_a_plane(device):
    store, tree, rays = surface(device, [[0, 1, 2], [0, 2, 3]], 1)
    store[Corners.pos] = [[0, 0, 0], [1, 0, 2], [1, 1, 3], [0, 1, 1]]
    store[Rays.way] = [[0, 0, -1]]

    @kernel
    def cast(r: Row[Rays]) -> None:
        loss.value += tree.ray_cast(r.start, r.way, math.inf).distance

    starts = {Rays.start: [[0.5, 0.5, 4]]}
    assert_matches(store, lambda: cast(rays), loss, starts, lambda x: x[0] @ [-2, -1, 1])


@pytest.mark.slow
def test_the_signed_distance_of_a_point_on_a_face_has_its_normal_for_a_slope(device):
    store, tree, rays = surface(device, FACES, 3)
    store[Corners.pos] = TETRAHEDRON
    store[Rays.start] = [[0.25, 0.25, 0], [0.1, 0.2, 0.7], [0.3, 0.3, 0.4]]

    @kernel
    def gauge(r: Row[Rays]) -> None:
        loss.value += tree.signed_distance(r.start)

    d = gradient(store, lambda: gauge(rays), loss, [Rays.start])
    d.run()
    slant = [3**-0.5] * 3
    np.testing.assert_allclose(store[d[Rays.start]], [[0, 0, -1], slant, slant], atol=1e-9)
