"""What triangle, tet and hex meshes share. test_tetmesh.py has more on bad input."""

import itertools
from typing import Literal

import numpy as np
import pytest
from support.devices import COMPILED
from support.domains import CUBE, UNIFORM, facts_of, hex_box, rim_of, uniform_schema

from relalg import (
    Array,
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Int32,
    Mat2f,
    Relation,
    Row,
    SchemaError,
    Store,
    Struct,
    domains,
    io,
    row_id,
)
from relalg.domains import hexmesh, tetmesh, trimesh

REAL = {
    "triangle": "20mm-xyz-cube.stl cycloidal.ply hemisphere.off koala.obj spot.obj "
    "mesh_NACA0012_inv.su2",
    "tetra": "beams.msh cuubat.msh cube_cylinder.mesh turtle-volumetric-homogeneous.veg",
    "hexahedron": "matrix_fiber.mesh",
}


@pytest.mark.parametrize(("kind", "name"), [(k, n) for k in REAL for n in REAL[k].split()])
@pytest.mark.devices(*COMPILED)
def test_real_meshes_match_their_facts(meshes, kind, name, device):
    facts, store, (v, e, c) = facts_of(meshes, name), Store(device), uniform_schema(kind)
    mesh = UNIFORM[kind][0].load(store, (v, e, c), meshes / name)
    assert len(mesh.vertices) == facts["vertices"]
    assert len(mesh.edges) == 2 * facts["edges"]
    assert len(store.all(c)) == facts["cells"][kind]
    if kind == "triangle":
        assert len(mesh.boundary) == facts["boundary_facets"]  # in closed loops
        p = store[v.pos][store[c.v]]
        area = np.linalg.norm(np.cross(p[:, 1] - p[:, 0], p[:, 2] - p[:, 0]), axis=1).sum() / 2
        assert area == pytest.approx(facts["area"], rel=1e-6)
    for tag, count in facts.get("cells_per_tag", {}).items():
        is_marker = tag in ("fixed", "boundary", "interface", "airfoil", "farfield")
        assert len(mesh.groups[tag].cells) == (0 if is_marker else count)
        assert len(mesh.groups[tag].vertices) > 0


@pytest.mark.parametrize("self_loops", [False, True])
def test_triangles_match_brute_force(self_loops, device):
    random = np.random.default_rng(0)
    tris = [random.choice(9, 3, replace=False).tolist() for _ in range(30)] + [[0, 9, 10]]
    store, (v, e, c) = Store(device), uniform_schema("triangle", Float32)
    mesh = trimesh.TriMesh(store, (v, e, c), random.random((12, 2)), tris, self_loops=self_loops)
    pairs = {pair for tri in tris for pair in itertools.permutations(tri, 2)}
    pairs |= {(i, i) for i in range(12 * self_loops)}
    assert list(zip(store[e.tail], store[e.head], strict=True)) == sorted(pairs)
    assert set(mesh.boundary.ids()) == set().union(*rim_of(tris))
    assert store[v.pos].dtype == np.float32
    assert not store[v.pos][:, 2].any()
    assert [int(row_id(t)) for t in mesh.vertices[3].tris] == [i for i in range(31) if 3 in tris[i]]
    if self_loops:
        assert (store[e.tail][store[c.e]] == np.array(tris)[:, :, None]).all()
        assert (store[e.head][store[c.e]] == np.array(tris)[:, None, :]).all()


@pytest.mark.parametrize("all_pairs", [False, True])
def test_hexes_match_brute_force(all_pairs, device):
    store, (v, e, c) = Store(device), uniform_schema("hexahedron")
    points, hexes = hex_box(3, 2, 4)
    mesh = hexmesh.HexMesh(store, (v, e, c), points, hexes, all_pairs=all_pairs)
    apart = np.abs(points[:, None] - points)
    joined = apart.max(axis=2) <= 1 if all_pairs else apart.sum(axis=2) == 1
    assert np.array_equal(np.c_[store[e.tail], store[e.head]], np.argwhere(joined))
    on_wall = ((points == 0) | (points == [3, 2, 4])).any(axis=1)
    assert np.array_equal(mesh.boundary.ids(), np.flatnonzero(on_wall))
    if all_pairs:
        assert (store[e.tail][store[c.e]] == hexes[:, :, None]).all()
        assert (store[e.head][store[c.e]] == hexes[:, None, :]).all()


def marked(**groups):
    cells = {"line": np.array([[0, 1], [1, 2]]), "triangle": np.array([[0, 1, 2], [0, 2, 3]])}
    return io.MeshData(points=CUBE[:4], cells=cells, groups=groups)


def test_groups_become_sets_and_survive_data():
    data = marked(a={"line": [1]}, b={"triangle": [1]}, c={"vertex": [3], "line": [0]})
    for _ in range(2):
        mesh = trimesh.load(Store(), uniform_schema("triangle"), data)
        found = {k: ([*g.vertices.ids()], [*g.cells.ids()]) for k, g in mesh.groups.items()}
        assert found == {"a": ([1, 2], []), "b": ([0, 2, 3], [1]), "c": ([0, 1, 3], [])}
        data = mesh.data()


@pytest.mark.parametrize("group", [{"line": [2]}, {"vertex": [-1]}, {"quad": [0]}, {"line": [0.5]}])
def test_a_bad_group_leaves_the_store_unchanged(group):
    store, schema = Store(), uniform_schema("triangle")
    with pytest.raises(DataError, match="group 'wall'"):
        trimesh.load(store, schema, marked(wall=group))
    assert not any(relation in store for relation in schema)


def test_other_cells_are_refused(meshes):
    with pytest.raises(DataError, match=r"square_triquad\.mesh: .*no triangle mesh.*polymesh"):
        trimesh.load(Store(), uniform_schema("triangle"), meshes / "square_triquad.mesh")
    with pytest.raises(DataError, match="no triangle mesh"):
        trimesh.load(Store(), uniform_schema("triangle"), meshes / "beams.msh")


@pytest.mark.devices(*COMPILED)
def test_a_written_mesh_reads_back_with_its_fields(tmp_path, device):
    store, (v, e, c) = Store(device), uniform_schema("tetra")
    mesh = tetmesh.TetMesh(store, (v, e, c), CUBE[:5], [[0, 1, 3, 4], [1, 2, 3, 4]])
    store[v.pos], store[v.heat], store[c.load] = 2 * CUBE[:5], np.arange(5) / 3, [7, 8]
    mesh.write(tmp_path / "out.vtu")
    back = io.read(tmp_path / "out.vtu")
    assert np.array_equal(back.points, 2 * CUBE[:5])
    assert back.cells["tetra"].tolist() == [[0, 1, 3, 4], [1, 2, 3, 4]]
    assert list(back.point_data) == ["heat"]
    assert np.array_equal(back.point_data["heat"], np.arange(5) / 3)
    assert back.cell_data["load"]["tetra"].tolist() == [7, 8]


class Record(Struct):
    x: Float32


class Things(Relation):
    flag: Field["Things", Bool]
    count: Field["Things", Int32]
    stress: Field["Things", Mat2f]
    pair: Field["Things", tuple[Float64, Float64]]
    several: Field["Things", Array[Literal[3], Float32]]
    unlike: Field["Things", tuple[Float64, Int32]]
    record: Field["Things", Record]
    key: Field["Things", "Row[Things] | None"]
    keys: Field["Things", "tuple[Row[Things], Row[Things]]"]
    key_array: Field["Things", "Array[Literal[2], Row[Things]]"]


def test_numeric_fields_leave_out_keys_and_records():
    store = Store()
    store.add(Things, 2)
    found = domains.numeric_fields(store, Things, omit=("flag",))
    assert list(found) == ["count", "stress", "pair", "several"]


@pytest.mark.parametrize("data", [[0, 2], [0, 1, 1]])
def test_add_tables_adds_all_or_nothing(data):
    store = Store()
    with pytest.raises(DataError):
        domains.add_tables(store, {Things: 2}, {Things.count: 1, Things.key: data})
    with pytest.raises(SchemaError, match="none of the tables"):
        domains.add_tables(store, {}, {Things.count: 1})
    assert Things not in store
