"""Ranks' pieces, read back without relalg, make up the file that one process writes."""

import errno
import gc
import os
import xml.etree.ElementTree as ET
from dataclasses import replace

import meshio
import numpy as np
import pytest
from support.domains import grid_schema, halfedge_schema, hex_box, poly_schema, uniform_schema
from support.trusses import on_first, refusal

from relalg import DeviceError, Field, Float64, Store, fields_of, io
from relalg.domains import (
    embedded,
    grid,
    halfedge,
    hexmesh,
    particles,
    polymesh,
    remesh,
    tetmesh,
    trimesh,
)

SHEET = np.array([(x, y, 0) for x in range(4) for y in range(3)], float)
QUADS = np.array([[i, i + 3, i + 4, i + 1] for i in (0, 1, 3, 4, 6, 7)])
TRIS = QUADS[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
MIXED = {"triangle": TRIS[:6], "quad": QUADS[3:], "line": np.array([[0, 1]])}
GROUPS = {"some": {"triangle": [0, 4]}, "wall": {"line": [0], "quad": [2]}, "none": {}}
CAGE = [(0, 0, -1), (9, 0, 0), (0, 9, 0), (0, 0, 9), (9, 9, 9)], [[0, 1, 2, 3], [1, 2, 3, 4]]


def _triangles(store):
    groups = {"some": {"triangle": np.array([0, 7])}, "pin": {"vertex": np.array([4])}}
    data = io.MeshData(points=SHEET, cells={"triangle": TRIS}, groups=groups)
    return trimesh.load(store, uniform_schema("triangle"), data)


def _nonagon(store):
    ring = np.c_[np.cos(np.arange(9) * 0.69), np.sin(np.arange(9) * 0.69)]
    cells = {"polygon9": [range(9)], "triangle": [[1, 0, 9]]}
    return polymesh.PolyMesh(store, poly_schema(axes=2), [*ring, (2, 1)], cells)


def _cloud(store):
    box = grid.Grid(store, schema := grid_schema(2), (4, 4))

    class Dust(particles.Particles2[schema[0]]):
        mass: Field["Dust", Float64]

    return particles.Cloud(store, Dust, box, SHEET[:, :2] + 0.5)


def _skin(store):
    cage = tetmesh.TetMesh(store, schema := uniform_schema("tetra"), *CAGE)

    class Skin(embedded.Vertices["Seams", "Patches", schema[2], Float64]): ...

    class Seams(embedded.Edges[Skin]): ...

    class Patches(embedded.Tris[Skin, Seams]): ...

    surface = embedded.Surface(store, (Skin, Seams, Patches), cage, SHEET, TRIS)
    store[schema[0].pos] = 2 * store[schema[0].pos]
    surface.update()
    return surface


DOMAINS = {
    "triangles": _triangles,
    "tets": lambda s: tetmesh.TetMesh(s, uniform_schema("tetra"), *CAGE, self_loops=True),
    "hexes": lambda s: hexmesh.HexMesh(s, uniform_schema("hexahedron"), *hex_box(2, 2, 1)),
    "halfedge": lambda s: halfedge.HalfEdgeMesh(s, halfedge_schema(), SHEET, MIXED, groups=GROUPS),
    "polymesh": lambda s: polymesh.PolyMesh(s, poly_schema(), SHEET, MIXED, groups=GROUPS),
    "nonagon": _nonagon,
    "grid2": lambda s: grid.Grid(s, grid_schema(2, (True, False)), (5, 3), spacing=0.1),
    "grid3": lambda s: grid.Grid(s, grid_schema(3, True), (2, 3, 2), origin=(1, 2, 3)),
    "particles": _cloud,
    "embedded": _skin,
}


def built(name, comm=None):
    """With a value of its own on each row of each field that the schema adds."""
    store = Store("python", comm=comm)
    domain = DOMAINS[name](store)
    for number, relation in enumerate(getattr(domain, "_schema", None) or [domain._relation]):
        for attribute, field in fields_of(relation).items():
            if attribute in ("heat", "load", "gap", "spread", "turns", "q", "mass"):
                values = store[field]
                store[field] = 100 * number + np.arange(values.size).reshape(values.shape)
    return domain


def cells_in(path):
    """Each cell as its kind, its data, and its corners' places and data."""
    if 'NumberOfPoints="0"' in path.read_text():
        return []
    mesh, found = meshio.read(path), []
    for number, block in enumerate(mesh.cells):
        for i, corners in enumerate(block.data):
            data = {name: x[number][i].tolist() for name, x in mesh.cell_data.items()}
            data |= {f"point {name}": x[corners].tolist() for name, x in mesh.point_data.items()}
            found.append(repr((block.type, mesh.points[corners].tolist(), sorted(data.items()))))
    return sorted(found)


def cells_in_pieces(index):
    def arrays(root, prefix):
        return [
            [(x.get("Name"), x.get("type"), x.get("NumberOfComponents")) for x in section]
            for name in ("Points", "PointData", "CellData")
            for section in root.iter(prefix + name)
        ]

    root = ET.parse(index).getroot()
    paths = [index.with_name(piece.get("Source")) for piece in root.iter("Piece")]
    for path in paths:
        assert arrays(ET.parse(path).getroot(), "") == arrays(root, "P")
    return sorted(cell for path in paths for cell in cells_in(path))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", DOMAINS)
def test_every_domain_writes_what_it_does_in_one_process(comm, tmp_path, name):
    domain, alone = built(name, comm), built(name)
    on_first(comm, alone.write, tmp_path / "alone.vtu")
    domain.write(tmp_path / "whole.vtu")
    assert (tmp_path / "whole.vtu").read_bytes() == (tmp_path / "alone.vtu").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Store, "__getitem__")  # which would gather a field
        domain.write(tmp_path / "a & b.pvtu")
    assert len(list(tmp_path.glob("a & b.piece?.vtu"))) == comm.size
    assert cells_in_pieces(tmp_path / "a & b.pvtu") == cells_in(tmp_path / "alone.vtu")
    for attribute in dir(alone):
        if hasattr(rows := getattr(alone, attribute), "ids"):
            assert np.array_equal(getattr(domain, attribute).ids(), rows.ids())


@pytest.mark.parametrize("name", DOMAINS)
def test_one_process_writes_one_piece(tmp_path, name):
    domain = built(name)
    domain.write(tmp_path / "whole.vtu")
    domain.write(tmp_path / "mesh.PVTU")
    assert cells_in_pieces(tmp_path / "mesh.PVTU") == cells_in(tmp_path / "whole.vtu")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [name for name in DOMAINS if name != "nonagon"])
def test_a_domain_keeps_no_array(comm, name):
    pending = [x for key, x in vars(built(name, comm)).items() if key != "_store"]
    for thing in pending:
        assert not isinstance(thing, np.ndarray)
        pending += gc.get_referents(thing) if isinstance(thing, dict | list | tuple) else []


def star(comm, count=1, **more):
    return io.MeshData(points=np.full((count, 3), comm.rank), cells={}, comm=comm, **more)


@pytest.mark.ranks(3)
def test_pieces_get_the_same_arrays(comm, tmp_path):
    data = [{"a": np.int8([1]), "b": [[2, 3]]}, {"a": [0.5]}, {"b": []}][comm.rank]
    io.write(tmp_path / "x.pvtu", star(comm, int(comm.rank < 2), point_data=data))
    assert len(cells_in_pieces(tmp_path / "x.pvtu")) == 2
    first, second = (meshio.read(tmp_path / f"x.piece{i}.vtu").point_data for i in (0, 1))
    assert repr([x.tolist() for x in first.values()]) == "[[1.0], [[2.0, 3.0]]]"
    assert repr([x.tolist() for x in second.values()]) == "[[0.5], [[nan, nan]]]"


@pytest.mark.ranks(2)
def test_one_ranks_fault_is_raised_on_all_and_replaces_nothing(comm, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path, piece = tmp_path / "x.pvtu", star(comm, 2)
    io.write(path, star(comm))
    earlier = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for words, *arguments in [
        ("not finite", path, replace(piece, points=[[0, 0, np.nan if comm.rank else 0]])),
        ("differs in shape", path, replace(piece, point_data={"a": np.ones((2, 2 + comm.rank))})),
        ("XML cannot", path, replace(piece, point_data={"\1": [1, 2]})),
        ("only one rank's piece", tmp_path / "x.vtu", piece),
        ("must give the same", tmp_path / f"{comm.rank}.pvtu", piece),
        ("cannot be written", tmp_path / "none" / "x.pvtu", piece),
    ]:
        assert words in refusal(comm, io.write, *arguments)
    with pytest.MonkeyPatch.context() as patch:
        if comm.rank:
            patch.setattr(os, "fsync", full)
        assert "No space" in refusal(comm, io.write, path, piece)
    domain = built("hexes", comm)
    assert "cannot be written to .stl" in refusal(comm, domain.write, tmp_path / "x.stl")
    assert "cannot be written" in refusal(comm, domain.write, tmp_path / "none" / "x.vtu")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == earlier


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "table", "key"), [("halfedge", 1, "next"), ("polymesh", 3, "v")])
def test_a_broken_cell_on_one_rank_is_refused_on_all(comm, tmp_path, name, table, key):
    texts = set()
    for domain in (built(name, comm), built(name)):
        field = getattr(domain._schema[table], key)
        domain._store.load_part(field, [29 if key == "next" else 8], 0)
        texts |= {refusal(comm, domain.write, tmp_path / x) for x in ("x.pvtu", "x.vtu")}
    assert len(texts) == 1
    assert "8 is no longer a quad" in texts.pop()


@pytest.mark.ranks(2)
def test_a_series_of_pieces(comm, tmp_path):
    domain, series = built("grid2", comm), io.TimeSeries(tmp_path / "run.pvd")
    on_first(comm, built("grid2").write, tmp_path / "alone.vtu")
    series.write(0, domain.piece())
    assert "must give the same" in refusal(comm, series.write, 1 + comm.rank, domain.piece())
    assert "not later" in refusal(comm, series.write, comm.rank, domain.piece())
    series.write(0.5, domain.piece())
    frames = ET.parse(tmp_path / "run.pvd").iter("DataSet")
    files = {frame.get("timestep"): frame.get("file") for frame in frames}
    assert files == {"0.0": "run_000000.pvtu", "0.5": "run_000001.pvtu"}
    assert cells_in_pieces(tmp_path / files["0.5"]) == cells_in(tmp_path / "alone.vtu")


@pytest.mark.ranks(2)
def test_a_domain_with_a_view_leaves_the_store_empty(comm):
    class V(remesh.Vertices["E", "T"]): ...

    class E(remesh.Edges[V]): ...

    class T(remesh.Tris[V]): ...

    store = Store("python", comm=comm)
    refusal(comm, remesh.EditableMesh, store, (V, E, T), SHEET, TRIS, kind=DeviceError)
    assert V not in store
