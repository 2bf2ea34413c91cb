"""Edges and faces with signs, against the theorems that they must satisfy."""

import itertools

import numpy as np
import pytest
from scipy.spatial import Delaunay
from support.devices import COMPILED
from support.domains import facts_of, hex_box
from support.oriented import check_derivatives, curl, div, oriented_schema

from relalg import DataError, Float64, Graph, SchemaError, Store, cross, dot, io, kernel
from relalg.domains import oriented, remesh

KINDS = ["triangle", "quad", "mixed", "tetra", "hexahedron"]


def sheet(n, m, wrap=None):
    """Quads. `wrap` takes the lattice's far sides onto the near ones."""
    ids = np.arange((n + 1) * (m + 1)).reshape(n + 1, m + 1)
    if wrap:
        ids[-1] = ids[0, ::-1] if wrap == "moebius" else ids[0]
    if wrap == "torus":
        ids[:, -1] = ids[:, 0]
    quads = np.stack([ids[:-1, :-1], ids[1:, :-1], ids[1:, 1:], ids[:-1, 1:]], -1).reshape(-1, 4)
    used, quads = np.unique(quads, return_inverse=True)
    return np.array(list(np.ndindex(n + 1, m + 1)), float)[used], quads.reshape(-1, 4)


def shuffled(points, cells, seed=0):
    order = np.random.default_rng(seed).permutation(len(points))
    ranks = np.argsort(order)
    return io.MeshData(points=points[order], cells={k: ranks[x] for k, x in cells.items()})


def sample(kind):
    """It fills the box from 0 to 3. Some solids are mirrored."""
    if kind == "tetra":
        inner = np.random.default_rng(1).uniform(0.3, 2.7, (9, 3))
        points = np.concatenate([3 * hex_box(1, 1, 1)[0], inner])
        return shuffled(points, {kind: Delaunay(points).simplices})
    if kind == "hexahedron":
        points, hexes = hex_box(3, 3, 3)
        hexes[::2] = np.roll(hexes[::2], 4, axis=1)
        return shuffled(points, {kind: hexes})
    points, quads = sheet(3, 3)
    tris = quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
    hexagon = [[quads[0, 0], *quads[0, 1:3], *quads[1, 2:], quads[1, 0]]]
    mixed = {"polygon6": np.array(hexagon), "triangle": tris[4:10], "quad": quads[5:]}
    return shuffled(points, {"triangle": {kind: tris}, "quad": {kind: quads}, "mixed": mixed}[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_dd_is_zero_and_queries_transpose(kind, device):
    store, schema = Store(device), oriented_schema(kind)
    oriented.load(store, schema, sample(kind))
    check_derivatives(store, schema)


@kernel
def circulate(e):
    """The integral of (-y, x, 0) / 2, whose curl is (0, 0, 1)."""
    e.u = (e.tail.pos[0] * e.head.pos[1] - e.tail.pos[1] * e.head.pos[0]) / 2


@pytest.mark.parametrize("kind", KINDS[:3])
def test_stokes_theorem_gives_areas(kind, device):
    store, schema, data = Store(device), oriented_schema(kind, axes=2), sample(kind)
    mesh = oriented.load(store, schema, data)
    graph = Graph(store)
    graph.call(circulate, mesh.edges)
    graph.call(curl, mesh.faces)
    graph.run()
    areas = {"triangle": 0.5, "quad": 1, "polygon6": 2}
    assert store[schema[2].u].tolist() == [areas[k] for k, x in data.cells.items() for _ in x]
    assert len(mesh.boundary_edges) == len(mesh.boundary) == 12
    assert {k: x.tolist() for k, x in mesh.data().cells.items()} == {
        k: x.tolist() for k, x in data.cells.items()
    }
    assert [*mesh.data().cell_data] == [*mesh.piece().cell_data] == ["u"]


@kernel
def flow_through(f):
    """The flux of x / 3, whose divergence is 1."""
    a, *rest = (v.pos for v in f.v)
    f.u = sum(dot(a, cross(rest[i], rest[i + 1])) for i in range(len(rest) - 1)) / 6


@pytest.mark.parametrize("kind", KINDS[3:])
def test_the_divergence_theorem_gives_volumes(kind, device):
    store, schema, data = Store(device), oriented_schema(kind), sample(kind)
    mesh = oriented.load(store, schema, data)
    flow_through(mesh.faces)
    div(mesh.cells)
    p = data.points[data.cells[kind]]
    volumes = abs(np.linalg.det(p[:, 1:] - p[:, :1])) / 6 if kind == "tetra" else np.ones(27)
    np.testing.assert_allclose(store[schema[3].u], volumes, atol=1e-5)
    assert store[schema[2].u][mesh.boundary_faces.ids()].sum() == pytest.approx(27)
    assert len(mesh.boundary) - len(mesh.boundary_edges) + len(mesh.boundary_faces) == 2


def lattice_of_tets():
    """Delaunay cuts a lattice into tets of which some are flat, and about half are mirrored."""
    points = np.array([*itertools.product(range(4), repeat=3)], float)
    return points, Delaunay(points).simplices


def tangled_tets():
    points, tets = lattice_of_tets()
    points[21] += 1.25, 1.5, 1.125  # an inner vertex, which passes through its neighbours
    return points, tets


def two_lattices():
    points, tets = lattice_of_tets()
    return np.vstack([points, -1 - points]), np.vstack([tets, tets + len(points)])


@pytest.mark.parametrize(
    ("make", "volume"), [(lattice_of_tets, 27), (tangled_tets, 27), (two_lattices, 54)]
)
def test_flat_and_folded_cells_conserve_what_flows_through_them(make, volume):
    store, schema, (points, tets) = Store(), oriented_schema("tetra"), make()
    mesh = oriented.SolidMesh(store, schema, points, {"tetra": tets})
    net = np.bincount(store[schema[3].f].ravel(), store[schema[3].face_signs].ravel())
    assert np.flatnonzero(net).tolist() == mesh.boundary_faces.ids().tolist()
    flow_through(mesh.faces)
    div(mesh.cells)
    assert store[schema[3].u].sum() == pytest.approx(volume)
    assert store[schema[2].u][mesh.boundary_faces.ids()].sum() == pytest.approx(volume)


@pytest.mark.parametrize(
    ("tets", "message"),
    [
        ([[0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 2, 5]], r"\[0, 1, 2\] belongs to 3 cells"),
        ([[*range(8), 1, 0, 2][i : i + 4] for i in range(8)], "cannot be oriented"),
    ],
)
def test_solids_with_no_one_outside_are_refused(tets, message):
    points = np.random.default_rng(0).random((8, 3))
    with pytest.raises(DataError, match=message):
        oriented.SolidMesh(Store(), oriented_schema("tetra"), points, {"tetra": tets})


@pytest.mark.parametrize(
    ("kind", "pairs"),
    [("tetra", "01 02 03 12 13 23"), ("hexahedron", "01 03 04 12 15 23 26 37 45 47 56 67")],
)
def test_a_solids_edges_join_the_documented_corners(kind, pairs):
    store, (v, e, f, c) = Store(), oriented_schema(kind)
    oriented.load(store, (v, e, f, c), sample(kind))
    ends = np.stack([store[e.tail], store[e.head]], axis=1)[store[c.e]]
    ends = np.where(store[c.edge_signs][..., None] == 1, ends, ends[..., ::-1])
    assert (ends == store[c.v][:, [[int(a), int(b)] for a, b in pairs.split()]]).all()


def betti_numbers(store, schema):
    sizes = [len(store.all(x)) for x in schema]
    keys = [(np.stack([store[schema[1].tail], store[schema[1].head]], axis=1), [-1, 1])]
    keys.append((store[schema[2].e], store[schema[2].edge_signs]))
    keys += [(store[c.f], store[c.face_signs]) for c in schema[3:]]
    ranks = [0]
    for size, (ids, signs) in zip(sizes, keys, strict=False):
        matrix = np.zeros((len(ids), size))
        np.add.at(matrix, (np.arange(len(ids))[:, None], ids), signs)
        ranks.append(np.linalg.matrix_rank(matrix))
    return [n - a - b for n, (a, b) in zip(sizes, itertools.pairwise([*ranks, 0]), strict=True)]


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [(None, [1, 0, 0]), ("tube", [1, 1, 0]), ("moebius", [1, 1, 0]), ("torus", [1, 2, 1])],
)
def test_betti_numbers_of_surfaces(wrap, expected):
    store, schema, (points, quads) = Store(), oriented_schema("quad"), sheet(5, 4, wrap)
    oriented.load(store, schema, shuffled(points, {"quad": quads}))
    assert betti_numbers(store, schema) == expected


@pytest.mark.parametrize(
    ("holes", "expected"), [([], [1, 0, 0, 0]), ([13], [1, 0, 1, 0]), ([12, 13, 14], [1, 1, 0, 0])]
)
def test_betti_numbers_of_solids(holes, expected):
    store, schema, (points, hexes) = Store(), oriented_schema("hexahedron"), hex_box(3, 3, 3)
    hexes = hexes[[i for i in range(27) if i not in holes]]
    oriented.load(store, schema, shuffled(points, {"hexahedron": hexes}))
    assert betti_numbers(store, schema) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "euler"),
    [
        ("triangle", "spot.obj", 2),
        ("triangle", "koala.obj", 2),
        ("triangle", "hemisphere.off", 1),
        ("triangle", "mesh_NACA0012_inv.su2", 0),
        ("triangle", "cycloidal.ply", None),
        ("quad", "quadknot.obj", 0),
        ("mixed", "square_triquad.mesh", 1),
        ("tetra", "cuubat.msh", 1),
        ("tetra", "cube_cylinder.mesh", 1),
        ("hexahedron", "matrix_fiber.mesh", 1),
    ],
)
def test_real_meshes(meshes, kind, name, euler):
    """The largest are renumbered at their first launches."""
    facts, store, schema = facts_of(meshes, name), Store(), oriented_schema(kind, Float64)
    mesh = oriented.load(store, schema, meshes / name)
    assert len(mesh.edges) == facts["edges"]
    is_solid = len(schema) == 4
    assert len(mesh.boundary_faces if is_solid else mesh.boundary_edges) == facts["boundary_facets"]
    assert euler in (None, sum((-1) ** k * len(store.all(x)) for k, x in enumerate(schema)))
    check_derivatives(store, schema)
    if kind == "tetra":
        flow_through(mesh.faces)
        div(mesh.cells)
        assert store[schema[3].u].sum() == pytest.approx(facts["volume"], rel=1e-6)


@pytest.mark.devices(*COMPILED)
def test_a_checkpoint_keeps_the_signs(tmp_path, device):
    store, other, schema = Store(), Store(device), oriented_schema("tetra")
    oriented.load(store, schema, sample("tetra"))
    store.save(tmp_path / "mesh")
    other.load(tmp_path / "mesh", *schema)
    check_derivatives(other, schema)


def test_groups_have_the_edges_of_what_they_mark():
    store, (v, e, f, c) = Store(), oriented_schema("tetra")
    cells = {"tetra": [[0, 1, 2, 3]], "triangle": [[2, 0, 1]], "line": [[3, 1]]}
    groups = {"floor": {"triangle": [0]}, "wire": {"line": [0]}, "body": {"tetra": [0]}}
    mesh = oriented.SolidMesh(store, (v, e, f, c), np.eye(4, 3, -1), cells, groups=groups)
    ends = np.stack([store[e.tail], store[e.head]], axis=1)
    assert {name: ends[x.edges.ids()].tolist() for name, x in mesh.groups.items()} == {
        "floor": [[0, 1], [0, 2], [1, 2]],
        "wire": [[1, 3]],
        "body": [],
    }
    assert store[f.v][mesh.groups["floor"].faces.ids()].tolist() == [[0, 2, 1]]
    assert len(mesh.groups["body"].cells) == 1


@pytest.mark.parametrize(
    ("kind", "cells", "message"),
    [
        ("triangle", {"quad": [[0, 1, 2, 3]]}, "Subclass Polygons"),
        ("triangle", {"triangle": [[0, 1, 1]]}, "same corner twice"),
        ("mixed", {"polygon9": [range(9)]}, "at most eight corners"),
        ("mixed", {"tetra": [[0, 1, 2, 3]]}, "needs polygons"),
        ("mixed", {}, "no cells"),
        ("tetra", {"triangle": [[0, 1, 2]]}, "no tetra mesh"),
    ],
)
def test_other_cells_are_refused(kind, cells, message):
    store, schema = Store(), oriented_schema(kind)
    make = oriented.SolidMesh if len(schema) == 4 else oriented.SurfaceMesh
    with pytest.raises(DataError, match=message):
        make(store, schema, np.random.default_rng(0).random((9, 3)), cells)
    assert schema[0] not in store


def test_wrong_schemas_are_refused():
    v, e, f, c = oriented_schema("tetra")
    with pytest.raises(SchemaError, match="Vertices, Edges, Tris, Tets"):
        oriented.load(Store(), (v, e, c, f), sample("tetra"))
    with pytest.raises(SchemaError, match="2 coordinates"):
        oriented.load(Store(), oriented_schema("tetra", axes=2), sample("tetra"))
    with pytest.raises(SchemaError, match="oriented edges, which remeshing does not maintain"):
        remesh.load(Store(), (v, e, f), sample("triangle"))
