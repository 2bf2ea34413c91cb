"""Abaqus, Nastran, Exodus, XDMF and binary Medit."""

import random
import struct
import sys

import meshio
import netCDF4
import numpy as np
import pytest

from relalg import DataError, io

POINTS = [[0, 0, 0], [1.5, 0, 0], [0, 2, 0], [0, 0, 0.003], [1, 1, 1]]
TETS = [[0, 1, 2, 3], [1, 2, 3, 4]]
CUBE = np.array([[x, y, z] for z in (0.0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))])
NODES = "*NODE\n10, 0, 0, 0\n20, 1.5, 0, 0\n30, 0, 2, 0\n40, 0, 0, 3e-3\n50, 1, 1, 1\n"
ELEMENTS = "*ELEMENT, TYPE=C3D4\n7, 10, 20, 30, 40\n9, 20, 30, 40, 50\n"
GRIDS = "GRID,10,,0.,0.,0.\nGRID,20,,1.5,0.,0.\nGRID,30,,0.,2.,0.\n"
GRIDS += "GRID,40,,0.,0.,3.-3\nGRID,50,,1.,1.,1.\n"
BULK = f"BEGIN BULK\n{GRIDS}CTETRA,7,1,10,20,30,40\nCTETRA,9,2,20,30,40,50\nENDDATA\n"
LISTED = " ".join(map(str, np.ravel(POINTS)))
GEOMETRY = f'<Geometry><DataItem Dimensions="15">{LISTED}</DataItem></Geometry>'
TOPOLOGY = (
    '<Topology Type="tetrahedron"><DataItem Dimensions="2 4">0 1 2 3 1 2 3 4</DataItem></Topology>'
)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return io.read(tmp_path / name)

    return read


def groups(mesh):
    return {name: {k: x.tolist() for k, x in parts.items()} for name, parts in mesh.groups.items()}


def assert_is_the_solid(mesh, **more):
    np.testing.assert_equal((mesh.points, mesh.cells), (POINTS, {"tetra": TETS, **more}))


def xdmf(*grids):
    return f'<Xdmf Version="3.0"><Domain>{"".join(grids)}</Domain></Xdmf>'


def attribute(name, centre, values):
    item = f'<DataItem DataType="Int" Dimensions="{len(values.split())} 1">{values}</DataItem>'
    return f'<Attribute Name="{name}" Center="{centre}">{item}</Attribute>'


def meshb(sections=(), order="<"):
    vertices = b"".join(struct.pack(order + "3di", *point, 0) for point in POINTS)
    data = struct.pack(order + "2i", 1, 2)
    for code, count, body in [
        (3, 3, b""),
        (4, 5, vertices),
        *sections,
        (8, 2, struct.pack(order + "10i", 1, 2, 3, 4, 1, 2, 3, 4, 5, 2)),
    ]:
        data += struct.pack(order + "3i", code, len(data) + 12 + len(body), count) + body
    return data + struct.pack(order + "2i", 54, 0)


def exodus(path, points, blocks, arrays=(), form="NETCDF3_64BIT_OFFSET"):
    arrays = {
        f"coord{x}": column for x, column in zip("xyz", np.array(points, float).T, strict=False)
    } | dict(arrays)
    arrays |= {f"connect{n}": np.add(cells, 1) for n, (_, cells) in enumerate(blocks, 1)}
    with netCDF4.Dataset(path, "w", format=form) as file:
        for name, given in arrays.items():
            values = np.asarray(given)
            if values.dtype.kind == "U":
                values = values.astype("S33").view("S1").reshape(-1, 33)
            sizes = [
                file.createDimension(f"{name}_{n}", size) for n, size in enumerate(values.shape)
            ]
            file.createVariable(name, "i4" if values.dtype.kind == "i" else values.dtype, sizes)[
                :
            ] = values
        for n, (written, _) in enumerate(blocks, 1):
            file[f"connect{n}"].elem_type = written
    return path


@pytest.mark.parametrize("suffix", [".inp", ".bdf", ".exo", ".xdmf", ".meshb"])
def test_files_from_meshio(tmp_path, suffix):
    cells = {"line": [[0, 6]], "triangle": [[0, 1, 2]], "quad": [[3, 2, 1, 0]]}
    cells |= {"tetra": [[0, 1, 3, 4]], "wedge": [[0, 1, 3, 4, 5, 7]], "hexahedron": [range(8)]}
    cells = {kind: np.array(rows) for kind, rows in cells.items()}
    if suffix == ".inp":  # it writes the type of a quadratic beam
        del cells["line"]
    meshio.write(tmp_path / f"m{suffix}", meshio.Mesh(CUBE, cells))
    mesh = io.read(tmp_path / f"m{suffix}")
    np.testing.assert_equal((mesh.points, mesh.cells), (CUBE, cells))


def test_abaqus_sections_sets_and_includes(read, tmp_path):
    (tmp_path / "more nodes.txt").write_text("40, , , 3.D-3\n50, 1, 1, 1, 0, 0, 1\n")
    (tmp_path / "tip.inp").write_text("*Element, type=dc3d4,\n elset=Tip\n9, 20, 30,\n40, 50")
    mesh = read(
        "m.inp",
        "*Heading\nA part, 2\n*Node, nset=Base\n10, 0, 0, 0,\n** 1\n20, 1.5\n\n30, 0, 2\n"
        "*NODE, INPUT=more nodes.txt\n*ELEMENT, TYPE=C3D4H\n7, 10, 20, 30, 40\n"
        "*INCLUDE, INPUT=tip.inp\n*ELEMENT, TYPE=MASS\n8, 50\n*NSET, NSET=odd, GENERATE\n"
        "10, 30, 20\n"
        '45, 60\n*ELSET, ELSET="both ends"\n7, 8, TIP,\n*NSET, NSET=BASE\n50\n*ELSET, ELSET=none\n'
        "*NSET, NSET=of tip, ELSET=tip\n*STEP\n*NODE PRINT, NSET=Base\nU\n*END STEP\n",
    )
    assert_is_the_solid(mesh)
    assert groups(mesh) == {
        "Base": {"vertex": [0, 1, 2, 4]},
        "odd": {"vertex": [0, 2, 4]},
        "of tip": {"vertex": [1, 2, 3, 4]},
        "Tip": {"tetra": [1]},
        "both ends": {"tetra": [0, 1]},
        "none": {},
    }


def test_abaqus_instances_are_placed_and_keep_their_own_sets(read):
    mesh = read(
        "m.inp",
        f"*Part, name=P\n{NODES}{ELEMENTS}*Elset, elset=Set-1\n9\n*End Part\n*Assembly, name=A\n"
        "*Instance, name=a, part=P\n*End Instance\n*Instance, name=b, part=p\n10, 0, 0\n"
        "10, 0, 0, 10, 0, 5, 90\n*End Instance\n*Node\n10, 7, 7, 7\n"
        "*Nset, nset=Set-1, instance=b\n10,\n*Elset, elset=Set-1, instance=b\n7,\n"
        "*Nset, nset=ends\n10, a.50\n*Elset, elset=tips\na.Set-1, b.Set-1\n*End Assembly\n",
    )
    turned = [[10 - y, x, z] for x, y, z in POINTS]
    np.testing.assert_allclose(mesh.points, [*POINTS, *turned, [7, 7, 7]], atol=1e-14)
    assert mesh.cells["tetra"].tolist() == TETS + np.add(TETS, 5).tolist()
    assert groups(mesh) == {
        "a.Set-1": {"tetra": [1]},
        "b.Set-1": {"tetra": [3]},
        "tips": {"tetra": [1, 3]},
        "ends": {"vertex": [4, 10]},
        "Set-1": {"tetra": [2], "vertex": [5]},
        "Set-1:point": {"vertex": [5]},
        "Set-1:volume": {"tetra": [2]},
    }


def test_a_plane_abaqus_mesh_and_its_edges(read):
    text = "*NODE\n1, 0, 0\n2, 1, 0\n3, 1, 1\n4, 0, 1\n*ELEMENT, TYPE=CPE4R\n1, 1, 2, 3, 4\n"
    mesh = read("m.inp", text + "*SURFACE, NAME=top\n1, S3\n")
    np.testing.assert_equal(mesh.points, CUBE[:4, :2])
    np.testing.assert_equal(mesh.cells, {"quad": [[0, 1, 2, 3]], "line": [[2, 3]]})
    assert groups(mesh) == {"top": {"line": [0]}}


# The corners of a cube that make each solid, and each side's outward normal in the manuals' order.
X, Y, Z = np.eye(3)
SOLIDS = {
    "C3D4": ([0, 1, 3, 4], [-Z, -Y, X + Y + Z, -X]),
    "C3D6": ([0, 1, 3, 4, 5, 7], [-Z, Z, -Y, X + Y, -X]),
    "C3D8": (list(range(8)), [-Z, Z, -Y, X, Y, -X]),
    "TETRA4": ([0, 1, 3, 4], [-Y, X + Y + Z, -X, -Z]),
    "PYRAMID5": ([0, 1, 2, 3, 4], [-Y, X + Z, Y + Z, -X, -Z]),
    "WEDGE6": ([0, 1, 3, 4, 5, 7], [-Y, X + Y, -X, -Z, Z]),
    "HEX": (list(range(8)), [-Y, X, Y, -X, -Z, Z]),
}


@pytest.mark.parametrize("written", SOLIDS)
def test_a_side_becomes_a_cell_that_faces_outward(read, tmp_path, written):
    corners, normals = SOLIDS[written]
    sides = range(1, len(normals) + 1)
    if written.startswith("C3D"):
        text = "*NODE\n" + "".join(f"{n}, {x}, {y}, {z}\n" for n, (x, y, z) in enumerate(CUBE, 1))
        text += f"*ELEMENT, TYPE={written}, ELSET=e\n1, {str([n + 1 for n in corners])[1:-1]}\n"
        mesh = read(
            "m.inp", text + "".join(f"*SURFACE, NAME=sideset {n}\ne, S{n}\n" for n in sides)
        )
    else:
        arrays = {f"elem_ss{n}": [1] for n in sides} | {f"side_ss{n}": [n] for n in sides}
        mesh = io.read(exodus(tmp_path / "m.e", CUBE, [(written, [corners])], arrays))
    for n, normal in zip(sides, normals, strict=True):
        ((kind, (row,)),) = mesh.groups[f"sideset {n}"].items()
        a, b, c = mesh.points[mesh.cells[kind][row, :3]]
        np.testing.assert_equal(np.cross(b - a, c - a), normal)


def test_nastran_in_each_layout(read, tmp_path):
    def columns(width, name, *fields):
        return f"{name:8}" + "".join(f"{field:>{width}}" for field in fields) + "\n"

    (tmp_path / "tip.dat").write_text("ctetra,9,2,20,30,40,50\n")
    mesh = read(
        "m.nas",
        "SOL 101\nCEND\nbegin bulk\n$ nodes\nGRID\t10\nGRID,20,0,.15+1,,  $ on the axis\n"
        + columns(8, "GRID", 30, "", "0.", "2.D0", "0.") * 2
        + columns(16, "GRID*", 40, "", "0.", "0.")
        + columns(16, "*", "3.-3")
        + "GRID*,50,,1.,1.,+A\n*A,1.\n"
        + columns(16, "CTETRA*", 7, 1, 10, 20)
        + columns(16, "*", 30, 40)
        + columns(8, "CTRIA3", 3, 1, 10, 30, 20, "45.", "0.1")
        + columns(8, "", "", "", "1.", "1.", "1.")
        + "CONROD,4,10,50,1\nCELAS1,5,1,10,1,20,1\nINCLUDE 'tip.dat'\nPSOLID,1,1\nENDDATA",
    )
    assert_is_the_solid(mesh, triangle=[[0, 2, 1]], line=[[0, 4]])
    assert groups(mesh) == {
        "1": {"tetra": [0], "triangle": [0]},
        "1:surface": {"triangle": [0]},
        "1:volume": {"tetra": [0]},
        "2": {"tetra": [1]},
    }


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF4"])
def test_exodus_sets_and_the_last_step(tmp_path, form):
    arrays = {"eb_prop1": [10, 20], "eb_names": ["steel", ""], "ns_prop1": [4, 6]}
    arrays |= {"node_ns1": [5, 1], "node_ns2": [2], "ss_names": ["base"]}
    arrays |= {"elem_ss1": [1], "side_ss1": [4], "name_nod_var": ["heat"]}
    arrays |= {"vals_nod_var1": [np.zeros(5), np.arange(5.0)], "name_elem_var": ["wear"]}
    arrays |= {"vals_elem_var1eb2": [[0.0], [0.5]]}
    blocks = [("TETRA4", TETS[:1]), ("tet", TETS[1:])]
    mesh = io.read(exodus(tmp_path / "m.exo", POINTS, blocks, arrays, form))
    assert_is_the_solid(mesh, triangle=[[0, 2, 1]])
    assert groups(mesh) == {
        "steel": {"tetra": [0]},
        "block 20": {"tetra": [1]},
        "nodeset 4": {"vertex": [0, 4]},
        "nodeset 6": {"vertex": [1]},
        "base": {"triangle": [0]},
    }
    np.testing.assert_equal(mesh.point_data, {"heat": np.arange(5)})
    np.testing.assert_equal(mesh.cell_data["wear"], {"tetra": [np.nan, 0.5], "triangle": [np.nan]})


@pytest.mark.parametrize(
    ("points", "written", "side", "expected"),
    [
        (CUBE[:3, :2], "TRI3", 2, [1, 2]),
        (CUBE[:3], "TRI3", 2, [1, 2]),
        (CUBE[:3], "TRI3", 4, [1, 2]),
        (CUBE[2:5], "TRI3", 2, [0, 1, 2]),
        (CUBE[:3], "TRISHELL3", 3, [0, 1]),
    ],
)
def test_the_sides_of_an_exodus_triangle(tmp_path, points, written, side, expected):
    arrays = {"elem_ss1": [1], "side_ss1": [side]}
    mesh = io.read(exodus(tmp_path / "m.g", points, [(written, [[0, 1, 2]])], arrays))
    ((kind, rows),) = mesh.groups["sideset 1"].items()
    assert mesh.cells[kind][rows].tolist() == [expected]


def test_xdmf_sets_and_a_grid_of_tags(read):
    tip = '<Set Name="tip" SetType="Node"><DataItem Dimensions="1">4</DataItem></Set>'
    item = '<DataItem Dimensions="3">1 3 2</DataItem>'
    facets = f'<Topology Type="Triangle" BaseOffset="1">{item}</Topology>'
    reordered = TOPOLOGY.replace("0 1 2 3 1 2 3 4", "4 3 2 1 0 1 2 3")
    mesh = read(
        "m.xmf",
        xdmf(
            f"<Grid>{TOPOLOGY}{GEOMETRY}{tip}{attribute('part', 'Cell', '8 9')}</Grid>",
            f"<Grid>{facets}{attribute('facets', 'Cell', '3')}</Grid>",
            f"<Grid>{reordered}{attribute('cells', 'Cell', '5 6')}</Grid>",
        ),
    )
    assert_is_the_solid(mesh, triangle=[[0, 2, 1]])
    assert groups(mesh) == {
        "tip": {"vertex": [4]},
        "facets 3": {"triangle": [0]},
        "cells 5": {"tetra": [1]},
        "cells 6": {"tetra": [0]},
    }
    np.testing.assert_equal(mesh.cell_data, {"part": {"tetra": [8, 9], "triangle": [np.nan]}})


def test_an_xdmf_series_gives_its_last_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # meshio puts the HDF5 file there
    with meshio.xdmf.TimeSeriesWriter("m.xdmf") as series:
        series.write_points_cells(np.array(POINTS), [("tetra", np.array(TETS))])
        for time in (0.0, 2.0):
            series.write_data(time, point_data={"heat": time * np.arange(5)})
    mesh = io.read("m.xdmf")
    assert_is_the_solid(mesh)
    np.testing.assert_equal(mesh.point_data, {"heat": [0, 2, 4, 6, 8]})
    (tmp_path / "m.h5").unlink()
    with pytest.raises(DataError, match=r"m\.h5, which is missing"):
        io.read("m.xdmf")


@pytest.mark.parametrize("order", "<>")
def test_binary_medit_groups_and_skipped_sections(read, capfd, order):
    triangle = (6, 1, struct.pack(order + "4i", 1, 3, 2, 1))
    mesh = read(
        "m.meshb", meshb([(13, 1, bytes(4)), (62, 5, bytes(48)), (30, 0, b""), triangle], order)
    )
    assert_is_the_solid(mesh, triangle=[[0, 2, 1]])
    assert groups(mesh) == {
        "1": {"tetra": [0], "triangle": [0]},
        "1:surface": {"triangle": [0]},
        "1:volume": {"tetra": [0]},
        "2": {"tetra": [1]},
    }
    assert capfd.readouterr() == ("", "")


WHOLE = {
    "m.inp": NODES + ELEMENTS,
    "m.bdf": BULK,
    "m.xdmf": xdmf(f"<Grid>{TOPOLOGY}{GEOMETRY}</Grid>"),
    "m.meshb": meshb(),
}


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("m.inp", "C3D4", "C3D10", "'C3D10' cannot be read"),
        ("m.inp", "40, 50\n", "40, 51\n", "undefined node 51"),
        ("m.inp", "50, 1", "40, 1", "node 40 appears twice"),
        ("m.inp", "9, 20", "7, 20", "element 7 appears twice"),
        ("m.inp", "3e-3", "nan", "point 3 is not finite"),
        ("m.inp", "1.5", "1_5", "cannot be read as Abaqus"),
        ("m.inp", "*NODE", "*NODE, SYSTEM=C", "global coordinates"),
        ("m.inp", "*ELEMENT", "*NGEN\n10, 20\n*ELEMENT", "NGEN generates"),
        ("m.inp", "*ELEMENT", "*NSET, NSET=a\n11\n*ELEMENT", "undefined node 11"),
        ("m.inp", "50\n", "50\n*SURFACE, NAME=a\n7, S5\n", "a side that its element does not"),
        ("m.inp", "*NODE", "*PART, NAME=a\n*NODE", "END PART is missing"),
        ("m.inp", "*NODE", "*INCLUDE, INPUT=m.inp\n*NODE", "includes itself"),
        ("m.inp", "*NODE", "*INCLUDE, INPUT=no.inp\n*NODE", "no.inp, which is missing"),
        ("m.bdf", "GRID,20,,", "GRID,20,3,", "coordinate system 3"),
        ("m.bdf", "GRID,50", "GRID,40,,1.\nGRID,50", "node 40 appears twice"),
        ("m.bdf", "40,50", "40,51", "undefined node 51"),
        ("m.bdf", "40,50", "40", "CTETRA 9 needs 4 nodes"),
        ("m.bdf", "40,50", "40,50,1,2\n,3,4,5,6", "more than 4 nodes"),
        ("m.bdf", "CTETRA,9", "CQUAD8,9", "CQUAD8 cannot be read"),
        ("m.bdf", "CTETRA,9,2,20,30,40,50", "CTETRA 9 2 20 30 40 50", "must be in columns"),
        ("m.xdmf", "2 3 4<", "2 3 5<", "index 5, which is out of range"),
        ("m.xdmf", "2 3 4<", "2 3 3.5<", "not a whole number"),
        ("m.xdmf", "tetrahedron", "Tetrahedron_10", "'Tetrahedron_10' cannot be read"),
        ("m.xdmf", "</Grid>", f"</Grid><Grid>{GEOMETRY}</Grid>", "2 meshes"),
        ("m.meshb", meshb(), meshb([(30, 1, bytes(44))]), "TetrahedraP2 cannot be read"),
        ("m.meshb", meshb(), meshb([(6, 2**30, bytes(16))]), "no room for 1073741824"),
        ("m.meshb", meshb(), meshb([(6, 1, bytes(32))]), "count is wrong"),
        ("m.meshb", meshb(), meshb([(6, 1, bytes(16))]), "index -1, which is out of range"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_is_named(read, name, old, new, message):
    assert old in WHOLE[name]
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        read(name, WHOLE[name].replace(old, new, 1))


@pytest.mark.parametrize("name", [*WHOLE, "m.exo"])
def test_a_cut_file_is_refused_or_has_lost_nothing(read, tmp_path, name):
    content = WHOLE.get(name) or exodus(tmp_path / name, POINTS, [("TETRA", TETS)]).read_bytes()
    assert_is_the_solid(read(name, content))
    for length in range(len(content)):
        try:
            mesh = read(name, content[:length])
        except DataError:
            continue
        # Abaqus has no counts and no end, so a cut between two elements leaves a valid file.
        if name == "m.inp" and content[:length].rstrip().endswith("7, 10, 20, 30, 40"):
            np.testing.assert_equal(mesh.cells, {"tetra": TETS[:1]})
        else:
            assert_is_the_solid(mesh)


@pytest.mark.parametrize("name", WHOLE)
def test_random_damage_gives_a_valid_mesh_or_a_data_error(read, name):
    rng, content = random.Random(0), WHOLE[name]
    for _ in range(150):
        data = bytearray(content.encode() if isinstance(content, str) else content)
        data[rng.randrange(len(data))] = rng.choice(b"\0\n *,-09e\xff")
        try:
            mesh = read(name, bytes(data))
        except DataError:
            continue
        assert all(0 <= x.min() <= x.max() < len(mesh.points) for x in mesh.cells.values())


@pytest.mark.parametrize(("name", "module"), [("m.exo", "netCDF4"), ("m.xdmf", "h5py")])
def test_a_missing_library_is_named(read, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=rf"needs {module}.*relalg-sim\[formats\]"):
        read(name, "any")
