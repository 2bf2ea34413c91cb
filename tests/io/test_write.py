"""Writing meshes and time series. meshio is the second opinion on what the files hold."""

import dataclasses
import os
import xml.etree.ElementTree as ET

import meshio
import numpy as np
import pytest

from relalg import io
from relalg.staging.errors import DataError

RNG = np.random.default_rng(0)
CORNERS = {"line": 2, "triangle": 3, "quad": 4, "polygon5": 5, "polygon7": 7, "tetra": 4}
CORNERS |= {"pyramid": 5, "wedge": 6, "hexahedron": 8}
CELLS = {
    kind: np.array([RNG.permutation(9)[:corners] for _ in range(3)])
    for kind, corners in CORNERS.items()
}
ODD_NAME = 'a <b> & "c"\n\N{GREEK SMALL LETTER RHO}'
MESH = io.MeshData(
    points=RNG.random((9, 3)),
    cells=CELLS,
    groups={ODD_NAME: {"vertex": np.array([1, 8]), "quad": np.array([0, 2])}, "empty": {}},
    point_data={ODD_NAME: RNG.random((9, 3)).astype(np.float32), "id": np.arange(9) + 2**60},
    cell_data={"mass": {kind: RNG.random(3) for kind in CELLS}},
)


def only(*kinds):
    return io.MeshData(points=MESH.points, cells={kind: CELLS[kind] for kind in kinds})


def test_vtu_keeps_everything(tmp_path):
    io.write(tmp_path / "m.VTU", MESH)
    back = io.read(tmp_path / "m.VTU")
    np.testing.assert_equal(vars(back), vars(MESH))
    assert back.point_data[ODD_NAME].dtype == np.float32
    assert [path.name for path in tmp_path.iterdir()] == ["m.VTU"]


def test_meshio_finds_the_same_in_a_vtu_file(tmp_path):
    mesh = dataclasses.replace(
        only("triangle", "tetra"),
        points=MESH.points[:, :2],
        point_data={"stress": np.arange(81.0).reshape(9, 3, 3), "fixed": np.arange(9) > 4},
        cell_data={"part": {"tetra": np.array([1, 2, 3])}},
        groups={"wall": {"triangle": np.array([1])}},
    )
    io.write(tmp_path / "m.vtu", mesh)
    found = meshio.read(tmp_path / "m.vtu")
    np.testing.assert_equal(found.points, np.c_[mesh.points, np.zeros(9)])
    np.testing.assert_equal(found.cells_dict, mesh.cells)
    np.testing.assert_equal(
        found.point_data, {"stress": np.arange(81).reshape(9, 9), "fixed": [0] * 5 + [1] * 4}
    )
    np.testing.assert_equal(
        found.cell_data, {"part": [[np.nan] * 3, [1, 2, 3]], "group:wall": [[0, 1, 0], [0, 0, 0]]}
    )


def test_bare_points_get_cells_that_paraview_draws(tmp_path):
    mesh = dataclasses.replace(only(), point_data=MESH.point_data)
    io.write(tmp_path / "m.vtu", mesh)
    assert len(meshio.read(tmp_path / "m.vtu").cells_dict["vertex"]) == 9
    np.testing.assert_equal(vars(io.read(tmp_path / "m.vtu")), vars(mesh))


@pytest.mark.parametrize(
    ("suffix", "kinds"),
    [
        (".obj", ["triangle", "quad", "polygon5", "polygon7"]),
        (".ply", ["triangle", "quad", "polygon5", "polygon7"]),
        (".ply", []),
        (".off", ["triangle"]),
        (".mesh", [kind for kind in CELLS if not kind.startswith("polygon")]),
        (".vtk", list(CELLS)),
    ],
)
def test_other_formats_keep_points_and_cells(tmp_path, suffix, kinds):
    io.write(tmp_path / f"m{suffix}", only(*kinds))
    back = io.read(tmp_path / f"m{suffix}")
    np.testing.assert_equal((back.points, back.cells), (MESH.points, only(*kinds).cells))


CORNER = np.array([[0, 0, 0], [0.1, 0, 0], [0, 1, 0], [0, 0, 1e-20]])
CORNER_ROWS = "0.0 0.0 0.0\n0.1 0.0 0.0\n0.0 1.0 0.0\n0.0 0.0 1e-20\n"
SHELL = [[0, 2, 1], [0, 1, 3], [1, 2, 3], [0, 3, 2]]
SHELL_ROWS = "3 0 2 1\n3 0 1 3\n3 1 2 3\n3 0 3 2\n"
VTK = "# vtk DataFile Version 4.2\nWritten by relalg\nASCII\nDATASET {}\nPOINTS 4 double\n"


@pytest.mark.parametrize(
    ("name", "cells", "text"),
    [
        ("m.off", {"triangle": SHELL}, f"OFF\n4 4 0\n{CORNER_ROWS}{SHELL_ROWS}"),
        (
            "m.vtk",
            {"triangle": SHELL},
            VTK.format("POLYDATA") + f"{CORNER_ROWS}POLYGONS 4 16\n{SHELL_ROWS}",
        ),
        (
            "m.vtk",
            {"triangle": SHELL[:1]},
            VTK.format("UNSTRUCTURED_GRID") + f"{CORNER_ROWS}CELLS 1 4\n3 0 2 1\nCELL_TYPES 1\n5\n",
        ),
        (
            "m.vtk",
            {"tetra": [[0, 1, 2, 3]]},
            VTK.format("UNSTRUCTURED_GRID")
            + f"{CORNER_ROWS}CELLS 1 5\n4 0 1 2 3\nCELL_TYPES 1\n10\n",
        ),
    ],
    ids=["off", "closed surface", "open surface", "solid"],
)
def test_the_layout_that_gmsh_and_tetgen_read(tmp_path, name, cells, text):
    """They want no comment before OFF's counts and no OFFSETS. TetGen wants a point on each line,
    and POLYGONS."""
    io.write(tmp_path / name, io.MeshData(points=CORNER, cells=cells))
    assert (tmp_path / name).read_bytes() == text.encode()
    np.testing.assert_equal(io.read(tmp_path / name).cells, cells)


def test_stl_keeps_the_triangles(tmp_path):
    cells = np.array([[0, 1, 2], [2, 1, 5], [3, 3, 4]])  # the last has no normal
    io.write(tmp_path / "m.stl", io.MeshData(points=MESH.points, cells={"triangle": cells}))
    back = io.read(tmp_path / "m.stl")
    np.testing.assert_equal(back.points[back.cells["triangle"]], MESH.points[cells])


@pytest.mark.parametrize(
    ("suffix", "writer", "options"),
    [
        (".msh", meshio.gmsh, {"fmt_version": version, "binary": binary})
        for version in ("2.2", "4.1")
        for binary in (False, True)
    ]
    + [
        (".vtk", meshio.vtk, {"fmt_version": version, "binary": binary})
        for version in ("4.2", "5.1")
        for binary in (False, True)
    ]
    + [(".vtu", meshio.vtu, {"compression": way}) for way in (None, "zlib", "lzma")],
)
def test_files_from_meshio(tmp_path, suffix, writer, options):
    # It writes Gmsh's text data as "np.float64(...)".
    has_data = suffix != ".msh" or options["binary"]
    point_data = {"velocity": RNG.random((9, 3))} if has_data else {}
    mass = {"mass": RNG.random(3)} if has_data else {}
    cell_data = {name: [values] for name, values in mass.items()}
    given = meshio.Mesh(MESH.points, {"tetra": CELLS["tetra"]}, dict(point_data), cell_data)
    writer.write(str(tmp_path / f"m{suffix}"), given, **options)
    found = io.read(tmp_path / f"m{suffix}")
    np.testing.assert_equal(
        (found.points, found.cells, found.point_data, found.cell_data),
        (MESH.points, only("tetra").cells, point_data, {n: {"tetra": v} for n, v in mass.items()}),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": np.zeros((9, 4))}, r"shape \(9, 4\)"),
        ({"points": np.full((9, 3), np.nan)}, "point 0 is not finite"),
        ({"points": np.zeros((0, 3))}, "no points"),
        ({"cells": {"tet": [[0, 1, 2, 3]]}}, "'tet' is not a known kind"),
        ({"cells": {"quad": [[0, 1, 2]]}}, r"not \(n, 4\)"),
        ({"cells": {"line": [[0, 9]]}}, "the index 9"),
        ({"cells": {"line": [[0, -1]]}}, "the index -1"),
        ({"cells": {"line": [[0, 1.5]]}}, "integer indices"),
        ({"cells": {"line": [[0, 1], [2]]}}, "differ in length"),
        ({"groups": {"g": {"quad": [3]}}}, "the index 3"),
        ({"groups": {"g": {"quad": [True, False, True]}}}, "integer indices"),
        ({"point_data": {"p": np.zeros(8)}}, "'p' has shape .* needs 9 rows"),
        ({"point_data": {"p": np.zeros(9, complex)}}, "real numbers"),
        ({"point_data": {"p\0": np.zeros(9)}}, "XML cannot"),
        ({"point_data": {"group:p": np.zeros(9)}}, "marks a group"),
        ({"cell_data": {"c": np.zeros(3)}}, "must be a dict"),
        ({"cell_data": {"c": {"line": np.zeros(3), "quad": np.zeros((3, 2))}}}, "differs in shape"),
    ],
)
def test_a_bad_mesh_leaves_the_earlier_file(tmp_path, change, message):
    (tmp_path / "m.vtu").write_text("earlier")
    with pytest.raises(DataError, match=f"m.vtu: .*{message}"):
        io.write(tmp_path / "m.vtu", dataclasses.replace(MESH, **change))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.vtu": "earlier"}


@pytest.mark.parametrize(
    ("name", "mesh", "message"),
    [
        ("m.xyz", MESH, "the suffix '.xyz'"),
        ("m.obj", only("tetra"), "tetra cells cannot be written to .obj"),
        ("m.stl", only(), "no cells"),
        ("no/m.vtu", MESH, "cannot be written"),
        ("m.vtu", MESH.points, "Give a MeshData"),
    ],
)
def test_what_cannot_be_written(tmp_path, name, mesh, message):
    with pytest.raises(DataError, match=message):
        io.write(tmp_path / name, mesh)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "No space left"), DataError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch, fault, raised):
    def fail(descriptor):
        raise fault

    (tmp_path / "m.vtu").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        io.write(tmp_path / "m.vtu", MESH)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.vtu": "earlier"}


def test_a_link_and_a_file_mode_survive(tmp_path):
    (tmp_path / "real.vtu").touch(0o600)
    (tmp_path / "link.vtu").symlink_to("real.vtu")
    io.write(tmp_path / "link.vtu", MESH)
    assert (tmp_path / "link.vtu").is_symlink()
    assert (tmp_path / "real.vtu").stat().st_mode & 0o777 == 0o600
    assert len(io.read(tmp_path / "real.vtu").points) == 9


def frames(path):
    return {
        float(frame.get("timestep")): io.read(path.parent / frame.get("file")).points[0, 0]
        for frame in ET.parse(path).iter("DataSet")
    }


def frame_at(x):
    return dataclasses.replace(only("triangle"), points=np.full((9, 3), x))


def test_a_series_is_whole_after_each_frame(tmp_path):
    path = tmp_path / "r&d.pvd"
    series = io.TimeSeries(path)
    series.write(0, frame_at(5))
    assert frames(path) == {0: 5}
    for time in (0, -1, np.nan, "soon", None):
        with pytest.raises(DataError, match="the time"):
            series.write(time, frame_at(6))
    with pytest.raises(DataError, match="not finite"):
        series.write(1, frame_at(np.inf))
    series.write(np.float64(1 / 3), frame_at(7))
    assert frames(path) == {0: 5, 1 / 3: 7}
    io.TimeSeries(path).write(2, frame_at(8))
    assert frames(path) == {2: 8}


@pytest.mark.parametrize(("name", "message"), [("m.vtu", r"\.pvd"), ("no/m.pvd", "folder")])
def test_a_series_checks_its_path_before_the_run(tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        io.TimeSeries(tmp_path / name)
