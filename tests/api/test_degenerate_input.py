"""Searches and active sets with no rows, with all rows at one point, and with none finite."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    Box3,
    Field,
    Float32,
    Graph,
    Grid3,
    Int32,
    Relation,
    Row,
    Store,
    Tree,
    Vec3f,
    Worklist,
    emit,
    kernel,
    length,
)
from relalg.domains import trimesh

pytestmark = pytest.mark.slow
INF = np.inf


class Points(Relation):
    pos: Field[Points, Vec3f]


class Probes(Relation):
    pos: Field[Probes, Vec3f]
    nearest: Field[Probes, Row[Points] | None]
    gap: Field[Probes, Float32]
    reach: Field[Probes, Float32]
    count: Field[Probes, Int32]


class Tris(Relation):
    v: Field[Tris, tuple[Row[Points], Row[Points], Row[Points]]]


class Cells(Grid3, sparse=True):
    mass: Field[Cells, Float32]


class Copies(Relation):
    mass: Field[Copies, Float32]


def scene(device, count):
    store = Store(device)
    points, probes = store.add(Points, count), store.add(Probes, 2)
    store[Probes.pos] = [[1, 1, 1], [1, 1, 3]]
    return store, points, probes


def test_a_tree_of_no_rows_or_of_rows_at_one_point(device):
    store, points, probes = scene(device, 0)
    tree = Tree(points, lambda p: Box3.around(p.pos))

    @kernel
    def look(q: Row[Probes]) -> None:
        q.nearest, q.gap = tree.nearest(q.pos, lambda p: length(p.pos - q.pos))
        q.count = sum(1 for _ in tree.overlapping(Box3.around(q.pos)))

    def found():
        look(probes)
        return [store[field].tolist() for field in (Probes.nearest, Probes.gap, Probes.count)]

    assert found() == [[-1, -1], [INF, INF], [0, 0]]
    store.append(Points, 300, {Points.pos: 1})
    assert found() == [[0, 0], [0, 2], [300, 0]]
    store[Points.pos] = INF
    assert found() == [[-1, -1], [INF, INF], [0, 0]]


@pytest.mark.devices("python", "cpu")
def test_a_surface_of_no_triangles_or_of_vertices_that_are_not_finite(device):
    store, _, probes = scene(device, 3)
    tris = store.add(Tris, 0)
    surface = trimesh.TriTree(tris)

    @kernel
    def sound(q: Row[Probes]) -> None:
        q.gap = surface.signed_distance(q.pos)
        q.reach = surface.ray_cast(q.pos, Vec3f(0, 0, -1)).distance

    def found(corners):
        store[Points.pos] = corners
        sound(probes)
        return [store[Probes.gap].tolist(), store[Probes.reach].tolist()]

    flat = [[0, 0, 0], [4, 0, 0], [0, 4, 0]]
    assert found(flat) == [[INF, INF]] * 2
    store.append(Tris, 1, {Tris.v: [[0, 1, 2]]})
    assert found(np.nan) == found(INF) == [[INF, INF]] * 2
    assert found(flat) == [[1, 3]] * 2


def test_an_empty_set_worklist_and_sparse_grid(device):
    store, points, probes = scene(device, 0)
    cells, copies, front = store.add(Cells, (64, 64, 64)), store.add(Copies), Worklist(points)

    @kernel
    def count(q: Row[Probes]) -> None:
        q.count = 7 + sum(1 for _ in points) + sum(1 for _ in cells) + len(front)

    @kernel
    def stay(p: Row[Points]) -> None:
        front.add(p)

    @kernel
    def copy(c: Row[Cells]) -> None:
        emit(Copies).mass = c.mass

    graph = Graph(store)
    graph.call(stay, front)
    graph.call(front.advance)
    graph.call(count, probes)
    graph.call(copy, cells)
    store.activate(Cells, [[1, 2, 3]])
    graph.run()
    assert (store[Probes.count].tolist(), len(copies)) == ([8, 8], 1)
    store.delete(cells)
    graph.run()
    assert (store[Probes.count].tolist(), len(copies)) == ([7, 7], 0)
    assert store.coordinates(cells).shape == (0, 3)
