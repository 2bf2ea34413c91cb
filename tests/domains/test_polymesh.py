import numpy as np
import pytest
from support.devices import COMPILED
from support.domains import CUBE, facts_of, hex_box, poly_schema, sides_of

from relalg import DataError, Float32, Float64, SchemaError, Store, dot, io, kernel, row_id
from relalg.domains import polymesh


@kernel
def integrate(c):
    """By the divergence theorem, a closed cell has no gap, and spreads dimension * volume."""
    for f in c.faces:
        outward = f.normal * (f.area if f.inside == c else -f.area)
        c.gap += outward
        c.spread += dot(outward, f.center - c.center)


def ids(rows):
    return [int(row_id(row)) for row in rows]


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("bar2k.node", 3),
        ("beams.msh", 3),
        ("cuubat.msh", 3),
        ("matrix_fiber.mesh", 3),
        ("turtle-volumetric-homogeneous.veg", 3),
        ("mesh_NACA0012_inv.su2", 2),
        ("square_triquad.mesh", 2),
        ("square_triquad.mesh", 3),
        ("hemisphere.off", 3),
        ("quadknot.obj", 3),
    ],
)
@pytest.mark.devices(*COMPILED)
def test_real_meshes_match_their_facts(meshes, name, axes, device):
    facts, store, (v, e, f, c) = facts_of(meshes, name), Store(device), poly_schema(axes=axes)
    mesh = polymesh.load(store, (v, e, f, c), meshes / name)
    assert (len(mesh.vertices), len(mesh.edges)) == (facts["vertices"], facts["edges"])
    assert len(mesh.faces) == facts.get("faces", facts["edges"])
    assert len(mesh.boundary_faces) == facts["boundary_facets"]
    assert store[c.volume].sum() == pytest.approx(facts.get("volume") or facts["area"], rel=1e-10)
    for tag, count in facts.get("cells_per_tag", {}).items():
        assert len(mesh.groups[tag].cells) + len(mesh.groups[tag].faces) == count
    if name not in ("hemisphere.off", "quadknot.obj"):
        integrate(mesh.cells)
        assert np.abs(store[c.gap]).max() < 1e-13 * store[f.area].max()
        assert np.allclose(store[c.spread], mesh.dimension * store[c.volume], rtol=1e-6, atol=0)


@pytest.mark.devices(*COMPILED)
def test_markers_of_a_real_file_cover_its_boundary(meshes, device):
    store, schema = Store(device), poly_schema(Float32, 2)
    mesh = polymesh.load(store, schema, meshes / "mesh_NACA0012_inv.su2")
    wing, far = mesh.groups["airfoil"], mesh.groups["farfield"]
    assert ids(wing.faces | far.faces) == ids(mesh.boundary_faces)
    assert ids(wing.vertices | far.vertices) == ids(mesh.boundary)
    assert len(wing.edges) == 200
    assert np.abs(store[schema[2].center][wing.faces.ids()]).max() <= 1


HOUSE = np.vstack([CUBE, [[0.5, 0.5, 2], [2, 0, 0], [2, 1, 0], [0.5, -1, 1]]])
SOLIDS = {
    "hexahedron": [range(8)],
    "pyramid": [[4, 5, 6, 7, 8]],
    "wedge": [[1, 9, 5, 2, 10, 6]],
    "tetra": [[4, 5, 8, 11]],
}


@pytest.mark.parametrize("mirror", [1, -1])
@pytest.mark.parametrize("real", [Float32, Float64])
def test_mixed_solids_have_their_textbook_geometry(mirror, real, device):
    store, (v, e, f, c), flip = Store(device), poly_schema(real), [mirror, 1, 1]
    mesh = polymesh.PolyMesh(store, (v, e, f, c), HOUSE * flip, SOLIDS)
    assert np.allclose(store[c.volume], [1, 1 / 3, 1 / 2, 1 / 6])
    centers = [[0.5] * 3, [0.5, 0.5, 1.25], [4 / 3, 0.5, 1 / 3], HOUSE[[4, 5, 8, 11]].mean(0)]
    assert np.allclose(store[c.center], np.multiply(centers, flip))
    assert (len(mesh.faces), len(mesh.edges)) == (17, 24)
    inner = sorted(ids([x.inside, x.outside]) for x in mesh.interior_faces)
    assert inner == [[0, 1], [0, 2], [1, 3]]
    assert [len(ids(cell.faces)) for cell in mesh.cells] == [6, 5, 5, 4]
    assert ids(mesh.vertices[5].cells) == [0, 1, 2, 3]
    assert (len(ids(mesh.vertices[8].edges)), len(ids(mesh.vertices[8].faces))) == (5, 6)
    away = store[f.center] - store[c.center][store[f.inside]]
    assert ((away * store[f.normal]).sum(axis=1) > 0).all()
    ends = np.c_[store[e.tail], store[e.head]]
    for i, (corners, edges) in enumerate(zip(store[f.v], store[f.e], strict=True)):
        sides, p = sides_of(corners[corners >= 0]), store[v.pos]
        vector = sum(np.cross(p[a], p[b]) for a, b in sides) / 2
        assert np.allclose(vector, store[f.normal][i] * store[f.area][i], atol=1e-6)
        assert ends[edges[edges >= 0]].tolist() == [sorted(side) for side in sides]
        assert i in ids(mesh.edges[edges[0]].faces)


def test_warped_hexes_have_their_trilinear_volumes():
    points, hexes = hex_box(2, 2, 2)
    points += np.random.default_rng(0).uniform(-0.2, 0.2, points.shape)
    store, schema = Store(), poly_schema()
    polymesh.PolyMesh(store, schema, points, {"hexahedron": hexes})
    signs, volumes = 2 * CUBE - 1, 0
    for gauss in signs / np.sqrt(3):
        factors = 1 + signs * gauss
        slopes = signs * factors.prod(axis=1, keepdims=True) / factors / 8
        volumes += np.linalg.det(slopes.T @ points[hexes])
    assert np.allclose(store[schema[3].volume], volumes, rtol=1e-13)


@pytest.mark.parametrize("way", [1, -1])
def test_a_concave_polygon_may_wind_either_way(way):
    points = np.array([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2], [2, 2]])
    cells = {"polygon6": [range(6)[::way]], "quad": [[3, 2, 6, 4]]}
    store, (v, e, f, c) = Store(), poly_schema(axes=2)
    mesh = polymesh.PolyMesh(store, (v, e, f, c), points + 1e6, cells)
    assert np.allclose(store[c.volume], [3, 1], rtol=1e-14)
    assert np.allclose(store[c.center] - 1e6, [[5 / 6, 5 / 6], [1.5, 1.5]])
    assert sorted(store[f.normal][mesh.interior_faces.ids()].tolist()) == [[0, 1], [1, 0]]
    along = points[store[f.v][:, 1]] - points[store[f.v][:, 0]]
    assert np.allclose(along[:, ::-1] * [1, -1], store[f.normal] * store[f.area][:, None])
    assert mesh.data().cell_data["volume"]["quad"].tolist() == [1]


def test_normals_on_a_sphere_are_tangent():
    tris = [[x, y, z] for x in (0, 3) for y in (1, 4) for z in (2, 5)]  # wound both ways
    store, (v, e, f, c) = Store(), poly_schema()
    polymesh.PolyMesh(store, (v, e, f, c), np.r_[np.eye(3), -np.eye(3)], {"triangle": tris})
    across = store[c.center][store[f.outside]] - store[c.center][store[f.inside]]
    assert np.allclose(store[f.normal], across * 1.5)


@pytest.mark.devices(*COMPILED)
def test_the_corners_of_large_polygons_are_refused_rather_than_cut(device):
    @kernel
    def count(v):
        for c in v.cells:
            c.spread += 1

    turn, store, schema = np.arange(9) * 2 * np.pi / 9, Store(device), poly_schema(axes=2)
    points = np.c_[np.cos(turn), np.sin(turn)]
    mesh = polymesh.PolyMesh(store, schema, points, {"polygon9": [range(9)]})
    assert store[schema[3].volume][0] == pytest.approx(4.5 * np.sin(turn[1]))
    with pytest.raises(DataError, match="never loaded"):
        count(mesh.vertices)


def test_markers_in_space_become_edges_and_faces(tmp_path):
    cells = {"line": [[8, 4]], "triangle": [[11, 5, 4]], "quad": [[7, 6, 5, 4]], **SOLIDS}
    groups = {"g": {"line": [0], "triangle": [0], "quad": [0], "wedge": [0]}}
    mesh = polymesh.PolyMesh(Store(), poly_schema(), HOUSE, cells, groups=groups)
    group = mesh.groups["g"]
    assert [ids([e.tail, e.head]) for e in group.edges] == [[4, 8]]
    found = sorted(sorted(ids(filter(None, f.v))) for f in group.faces)
    assert (found, ids(group.cells)) == ([[4, 5, 6, 7], [4, 5, 11]], [2])
    mesh.write(tmp_path / "house.vtu")
    back = io.read(tmp_path / "house.vtu")
    assert back.cells["wedge"].tolist() == SOLIDS["wedge"]
    assert back.cell_data["volume"]["wedge"] == pytest.approx([0.5])


@pytest.mark.parametrize(
    ("axes", "points", "cells", "message"),
    [
        (3, CUBE, {"triangle": [[0, 1, 2], [0, 1, 4], [0, 1, 7]]}, r"cells \[0 1 2\].*two sides"),
        (3, CUBE, {"triangle": [[0, 1, 2], [0, 1, 3]]}, "cells 0 and 1 overlap"),
        (3, CUBE, {"tetra": [[0, 1, 2, 4], [0, 1, 2, 5]]}, "cells 0 and 1 overlap"),
        (3, CUBE, {"tetra": [[0, 1, 2, 3]]}, "cell 0 has no volume"),
        (2, [[0, 0], [1, 0], [1, 0], [0, 1]], {"quad": [range(4)]}, "face of no size"),
        (3, CUBE, {"triangle": [[0, 1, 2]], "line": [[0, 3]]}, r"marker in 'g'.*\[0 3\]"),
        (3, CUBE, {"triangle": [[0, 1, 8]]}, "8 points"),
        (3, CUBE, {"tri": [[0, 1, 2]]}, "no kind of cell"),
        (3, CUBE, [[0, 1, 2]], "dict of arrays"),
        (3, CUBE, {}, "no cells"),
        (2, CUBE, {"triangle": [[0, 1, 2]]}, "have no z"),
        (2, CUBE[:4], {"tetra": [range(4)]}, "no solids"),
        (3, CUBE * 1e30, {"quad": [range(4)]}, "does not fit"),
    ],
)
def test_bad_input_leaves_the_store_unchanged(axes, points, cells, message):
    store, schema = Store(), poly_schema(Float32, axes)
    groups = {"g": {"line": [0]}} if "line" in cells else None
    with pytest.raises(DataError, match=message):
        polymesh.PolyMesh(store, schema, points, cells, groups=groups)
    assert not any(relation in store for relation in schema)


def test_relations_of_two_meshes_are_refused():
    store, ours, theirs = Store(), poly_schema(), poly_schema()
    with pytest.raises(SchemaError):
        polymesh.PolyMesh(store, (*ours[:3], theirs[3]), HOUSE, SOLIDS)
    assert ours[0] not in store
