"""Groups that merge several dimensions, and the faces of triangle, tet and hex meshes."""

import itertools

import numpy as np
import pytest
from support.domains import CUBE, UNIFORM, halfedge_schema, poly_schema, uniform_schema
from support.faces import box, check_faces, with_faces

from relalg import DataError, Float32, Float64, SchemaError, Store
from relalg.domains import halfedge, polymesh, remesh, tetmesh, trimesh

SQUARE = """MeshVersionFormatted 2 Dimension 2
Vertices 4  0 0 0  1 0 0  1 1 0  0 1 0
Edges 2  1 2 1  2 3 2
Triangles 2  1 2 3 1  1 3 4 1
End
"""


def remesh_schema():
    class V(remesh.Vertices["E", "T"]): ...

    class E(remesh.Edges[V]): ...

    class T(remesh.Tris[V]): ...

    return V, E, T


@pytest.mark.parametrize(
    ("module", "schema"),
    [
        (trimesh, lambda: uniform_schema("triangle")),
        (polymesh, poly_schema),
        (halfedge, halfedge_schema),
        (remesh, remesh_schema),
    ],
)
def test_only_the_vertices_of_a_merged_group_warn(tmp_path, module, schema):
    (path := tmp_path / "square.mesh").write_text(SQUARE)
    for _ in range(1 if module is remesh else 2):  # which writes no groups
        mesh = module.load(Store(), schema(), path)
        merged = mesh.groups["1"]
        assert mesh.groups["1:curve"].vertices.ids().tolist() == [0, 1]
        assert mesh.groups["2"].vertices.ids().tolist() == [1, 2]
        assert len(merged.cells) == len(mesh.groups["1:surface"].cells) == 2
        assert "vertices=<4 rows" in repr(merged)
        assert merged in {merged} - {mesh.groups["2"]}
        with pytest.warns(UserWarning, match=r"'1' merges.*\['1:curve'\].*\['1:surface'\]") as said:
            assert len(merged.vertices) == 4
        assert said[0].filename == __file__
        mesh.write(tmp_path / "square.pvtu")
        mesh.write(path := tmp_path / "square.vtu")


@pytest.mark.parametrize("kind", UNIFORM)
def test_faces_of_a_box(kind, device):
    check_faces(Store(device), kind)


def test_the_sides_of_a_tilted_triangle_point_outward_in_its_plane():
    store, schema = Store(), with_faces("triangle")
    trimesh.TriMesh(store, schema, np.eye(3), [[0, 1, 2]])
    away = store[schema[3].center] - 1 / 3
    assert np.allclose(store[schema[3].normal], away / np.linalg.norm(away, axis=1)[:, None])
    assert np.allclose(store[schema[3].area], 2**0.5)


def test_faces_of_a_real_mesh_are_those_of_a_polymesh(meshes):
    store, ours, theirs = Store(), with_faces("tetra"), poly_schema()
    tets = tetmesh.load(store, ours, meshes / "cuubat.msh")
    polyhedra = polymesh.load(store, theirs, meshes / "cuubat.msh")
    assert any(len(group.faces) for group in tets.groups.values())
    for (name, group), field in itertools.product(tets.groups.items(), ["normal", "area"]):
        found = store[getattr(ours[3], field)][group.faces.ids()]
        wanted = store[getattr(theirs[2], field)][polyhedra.groups[name].faces.ids()]
        assert found == pytest.approx(wanted, abs=1e-12)


def test_a_schema_without_faces_adds_no_table(tmp_path):
    store, schema = Store(), uniform_schema("tetra")
    mesh = tetmesh.load(store, schema, box("tetra"))
    store.save(tmp_path / "mesh.checkpoint")
    Store().load(tmp_path / "mesh.checkpoint", *schema)
    assert not hasattr(mesh.groups["end"], "faces")
    assert not {"faces", "boundary_faces"} & {*dir(mesh), *dir(mesh.groups["end"])}
    with pytest.raises(SchemaError, match="Faces, and give that class as the fourth"):
        _ = mesh.boundary_faces


def test_faces_go_through_a_checkpoint(tmp_path):
    store, resumed, schema = Store(), Store(), with_faces("tetra")
    tetmesh.load(store, schema, box("tetra"))
    store.save(tmp_path / "mesh.checkpoint")
    resumed.load(tmp_path / "mesh.checkpoint", *schema)
    assert np.array_equal(resumed[schema[3].normal], store[schema[3].normal])


@pytest.mark.parametrize(
    ("real", "tet", "marker", "error", "message"),
    [
        (Float64, [0, 1, 3, 4], [0, 1, 5], DataError, r"marker in 'wall'.*\[0 1 5\]"),
        (Float64, [0, 1, 2, 3], [0, 1, 2], DataError, "cell 0 has no volume"),
        (Float32, [0, 1, 3, 4], [0, 1, 3], SchemaError, "one precision"),
    ],
)
def test_bad_faces_leave_the_store_unchanged(real, tet, marker, error, message):
    store, schema = Store(), with_faces("tetra", real)
    cells, groups = {"tetra": [tet], "triangle": [marker]}, {"wall": {"triangle": [0]}}
    with pytest.raises(error, match=message):
        tetmesh.TetMesh(store, schema, CUBE, cells, groups=groups)
    assert not any(relation in store for relation in schema)
    tetmesh.TetMesh(store, schema[:3], CUBE, cells, groups=groups)
