"""Split, collapse and flip, against NumPy. An edit that is not proved warns, and so fails here."""

from __future__ import annotations

import itertools
from typing import Literal

import numpy as np
import pytest
from support.surfaces import area, normals, topology, volume

from relalg import (
    Array,
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Int32,
    KernelError,
    Mat2d,
    Relation,
    Row,
    Store,
    Vec2i,
    Vec3d,
    VerificationError,
    io,
    length,
    operation,
)
from relalg.demos import surfaces
from relalg.demos.shallow_globe import globe
from relalg.domains import remesh


class Vertices(remesh.Vertices["Edges", "Tris", Float64]):
    heat: Field[Vertices, Float32]
    flow: Field[Vertices, Vec3d]
    strain: Field[Vertices, Mat2d]
    pair: Field[Vertices, tuple[Float64, Float64]]
    history: Field[Vertices, Array[Literal[2], Float64]]
    label: Field[Vertices, Int32]
    cell: Field[Vertices, Vec2i]
    pinned: Field[Vertices, Bool]


class Edges(remesh.Edges[Vertices]):
    mark: Field[Edges, Int32]


class Tris(remesh.Tris[Vertices]):
    origin: Field[Tris, Int32]


class Beads(remesh.Vertices["Threads", "Patches"]):
    def interpolate(self, a, b, share):
        super().interpolate(a, b, share)
        self.pos *= length(a.pos) / length(self.pos)


class Threads(remesh.Edges[Beads]): ...


class Patches(remesh.Tris[Beads]): ...


SCHEMA = Vertices, Edges, Tris
CORNERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
TETRAHEDRON = [[0, 2, 1], [0, 1, 3], [1, 2, 3], [2, 0, 3]]
LINEAR = {
    Vertices.heat: lambda p: p @ [1, 2, 3] + 4,
    Vertices.flow: lambda p: p[:, ::-1] - 1,
    Vertices.strain: lambda p: p[:, [[0, 1], [2, 0]]],
    Vertices.pair: lambda p: 2 * p[:, :2],
    Vertices.history: lambda p: -p[:, 1:],
}


def make(points, tris, device="cpu"):
    store = Store(device)
    return store, remesh.EditableMesh(store, SCHEMA, points, tris)


def arrays(store):
    return store[Vertices.pos], store[Tris.v]


def square(n):
    """The unit square, with its inner points shaken."""
    ids = np.arange((n + 1) ** 2).reshape(n + 1, n + 1)
    points = np.indices(ids.shape).reshape(2, -1).T / n
    inner = ((points > 0) & (points < 1)).all(axis=1, keepdims=True)
    points += inner * np.random.default_rng(0).uniform(-0.2, 0.2, points.shape) / n
    a, b, c, d = ids[:-1, :-1], ids[1:, :-1], ids[1:, 1:], ids[:-1, 1:]
    return points, np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)


def pairs(store):
    return np.column_stack([store[Edges.tail], store[Edges.head]])


def edge(store, tail, head):
    return store.all(Edges)[pairs(store).tolist().index([tail, head])]


def lengths(store):
    return np.linalg.norm(np.subtract(*store[Vertices.pos][pairs(store).T]), axis=1)


def check(store, mesh, euler):
    tris = store[Tris.v]
    found, border = topology(tris)
    assert found == euler
    assert len(np.unique(tris)) == len(mesh.vertices)
    sides = tris[:, list(itertools.permutations(range(3), 2))].reshape(-1, 2)
    assert np.array_equal(pairs(store), np.unique(sides, axis=0))
    assert np.array_equal(mesh.boundary.ids(), np.unique(border))


def finish(one_pass, *args, **options):
    counts = list(itertools.islice(iter(lambda: one_pass(*args, **options), 0), 50))
    assert len(counts) < 50
    return sum(counts)


@pytest.mark.slow
def test_passes_keep_a_square_and_its_linear_fields(device):
    store, mesh = make(*square(3), device)
    for field, linear in LINEAR.items():
        store[field] = linear(store[Vertices.pos])

    def check_square():
        check(store, mesh, 1)
        up = normals(*arrays(store))[:, 2]
        assert up.min() > 0
        assert up.sum() == pytest.approx(1, abs=1e-12)
        for field, linear in LINEAR.items():
            assert store[field] == pytest.approx(linear(store[Vertices.pos]), abs=1e-5)

    assert finish(mesh.split_longer, 0.2) == len(mesh.vertices) - 16
    assert lengths(store).max() <= 0.2
    check_square()
    assert finish(mesh.flip_to_delaunay) > 0
    check_square()
    before = len(mesh.vertices)
    assert finish(mesh.collapse_shorter, 0.25, longest=0.5) == before - len(mesh.vertices)
    assert len(mesh.vertices) < before / 2
    assert lengths(store).max() <= 0.5
    check_square()
    finish(mesh.collapse_shorter, 9)
    check_square()
    assert len(mesh.tris) == 2


def test_flips_reach_the_delaunay_triangulation():
    from scipy.spatial import Delaunay

    points = np.random.default_rng(1).random((60, 2))
    stretched = Delaunay(points * [1, 30]).simplices
    store, mesh = make(points, stretched)
    assert finish(mesh.flip_to_delaunay) > 30
    found, wanted = (
        np.unique(np.sort(t), axis=0) for t in (store[Tris.v], Delaunay(points).simplices)
    )
    assert np.array_equal(found, wanted)


@pytest.mark.parametrize(("lift", "flips"), [(0, 1), (0.02, 1), (0.3, 0)])
def test_a_crease_is_not_flipped(lift, flips):
    points = [[-1, 0, 0], [1, 0, 0], [0, 0.3, 0], [0, -0.3, lift]]
    assert make(points, [[0, 1, 2], [1, 0, 3]])[1].flip_to_delaunay() == flips


SHAPES = {
    "sphere": (globe(1), 2),
    "torus": (surfaces.torus(5, 4), 0),
    "tube": (surfaces.arm(4, 5), 0),
    "square": (square(4), 1),
}


def is_safe_to_collapse(tris, a, b):
    """The link condition, word for word, with a vertex -1 joined to every border."""
    faces = [*map(set, tris.tolist()), *({-1, *side} for side in topology(tris)[1].tolist())]

    def link(*ends):
        rest = [face - {*ends} for face in faces if face >= {*ends}]
        return {frozenset(x) for r in rest for n in (1, 2) for x in itertools.combinations(r, n)}

    return link(a) & link(b) == link(a, b)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_random_edits_keep_the_topology_and_refuse_only_what_they_must(name):
    (points, tris), euler = SHAPES[name]
    (store, mesh), random, seen = make(points, tris), np.random.default_rng(2), set()
    for _ in range(120):
        (points, tris), ends = arrays(store), pairs(store)
        a, b = ends[i := int(random.integers(len(ends)))].tolist()
        edit = random.choice([remesh.split, remesh.collapse, remesh.flip], p=[0.15, 0.6, 0.25])
        far = sorted({*tris[np.isin(tris, (a, b)).sum(axis=1) == 2].ravel().tolist()} - {a, b})
        expected = {
            remesh.split: True,
            remesh.collapse: is_safe_to_collapse(tris, a, b),
            remesh.flip: len(far) == 2 and far not in ends.tolist(),
        }[edit]
        assert edit(mesh.edges[i]) == expected
        assert np.array_equal(store[Tris.v], tris) != expected
        check(store, mesh, euler)
        seen.add((edit, expected))
    assert len(seen) == 5


@pytest.mark.slow
def test_the_smallest_pieces_are_left_whole():
    for tris in (TETRAHEDRON, [[0, 1, 2]], [[0, 1, 2], [0, 2, 1]]):
        store, mesh = make(CORNERS, tris)
        assert remesh.collapse.each(mesh.edges) == remesh.flip.each(mesh.edges) == 0
        assert mesh.collapse_shorter(9) == 0
        assert store[Tris.v].tolist() == tris
    assert mesh.split_longer(0.1) == 0


@pytest.mark.slow
def test_a_split_copies_what_it_cannot_blend_and_a_collapse_undoes_it():
    store, mesh = make(CORNERS, TETRAHEDRON)
    store[Vertices.label], store[Vertices.pinned] = [5, 6, 7, 8], [True, False, False, False]
    store[Vertices.cell], store[Tris.origin], store[Edges.mark] = CORNERS[:, :2] + 3, range(4), 1
    store[Vertices.heat] = [np.inf, 1, 2, 3]
    assert remesh.split(edge(store, 0, 1), 0.25)
    made = mesh.vertices[4]
    assert (made.label, made.pinned, list(made.cell), made.heat) == (5, True, [3, 3], np.inf)
    assert list(made.pos) == [0.25, 0, 0]
    parts = [normals(*arrays(store))[store[Tris.origin] == i].sum(axis=0) for i in range(4)]
    assert parts == pytest.approx(normals(CORNERS, TETRAHEDRON))
    assert np.array_equal(store[Edges.mark] == 0, (pairs(store) == 4).any(axis=1))

    assert remesh.collapse(edge(store, 4, 1), 1)
    assert np.array_equal(store[Vertices.pos], CORNERS)
    assert store[Vertices.label].tolist() == [5, 6, 7, 8]
    assert store[Vertices.heat].tolist() == [np.inf, 1, 2, 3]
    assert volume(*arrays(store)) == pytest.approx(1 / 6)


@pytest.mark.parametrize("ends", [(1, 5), (5, 1)])
def test_a_collapse_toward_the_inside_leaves_the_border_where_it_is(ends):
    store, mesh = make(*square(3))
    store[Vertices.label] = range(16)
    outline = store[Vertices.pos][mesh.boundary.ids()].tolist()
    assert remesh.collapse(edge(store, *ends))
    assert sorted(store[Vertices.pos][mesh.boundary.ids()].tolist()) == outline
    assert sorted(store[Vertices.label]) == [i for i in range(16) if i != 5]


@pytest.mark.slow
def test_two_meshes_share_a_store_and_one_interpolates_its_own_way():
    store, flat = make(*globe(0))
    ball = remesh.EditableMesh(store, (Beads, Threads, Patches), *globe(0))
    for mesh in (flat, ball):
        finish(mesh.split_longer, 0.2)
        assert mesh.collapse_shorter(0.1) > 0
        assert len(mesh.edges) == 3 * len(mesh.tris)
    assert np.linalg.norm(store[Beads.pos], axis=1) == pytest.approx(1, abs=1e-5)
    assert area(store[Beads.pos], store[Patches.v]) == pytest.approx(4 * np.pi, rel=0.01)
    assert area(*arrays(store)) == pytest.approx(area(*globe(0)), rel=0.02)


@pytest.mark.slow
def test_an_operation_of_the_users_gets_the_new_vertex():
    @operation
    def raise_middle(e: Row[Edges]):
        e.split().pos.z += 2

    store, _ = make(CORNERS, TETRAHEDRON)
    assert raise_middle(edge(store, 1, 2))
    assert store[Vertices.pos][4].tolist() == [0.5, 0.5, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["koala.obj", "hemisphere.off"])
def test_a_real_mesh_is_refined_coarsened_and_written(meshes, name, tmp_path):
    store = Store()
    mesh = remesh.load(store, SCHEMA, meshes / name)
    euler, size, whole = topology(store[Tris.v])[0], lengths(store).mean(), area(*arrays(store))
    count = len(mesh.tris)
    finish(mesh.split_longer, size)
    assert len(mesh.tris) > 2 * count
    assert area(*arrays(store)) == pytest.approx(whole, rel=1e-12)
    for _ in range(3):
        mesh.collapse_shorter(1.3 * size, longest=3 * size)
        mesh.flip_to_delaunay()
    assert len(mesh.tris) < count
    assert area(*arrays(store)) == pytest.approx(whole, rel=0.04)
    check(store, mesh, euler)
    store[Vertices.heat] = range(len(mesh.vertices))
    mesh.write(tmp_path / "out.vtu")
    saved = io.read(tmp_path / "out.vtu")
    assert np.array_equal(saved.cells["triangle"], store[Tris.v])
    assert np.array_equal(saved.point_data["heat"], store[Vertices.heat])


def test_groups_are_loaded():
    groups = {"base": {"triangle": np.array([0])}}
    data = io.MeshData(
        points=1.0 * CORNERS, cells={"triangle": np.array(TETRAHEDRON)}, groups=groups
    )
    group = remesh.load(Store(), SCHEMA, data).groups["base"]
    assert (group.cells.ids().tolist(), group.vertices.ids().tolist()) == ([0], [0, 1, 2])


def test_bad_input_is_refused_and_changes_nothing():
    store = Store()
    with pytest.raises(DataError, match="triangles 0 and 1 both run from point 0 to point 1"):
        remesh.EditableMesh(store, SCHEMA, CORNERS, [[0, 1, 2], [0, 1, 3]])
    mesh = remesh.EditableMesh(store, SCHEMA, CORNERS, TETRAHEDRON)
    for limit in (0, -1, np.nan, "1"):
        for one_pass in (mesh.split_longer, mesh.collapse_shorter):
            with pytest.raises(DataError, match="limit is a number above 0"):
                one_pass(limit)
    with pytest.raises(DataError, match="radians"):
        mesh.flip_to_delaunay(crease=30)
    for share in (-0.1, 2, np.nan):
        with pytest.raises(KernelError, match="share runs from 0"):
            remesh.split(mesh.edges[0], share)
    assert store[Tris.v].tolist() == TETRAHEDRON
    store[Tris.v] = [[0, 1, 2], *TETRAHEDRON[1:]]
    with pytest.raises(DataError, match="no_shared_side"):
        mesh.split_longer(0.5)


@pytest.mark.slow
def test_a_key_that_could_dangle_stops_collapses_alone():
    class Pins(Relation):
        vertex: Field[Pins, Row[Vertices]]

    store, mesh = make(*square(2))
    store.add(Pins, 1)
    store[Pins.vertex] = 4
    assert mesh.split_longer(0.6) > 0
    with pytest.raises(VerificationError, match=r"Pins\.vertex"):
        remesh.collapse(mesh.edges[0])


@pytest.mark.slow
def test_a_mesh_with_other_edges_leaves_another_store_alone():
    class Points(remesh.Vertices["Sides", "Faces"]):
        pass

    class Sides(remesh.Edges[Points]):
        pass

    class Faces(remesh.Tris[Points]):
        pass

    class Marked(Sides):
        mark: Field[Marked, Int32]

    meshes = [
        remesh.EditableMesh(Store(), (Points, edge, Faces), np.eye(3), [[0, 1, 2]])
        for edge in (Sides, Marked)
    ]
    assert [mesh.split_longer(1.3) for mesh in meshes] == [3, 3]
