import itertools
import json
from collections import Counter

import numpy as np
import pytest
from support.devices import COMPILED, waiting_store

from relalg import (
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Int32,
    Relation,
    SchemaError,
    Store,
    cross,
    dot,
    io,
    kernel,
    row_id,
)
from relalg.demos.beam import beam
from relalg.domains import tetmesh


class Vertices(tetmesh.Vertices["Edges", "Tets"]):
    around: Field["Vertices", tuple[Int32, Int32, Int32, Int32]]


class Edges(tetmesh.Edges[Vertices]):
    uses: Field["Edges", Int32]


class Tets(tetmesh.Tets[Vertices, Edges]):
    pass


class FineVertices(tetmesh.Vertices["FineEdges", "FineTets", Float64]):
    pass


class FineEdges(tetmesh.Edges[FineVertices]):
    pass


class FineTets(tetmesh.Tets[FineVertices, FineEdges]):
    pass


SCHEMA, FINE = (Vertices, Edges, Tets), (FineVertices, FineEdges, FineTets)
POINTS, TET = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]], [[0, 1, 2, 3]]
volume = Global(Float64)


@kernel
def add_volume(t):
    a, b, c, d = (v.pos for v in t.v)
    volume.value += Float64(dot(cross(b - a, c - a), d - a)) / 6


@kernel
def survey(v):
    v.around = (
        sum(Int32(1) for _ in v.edges),
        sum(row_id(e.head) for e in v.edges),
        sum(Int32(1) for _ in v.tets),
        sum(row_id(t) for t in v.tets),
    )


@pytest.fixture
def store(device):
    return waiting_store(device)


def shuffled_box():
    """A box with inner vertices, in no order, and a last point that no tet uses."""
    points, tets = beam(3, 3, 2)
    random = np.random.default_rng(1)
    order = random.permutation(len(points))
    tets = random.permuted(random.permutation(np.argsort(order)[tets]), axis=1)
    return np.vstack([points[order], [9, 9, 9]]), tets


def edges_of(tets):
    return {pair for tet in tets.tolist() for pair in itertools.permutations(tet, 2)}


def boundary_faces(tets):
    faces = Counter(f for tet in tets.tolist() for f in itertools.combinations(sorted(tet), 3))
    return [face for face, count in faces.items() if count == 1]


def stored_edges(store):
    return list(zip(store[Edges.tail].tolist(), store[Edges.head].tolist(), strict=True))


@pytest.mark.parametrize("name", ["bar2k.node", "cube_cylinder.mesh"])
@pytest.mark.devices(*COMPILED)
def test_real_meshes_match_their_facts(meshes, name, device):
    facts, store = json.loads((meshes / "facts.json").read_text())[name], Store(device)
    mesh = tetmesh.load(store, FINE, meshes / name)
    assert len(mesh.vertices) == facts["vertices"]
    assert len(mesh.edges) == 2 * facts["edges"]
    assert len(mesh.tets) == facts["cells"]["tetra"]
    faces = boundary_faces(store[FineTets.v])
    assert len(faces) == facts["boundary_facets"]
    assert mesh.boundary.ids().tolist() == np.unique(faces).tolist()
    assert np.array_equal(store[FineVertices.pos], io.read(meshes / name).points)
    add_volume(mesh.tets)
    assert store[volume] == pytest.approx(facts["volume"], rel=1e-10)


@pytest.mark.parametrize("self_loops", [False, True])
def test_topology_matches_brute_force(store, self_loops):
    points, tets = shuffled_box()
    mesh = tetmesh.TetMesh(store, SCHEMA, points, tets, self_loops=self_loops)
    edges = sorted(edges_of(tets) | {(i, i) for i in range(len(points) * self_loops)})
    survey(mesh.vertices)
    assert stored_edges(store) == edges
    assert np.array_equal(store[Tets.v], tets)
    assert np.array_equal(store[Vertices.pos], points)
    assert mesh.boundary.ids().tolist() == np.unique(boundary_faces(tets)).tolist()
    assert len(mesh.vertices - mesh.boundary) == 4 + 1
    for i, found in enumerate(store[Vertices.around].tolist()):
        heads = [head for tail, head in edges if tail == i]
        cells = np.flatnonzero((tets == i).any(axis=1)).tolist()
        assert found == [len(heads), sum(heads), len(cells), sum(cells)]
        assert [int(row_id(e.head)) for e in mesh.vertices[i].edges] == heads
        assert [int(row_id(t)) for t in mesh.vertices[i].tets] == cells


def test_a_tets_edges_join_its_corners(store):
    @kernel
    def count_uses(t):
        for i, j in itertools.product(range(4), repeat=2):
            assert t.e[i][j].tail == t.v[i]
            assert t.e[i][j].head == t.v[j]
            t.e[i][j].uses += 1

    points, tets = shuffled_box()
    mesh = tetmesh.TetMesh(store, SCHEMA, points, tets, self_loops=True)
    survey(mesh.vertices)
    count_uses(mesh.tets)
    uses = Counter(pair for tet in tets.tolist() for pair in itertools.product(tet, repeat=2))
    assert store[Edges.uses].tolist() == [uses[edge] for edge in stored_edges(store)]
    assert store[Tets.e].shape == (len(tets), 4, 4)


def test_a_tets_edges_need_self_loops(store):
    @kernel
    def touch(t):
        t.e[0][1].uses += 1

    mesh = tetmesh.TetMesh(store, SCHEMA, POINTS, TET)
    with pytest.raises(DataError, match=r"Tets\.e .*never loaded"):
        touch(mesh.tets)


def test_two_meshes_share_a_store_and_a_kernel(store):
    coarse = tetmesh.TetMesh(store, SCHEMA, *beam(2, 1, 1))
    fine = tetmesh.TetMesh(store, FINE, np.multiply(POINTS, 0.3), TET)
    assert (Vertices.pos.kind(1).x, store[Vertices.pos].dtype) == (Float32(1), np.float32)
    assert store[FineVertices.pos][1].tolist() == [0.3, 0, 0]
    add_volume(fine.tets)
    assert store[volume] == pytest.approx(0.0045, rel=1e-14)
    add_volume(coarse.tets)
    assert store[volume] == pytest.approx(2.0045)
    assert store.all(FineEdges) is fine.edges


@pytest.mark.parametrize("points", [[], POINTS])
def test_a_mesh_may_have_no_tets(store, points):
    mesh = tetmesh.TetMesh(store, SCHEMA, points, [], self_loops=True)
    survey(mesh.vertices)
    assert (len(mesh.edges), len(mesh.tets), len(mesh.boundary)) == (len(points), 0, 0)


@pytest.mark.parametrize("dtype", ["u1", ">i2", "u8", "f4"])
def test_corners_may_have_any_dtype(dtype):
    points, tets = shuffled_box()
    store = Store("python")
    tetmesh.TetMesh(store, SCHEMA, points.astype(dtype), np.asfortranarray(tets, dtype))
    assert stored_edges(store) == sorted(edges_of(tets))


@pytest.mark.parametrize(
    ("points", "tets", "message"),
    [
        (POINTS, [[0, 1, 2, 3], [0, 1, 2, 4]], "tet 1 .* 4 points"),
        (POINTS, [[-1, 1, 2, 3]], "tet 0 .* numbered from 0"),
        (POINTS, [[0, 1, 2, 2.5]], "whole numbers"),
        (POINTS, [[0, 1, 2, np.nan]], "whole numbers"),
        (POINTS, [[0, 1, 2, 1]], "same corner twice"),
        (POINTS, [[0, 1, 2]], r"shape \(n, 4\)"),
        (POINTS, [0, 1, 2, 3], r"shape \(n, 4\)"),
        (POINTS, [[0, 1, 2, 3], [0]], "rows of 4 numbers"),
        (POINTS, None, "tets must be"),
        (np.zeros((4, 2)), TET, r"shape \(n, 3\)"),
        ([*POINTS, [0, np.inf, 0]], TET, "point 4 is not finite"),
        ([*POINTS, [0, -1e300, 0]], TET, "does not fit"),
        (np.ma.masked_equal(POINTS, 1), TET, "masked"),
        ("points", TET, "points must be"),
    ],
)
def test_bad_arrays_leave_the_store_unchanged(points, tets, message):
    store = Store()
    with pytest.raises(DataError, match=message):
        tetmesh.TetMesh(store, SCHEMA, points, tets)
    assert not any(relation in store for relation in SCHEMA)
    assert len(tetmesh.TetMesh(store, SCHEMA, POINTS, TET).edges) == 12


@pytest.mark.parametrize(
    "schema",
    [
        None,
        Vertices,
        (Vertices, Edges),
        (Edges, Vertices, Tets),
        (Vertices, Edges, "Tets"),
        (Vertices, FineEdges, Tets),
        (Vertices, Edges, FineTets),
        (tetmesh.Vertices, tetmesh.Edges, tetmesh.Tets),
    ],
)
def test_a_bad_schema_leaves_the_store_unchanged(schema):
    store = Store()
    with pytest.raises(SchemaError):
        tetmesh.TetMesh(store, schema, POINTS, TET)
    assert not any(relation in store for relation in SCHEMA + FINE)


def test_a_relation_in_the_store_is_refused_before_any_is_added():
    store = Store()
    store.add(Tets, 2)
    with pytest.raises(SchemaError, match="already has Tets"):
        tetmesh.TetMesh(store, SCHEMA, POINTS, TET)
    assert Vertices not in store


def test_a_base_in_the_store_is_refused_before_any_is_added():
    class Tagged(Relation):
        pass

    class V(tetmesh.Vertices["E", "T"]):
        pass

    class E(tetmesh.Edges[V]):
        pass

    class T(tetmesh.Tets[V, E], Tagged):
        pass

    store = Store()
    store.add(Tagged)
    with pytest.raises(SchemaError, match="already has T,"):
        tetmesh.TetMesh(store, (V, E, T), POINTS, TET)
    assert V not in store


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("", "it has no cells"),
        ("Triangles 1 1 2 3 0", "its cells are triangle"),
        ("Tetrahedra 1 1 2 3 4 0 Pyramids 1 1 2 3 4 5 0", "its cells are tetra, pyramid"),
        ("Tetrahedra 1 1 2 3 3 0", "same corner twice"),
    ],
)
def test_a_file_that_is_no_tet_mesh_is_named(tmp_path, cells, message):
    file, store = tmp_path / "odd.mesh", Store()
    vertices = "\n".join(f"{i} {i * i} {i**3} 0" for i in range(5))
    file.write_text(f"MeshVersionFormatted 1\nDimension 3\nVertices 5\n{vertices}\n{cells}\nEnd\n")
    with pytest.raises(DataError, match=rf"odd\.mesh.*{message}"):
        tetmesh.load(store, SCHEMA, file)
    assert Vertices not in store
