"""One small mesh in each format, written out from the format's description: whole, saved in other
ways, cut and damaged."""

import base64
import random
import re
import struct
import zlib

import numpy as np
import pytest

from relalg import io
from relalg.staging.errors import DataError

POINTS = [[0, 0, 0], [1.5, 0, 0], [1.5, 0.25, 0], [0, 0.25, 0], [0.5, 1, -0.125]]
XYZ = ["0 0 0", "1.5 0 0", "1.5 0.25 0", "0 0.25 0", "0.5 1 -1.25e-1"]
SURFACE = {"triangle": [[3, 2, 4]], "quad": [[0, 1, 2, 3]]}
SOLID = {"triangle": [[0, 1, 3]], "tetra": [[0, 1, 3, 4], [1, 2, 3, 4]]}
HEAT = [1, 2, 3, 4, 5.5]


def rows(pattern, first=0):
    return "".join(pattern.format(xyz=xyz, n=n) + "\n" for n, xyz in enumerate(XYZ, first))


def pack(layout, *values):
    return struct.pack(layout, *np.concatenate([np.ravel(np.array(v, object)) for v in values]))


PLY_HEADER = (
    "ply\nformat {} 1.0\ncomment a b\nelement vertex 5\nproperty float x\nproperty float y\n"
    "property float z\nproperty double heat\nelement face 2\n"
    "property list uchar int vertex_indices\nproperty short part\nend_header\n"
)
NAMES = '$PhysicalNames\n3\n2 1 "cold wall"\n3 1 "all"\n3 2 "tip"\n$EndPhysicalNames\n'
GMSH_GROUPS = {"cold wall": {"triangle": [0]}, "all": {"tetra": [0, 1]}, "tip": {"tetra": [1]}}
VTK_HEADER = "# vtk DataFile Version {}\nA title\n{}\nDATASET {}\n"
FACET = "facet normal 0 0 1\nouter loop\nvertex {}\nvertex {}\nvertex {}\nendloop\nendfacet\n"
STL = [[0, 1, 2], [0, 2, 3], [3, 2, 4]]


def binary_ply(order, name):
    vertices = [pack(order + "3fd", xyz, heat) for xyz, heat in zip(POINTS, HEAT, strict=True)]
    faces = pack(order + "B4ihB3ih", 4, 0, 1, 2, 3, 7, 3, 3, 2, 4, -8)
    return PLY_HEADER.format(f"binary_{name}_endian").encode() + b"".join(vertices) + faces


def appended_vtu(encoding):
    """Two pieces with a cell each, compressed, as a parallel run leaves them."""
    encode = bytes if encoding == "raw" else base64.b64encode
    data, tags = b"", ""

    def array(name, dtype, values, more=""):
        nonlocal data
        tag = f'<DataArray type="{dtype}" Name="{name}" format="appended" offset="{len(data)}"'
        raw = np.array(values, np.dtype(dtype.lower()).newbyteorder(">")).tobytes()
        block = zlib.compress(raw)
        data += encode(pack(">4I", 1, len(raw), len(raw), len(block))) + encode(block)
        return f"{tag}{more}/>"

    for points, corners, code in [(POINTS[:2], [0, 1], 3), (POINTS[2:], [1, 0, 2], 5)]:
        tags += f'<Piece NumberOfPoints="{len(points)}" NumberOfCells="1"><Points>'
        tags += array("p", "Float32", points, ' NumberOfComponents="3"') + "</Points><Cells>"
        tags += array("connectivity", "Int64", corners) + array("offsets", "Int32", len(corners))
        tags += array("types", "UInt8", code) + "</Cells></Piece>"
    head = (
        '<VTKFile type="UnstructuredGrid" byte_order="BigEndian" '
        f'compressor="vtkZLibDataCompressor"><UnstructuredGrid>{tags}</UnstructuredGrid>'
        f'<AppendedData encoding="{encoding}">\n _'
    )
    return head.encode() + data + b"\n</AppendedData></VTKFile>"


PIECES_FACTS = {"cells": {"line": [[0, 1]], "triangle": [[3, 2, 4]]}}
PLY_FACTS = {
    "cells": SURFACE,
    "point_data": {"heat": HEAT},
    "cell_data": {"part": {"quad": [7], "triangle": [-8]}},
}
VTK_FACTS = {**PLY_FACTS, "point_data": {"body heat": HEAT}}
GMSH_FACTS = {"cells": SOLID, "groups": GMSH_GROUPS}
SAMPLES = {
    "m.obj": (
        rows("v {xyz}") + "vt 0 0\nvn 0 0 1\ng base all\nf 1/1/1 2/1/1 3/1/1 4/1/1\n"
        "g all\nusemtl red tile\nf 4//1 3//1 5//1\n",
        {
            "cells": SURFACE,
            "groups": {
                "base": {"quad": [0]},
                "all": {"quad": [0], "triangle": [0]},
                "red tile": {"triangle": [0]},
            },
        },
    ),
    "m.off": ("OFF\n5 2 0\n" + rows("{xyz}") + "4 0 1 2 3\n3 3 2 4\n", {"cells": SURFACE}),
    "m.ply": (
        PLY_HEADER.format("ascii")
        + "".join(f"{xyz} {heat}\n" for xyz, heat in zip(XYZ, HEAT, strict=True))
        + "4 0 1 2 3 7\n3 3 2 4 -8\n",
        PLY_FACTS,
    ),
    "little.ply": (binary_ply("<", "little"), PLY_FACTS),
    "big.ply": (binary_ply(">", "big"), PLY_FACTS),
    "m.stl": (
        "solid lid\n" + "".join(FACET.format(*(XYZ[n] for n in t)) for t in STL) + "endsolid\n",
        {"cells": {"triangle": STL}, "groups": {"lid": {"triangle": [0, 1, 2]}}},
    ),
    "binary.stl": (
        b"solid, as some binary files begin".ljust(80)
        + pack("<I", 3)
        + b"".join(pack("<12fH", 0, 0, 1, [POINTS[n] for n in t], 0) for t in STL),
        {"cells": {"triangle": STL}},
    ),
    "m.su2": (
        "% A comment\nNDIME= 3\nNELEM= 2\n10 0 1 3 4 0\n10 1 2 3 4 1\nNPOIN= 5\n"
        + rows("{xyz} {n}")
        + "NMARK= 1\nMARKER_TAG= wall\nMARKER_ELEMS= 1\n5 0 1 3\n",
        {"cells": SOLID, "groups": {"wall": {"triangle": [0]}}},
    ),
    "m.veg": (
        "*VERTICES\n5 3 0 0\n" + rows("{n} {xyz}", 1) + "*ELEMENTS\nTET\n2 4 0\n1 1 2 4 5\n"
        "2 2 3 4 5\n*MATERIAL soft\nENU, 1000, 2500, 0.45\n*MATERIAL hard\nENU, 7, 8, 0.3\n"
        "*SET tip\n2,\n*REGION\nallElements, soft\n*REGION\ntip, hard\n",
        {
            "cells": {"tetra": SOLID["tetra"]},
            "groups": {"soft": {"tetra": [0]}, "hard": {"tetra": [1]}, "tip": {"tetra": [1]}},
            "cell_data": {
                "density": {"tetra": [1000, 7]},
                "youngs_modulus": {"tetra": [2500, 8]},
                "poissons_ratio": {"tetra": [0.45, 0.3]},
            },
        },
    ),
    "m.mesh": (
        "MeshVersionFormatted 2\nDimension 3\nVertices\n5\n" + rows("{xyz} 0") + "Triangles\n1\n"
        "1 2 4 3\nTetrahedra\n2\n1 2 4 5 0\n2 3 4 5 3\nEnd\n",
        {
            "cells": SOLID,
            "groups": {
                "0": {"tetra": [0]},
                "3": {"triangle": [0], "tetra": [1]},
                "3:surface": {"triangle": [0]},
                "3:volume": {"tetra": [1]},
            },
        },
    ),
    "2.msh": (
        f"$MeshFormat\n2.2 0 8\n$EndMeshFormat\n{NAMES}$Nodes\n5\n"
        + rows("{n}0 {xyz}", 1)
        + "$EndNodes\n$Elements\n5\n1 2 2 1 1 10 20 40\n2 4 2 1 1 10 20 40 50\n"
        "3 4 2 1 2 20 30 40 50\n4 4 2 2 2 20 30 40 50\n5 15 1 9 50\n$EndElements\n"
        '$NodeData\n1\n"heat"\n1\n0.0\n3\n0\n1\n5\n50 5.5\n10 1\n20 2\n30 3\n40 4\n$EndNodeData\n'
        '$ElementData\n1\n"part"\n0\n3\n0\n1\n2\n3 8\n2 7\n$EndElementData\n',
        {
            "cells": SOLID,
            "groups": GMSH_GROUPS | {"9": {"vertex": [4]}},
            "point_data": {"heat": HEAT},
            "cell_data": {"part": {"tetra": [7, 8]}},
        },
    ),
    "binary2.msh": (
        b"$MeshFormat\n2.2 1 8\n\1\0\0\0\n$EndMeshFormat\n%b$Nodes\n5\n" % NAMES.encode()
        + b"".join(pack("<i3d", n, xyz) for n, xyz in enumerate(POINTS, 1))
        + b"\n$EndNodes\n$Elements\n4\n"
        + pack("<9i", [2, 1, 2], [1, 1, 1, 1, 2, 4])
        + pack("<17i", [4, 2, 2], [2, 1, 1, 1, 2, 4, 5], [3, 1, 2, 2, 3, 4, 5])
        + pack("<9i", [4, 1, 1], [4, 2, 2, 3, 4, 5])
        + b"\n$EndElements\n",
        GMSH_FACTS,
    ),
    "4.msh": (
        f"$MeshFormat\n4.1 0 8\n$EndMeshFormat\n{NAMES}$Entities\n0 0 1 2\n1 0 0 0 1 1 1 1 1 0\n"
        "1 0 0 0 1 1 1 1 1 1 -1\n2 0 0 0 1 1 1 2 1 2 0\n$EndEntities\n"
        "$Nodes\n1 5 1 9000000000\n3 1 0 5\n9000000000\n2\n3\n4\n1\n"
        + rows("{xyz}")
        + "$EndNodes\n$Elements\n3 3 1 3\n2 1 2 1\n1 9000000000 2 4\n3 1 4 1\n"
        "2 9000000000 2 4 1\n3 2 4 1\n3 2 3 4 1\n$EndElements\n",
        GMSH_FACTS,
    ),
    "3.vtk": (
        VTK_HEADER.format("3.0", "ASCII", "UNSTRUCTURED_GRID")
        + "POINTS 5 float\n"
        + rows("{xyz}")
        + "CELLS 2 9\n4 0 1 2 3\n3 3 2 4\nCELL_TYPES 2\n9\n5\nCELL_DATA 2\nFIELD f 1\n"
        "part 1 2 int\n7 -8\nPOINT_DATA 5\nSCALARS body%20heat double\nLOOKUP_TABLE default\n"
        "1 2 3\n4 5.5\n",
        VTK_FACTS,
    ),
    "binary5.vtk": (
        VTK_HEADER.format("5.1", "BINARY", "POLYDATA").encode()
        + b"POINTS 5 float\n%b\nMETADATA\nINFORMATION 0\n\n" % pack(">15f", POINTS)
        + b"POLYGONS 3 7\nOFFSETS vtktypeint64\n%b\n" % pack(">3q", 0, 4, 7)
        + b"CONNECTIVITY vtktypeint32\n%b\n" % pack(">7i", 0, 1, 2, 3, 3, 2, 4)
        + b"CELL_DATA 2\nSCALARS part short 1\nLOOKUP_TABLE default\n%b\n" % pack(">2h", 7, -8)
        + b"POINT_DATA 5\nFIELD f 1\nbody%%20heat 1 5 double\n%b\n" % pack(">5d", HEAT),
        VTK_FACTS,
    ),
    "raw.vtu": (appended_vtu("raw"), PIECES_FACTS),
    "base64.vtu": (appended_vtu("base64"), PIECES_FACTS),
    "m.vtu": (
        '<VTKFile type="UnstructuredGrid">\n<UnstructuredGrid>\n'
        '<Piece NumberOfPoints="5" NumberOfCells="2">\n<Points>\n'
        '<DataArray type="Float64" NumberOfComponents="3" format="ascii">\n'
        + rows("{xyz}")
        + "</DataArray>\n</Points>\n<Cells>\n"
        '<DataArray type="Int32" Name="connectivity">\n0 1 2 3\n3 2 4\n</DataArray>\n'
        '<DataArray type="Int32" Name="offsets">\n4 7\n</DataArray>\n'
        '<DataArray type="UInt8" Name="types">\n9 5\n</DataArray>\n'
        "</Cells>\n</Piece>\n</UnstructuredGrid>\n</VTKFile>\n",
        {"cells": SURFACE},
    ),
}
TEXTS = [name for name, (content, _) in SAMPLES.items() if isinstance(content, str)]
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "tabs": lambda text: re.sub(r"(?<=\d) ", "\t", text).encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n  ")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "comments": lambda text: text.replace(
        "\n", "\n<!-- a -->\n" if text[0] == "<" else "\n# 1 a\n"
    ).encode(),
}


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return io.read(path)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return None if value is None else value.tolist()


def assert_is_the_sample(mesh, name):
    expected = {"points": POINTS, "groups": {}, "point_data": {}, "cell_data": {}, "comm": None}
    assert plain(vars(mesh)) == expected | SAMPLES[name][1]
    assert mesh.points.dtype == np.float64
    assert all(cells.dtype == np.int64 for cells in mesh.cells.values())


@pytest.mark.parametrize("name", SAMPLES)
def test_a_whole_file(tmp_path, name):
    assert_is_the_sample(read(tmp_path, name, SAMPLES[name][0]), name)
    assert_is_the_sample(read(tmp_path, name.upper(), SAMPLES[name][0]), name)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("style", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, style):
    assert_is_the_sample(read(tmp_path, name, SAVED_AS[style](SAMPLES[name][0])), name)


@pytest.mark.sampled
@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_cut_anywhere_is_refused_or_has_lost_no_cell(tmp_path, name):
    content, facts = SAMPLES[name]
    for length in range(len(content)):
        try:
            mesh = read(tmp_path, name, content[:length])
        except DataError as error:
            message = str(error)
        else:
            # These two formats may hold points alone, and then end with a whole line.
            if name.endswith((".obj", ".vtk")) and not mesh.cells:
                assert content[length - 1 : length] in ("\n", b"\n")
                assert plain(mesh.points) == POINTS[: len(mesh.points) if name == "m.obj" else None]
                continue
            assert plain(mesh.points) == POINTS
            # These two formats have no count of all the cells, and need no end.
            if name not in ("m.obj", "m.mesh"):
                assert plain(mesh.cells) == facts["cells"], content[:length]
            continue
        assert name in message


@pytest.mark.sampled
@pytest.mark.parametrize("name", SAMPLES)
def test_random_damage_gives_a_valid_mesh_or_a_data_error(tmp_path, name):
    rng = random.Random(0)
    content = SAMPLES[name][0]
    junk = [
        b"",
        b"\n",
        b" ",
        b"0",
        b"-1",
        b"1e30",
        b"9" * 400,
        b"4000000000",
        b"nan",
        b"#",
        b"\xff",
    ]
    for _ in range(200):
        if isinstance(content, str):
            parts = re.split(rb'([\s"])', content.encode())
        else:
            parts = [bytes([byte]) for byte in content]
        for _ in range(rng.randint(1, 2)):
            parts[rng.randrange(len(parts))] = rng.choice(rng.choice([junk, parts]))
        try:
            mesh = read(tmp_path, name, b"".join(parts))
        except DataError:
            continue
        assert np.isfinite(mesh.points).all()
        for cells in mesh.cells.values():
            assert 0 <= cells.min() <= cells.max() < len(mesh.points)


HUGE = "999999999999"


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("m.obj", "5//1", "6//1", ":12: the index 6//1 is out of range"),
        ("m.obj", "3//1", "0", ":12: the index 0 is out of range"),
        ("m.obj", "5//1", "-6", ":12: the index -6 reaches back"),
        ("m.obj", "5//1", "4.5", ":12: the index 4.5 is not a whole number"),
        ("m.obj", " 5//1", "", ":12: a face needs at least 3"),
        ("m.obj", "5//1\n", "5", ":12: .*cut short"),
        ("m.obj", "vt 0 0", "vt 0 \\\n0\nface", ":8: 'face' is not an OBJ statement"),
        ("m.obj", "5//1\n", "5//1\nv 1 2 3", ":13: .*vertices that no face uses"),
        ("m.obj", "vt 0 0", "surf 0 1", ":6: free-form"),
        ("m.obj", "v 1.5 0 0", "v 1.5 0", ":2: a vertex needs 3"),
        ("m.obj", "v 1.5 0 0", "v 1,5 0 0", ":2: '1,5' is not a number.*with a point"),
        ("m.off", "5 2 0", f"{HUGE} 2 0", f":2: the header counts {HUGE}"),
        ("m.off", "3 3 2 4", "3 3 2 5", ":9: the index 5 is out of range"),
        ("m.off", "3 3 2 4", f"{HUGE} 3 2 4", f":9: this face needs {HUGE}"),
        ("m.ply", "vertex 5", f"vertex {HUGE}", f":12: there is no room for {HUGE} vertex"),
        ("m.ply", "face 2", "face 1", ":19: the file holds more"),
        ("m.ply", "3 3 2 4", "3 3 2 5", ":19: the index 5 is out of range"),
        ("m.ply", "3 3 2 4", "3 3 2", ":19: this face does not have"),
        ("big.ply", b"face 2", b"face 3", ": at byte .* no room for 3 face"),
        ("big.ply", b"\4\xff\xf8", b"\7\xff\xf8", ": at byte .* the index 7 is out of range"),
        ("m.stl", "vertex 0.5 1 -1.25e-1\n", "", ":20: vertex should come here, not endloop"),
        ("binary.stl", b" \3\0\0\0", b" \3\0\0\x7f", ": the header counts 2130706435"),
        ("m.su2", "NPOIN= 5", f"NPOIN= {HUGE}", f":6: NPOIN is {HUGE}, but 5 rows"),
        ("m.su2", "5 0 1 3", "5 0 1 9", ":15: the index 9 is out of range"),
        ("m.su2", "5 0 1 3", "22 0 1 3", ":15: the element type 22 is unknown"),
        ("m.veg", "5 3 0 0", f"{HUGE} 3 0 0", f":2: the count of .VERTICES is {HUGE}"),
        ("m.veg", "2 2 3 4 5", "2 2 3 4 6", ":12: the index 6 is out of range"),
        ("m.veg", "\n2,", "\n3,", ":18: there is no element 3"),
        ("m.veg", "tip, hard", "tip, har", ":22: .* is missing"),
        ("2.msh", "$Nodes\n5", f"$Nodes\n{HUGE}", f":11: there is no room for {HUGE} nodes"),
        ("2.msh", "$Elements\n5", "$Elements\n4", r":24: by its counts, \$Elements should end"),
        ("2.msh", "1 10 20 40\n", "1 0 20 40\n", ":20: the index 0 is not the number of any"),
        ("2.msh", "20 1.5 0 0", "10 1.5 0 0", ":13: node 10 appears twice"),
        ("2.msh", "20 1.5 0 0", "20 1.5 0", ":13: a node needs"),
        ("2.msh", "5 15 1 9 50", "5 8 1 9 10 20 30", ":24: elements of type 8"),
        ("2.msh", "2.2 0 8", "4 0 8", ":2: version '4' cannot be read"),
        ("4.msh", "3 2 4 1\n", f"3 2 4 {HUGE}\n", f":36: there is no room for {HUGE} elements"),
        ("4.msh", "3 2 3 4 1", "3 2 3 4 5", ":37: the index 5 is not"),
        ("3.vtk", "POINTS 5", f"POINTS {HUGE}", f":5: there is no room for {HUGE} points"),
        ("3.vtk", "CELLS 2", f"CELLS {HUGE}", ":11: the cells do not add up"),
        ("3.vtk", "3 3 2 4", "3 3 2 -1", ":13: the index -1 is out of range"),
        ("3.vtk", "9\n5\n", "9\n10\n", ": cell 1, of type 10, cannot have 3 corners"),
        ("3.vtk", "9\n5\n", "9\n21\n", ": cells of VTK type 21"),
        ("m.vtu", 'Points="5"', f'Points="{HUGE}"', f": the array 'Points' needs {HUGE} rows"),
        ("m.vtu", "3 2 4", "3 2 5", ": the index 5 is out of range"),
        ("m.vtu", "9 5", "9 42", ": cells of VTK type 42"),
        ("m.vtu", "9 5", "5 5", ": .*corners"),
        ("m.vtu", "3 2 4", "3 2", ": connectivity needs 7"),
        ("m.vtu", "</Cells>", "", ":25: the XML is cut short or damaged"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, old, new, message):
    assert old in SAMPLES[name][0]
    with pytest.raises(DataError, match=re.escape(name) + message):
        read(tmp_path, name, SAMPLES[name][0].replace(old, new, 1))


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("word", ["nan", "1e999", "-1.#IND", "0,125", "abc"])
def test_a_bad_coordinate(tmp_path, name, word):
    text = SAMPLES[name][0]
    line = "" if name == "m.vtu" else f":{text[: text.index('-1.25e-1')].count(chr(10)) + 1}"
    with pytest.raises(DataError, match=f"{name}{line}: "):
        read(tmp_path, name, text.replace("-1.25e-1", word))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.obj", rows("v {xyz}") + "f 0 1 2 3\nf 3 2 4\n"),
        ("m.obj", rows("v {xyz}").replace("v 0.5", "f -4 -3 -2 -1\nv 0.5") + "f -2/1 3 -1\n"),
        ("m.obj", rows("v {xyz} 1.0") + "f 1 2 \\\n 3 4\np 1 2\nf +4 3.0 05\n"),
        ("m.off", "OFF5 2 0\n" + rows("{xyz}") + "4 1 2 3 4\n3 4 3 5\n"),
        ("m.off", "5 2\n" + rows("{xyz}") + "4 0 1 2 3 1\n3 3 2 4\n"),
    ],
)
def test_other_ways_to_write_indices(tmp_path, name, text):
    mesh = read(tmp_path, name, text)
    assert (plain(mesh.points), plain(mesh.cells)) == (POINTS, SURFACE)


def test_obj_polylines_polygons_and_colours(tmp_path):
    text = rows("v {xyz} 1 0 {n}") + "o wire\nl 1 2 3\no lid\nf 1 2 3 5 4\no wire\nl 5 1\n"
    mesh = read(tmp_path, "m.obj", text)
    assert plain(mesh.cells) == {"line": [[0, 1], [1, 2], [4, 0]], "polygon5": [[0, 1, 2, 4, 3]]}
    assert plain(mesh.groups) == {"wire": {"line": [0, 1, 2]}, "lid": {"polygon5": [0]}}
    assert plain(mesh.point_data) == {"color": [[1, 0, n] for n in range(5)]}


def test_obj_names_keep_their_numbers(tmp_path):
    text = rows("v {xyz} #1") + "g lid#1 # top #2\nusemtl Material #25\nf 1 2 3 #4\n"
    text += "g lid#2\nusemtl Material #26 #red\nf 2 3 4\n"
    first, second = {"triangle": [0]}, {"triangle": [1]}
    expected = {"lid#1": first, "lid#2": second, "Material #25": first, "Material #26": second}
    assert plain(read(tmp_path, "m.obj", text).groups) == expected


def test_off_normals_and_colours(tmp_path):
    text = "CNOFF 5 2 0\n" + rows("{xyz} 0 0 1 {n} 2 3 4") + "4 0 1 2 3 9 8 7\n3 3 2 4 6 5 4\n"
    mesh = read(tmp_path, "m.off", text)
    colours = [[n, 2, 3, 4] for n in range(5)]
    assert plain(mesh.point_data) == {"normal": [[0, 0, 1]] * 5, "color": colours}
    assert plain(mesh.cell_data) == {"color": {"quad": [[9, 8, 7]], "triangle": [[6, 5, 4]]}}


@pytest.mark.parametrize("name", ["m.obj", "m.off"])
def test_a_last_index_with_no_line_break_must_fit_the_mesh(tmp_path, name):
    def strip(faces):
        points = [f"{n} {n % 2} 0" for n in range(30)]
        if name == "m.obj":
            lines = [f"v {p}" for p in points] + [f"f {a + 1} {b + 1} {c + 1}" for a, b, c in faces]
        else:
            lines = ["OFF 30 28 0", *points] + [f"3 {a} {b} {c}" for a, b, c in faces]
        return "\n".join(lines)

    faces = [[n, n + 1, n + 2] for n in range(28)]
    backwards = [face[::-1] for face in faces[::-1]]
    for whole in (faces, backwards, [*faces[2:], *faces[:2]]):
        assert plain(read(tmp_path, name, strip(whole)).cells) == {"triangle": whole}
    with pytest.raises(DataError, match="may be cut short"):
        read(tmp_path, name, strip(faces)[:-1])


@pytest.mark.parametrize("end", ["", " "])
def test_an_obj_quad_cut_to_a_triangle(tmp_path, end):
    text = rows("v {xyz}") + "f 1 2 3 4\n" * 9 + "f 1 2 3" + end
    with pytest.raises(DataError, match=r"m\.obj:15: .*cut short"):
        read(tmp_path, "m.obj", text)
    assert len(read(tmp_path, "m.obj", text + "\n").cells["triangle"]) == 1


def test_text_keeps_all_64_bits_of_an_integer(tmp_path):
    text = SAMPLES["3.vtk"][0].replace("int\n7", f"vtktypeint64\n{2**62 + 1}")
    assert plain(read(tmp_path, "m.vtk", text).cell_data)["part"]["quad"] == [2**62 + 1]


def test_stl_merges_only_equal_corners(tmp_path):
    facets = FACET.format("0 0 0", "1 0 0", "0 1 0") + FACET.format("-0 0 0", "0 1 0", "1 1e-30 0")
    mesh = read(tmp_path, "m.stl", f"solid\n{facets}endsolid\n")
    assert plain(mesh.cells) == {"triangle": [[0, 1, 2], [0, 2, 3]]}


def test_vtk_polylines_strips_pixels_and_voxels(tmp_path):
    text = VTK_HEADER.format("2.0", "ASCII", "UNSTRUCTURED_GRID").replace("A title", "") + (
        f"POINTS 8 int\n{'0 ' * 24}\nMETADATA\nINFORMATION 0\n\nCELLS 5 25\n1 0\n3 0 1 2\n"
        "4 0 1 2 3\n4 0 1 2 3\n8 0 1 2 3 4 5 6 7\nCELL_TYPES 5\n1 4 6 8 11\n"
        "CELL_DATA 5\nSCALARS n int\n0 1 2 3 4\n"
    )
    mesh = read(tmp_path, "m.vtk", text)
    assert plain(mesh.cells) == {
        "line": [[0, 1], [1, 2]],
        "triangle": [[0, 1, 2], [2, 1, 3]],
        "quad": [[0, 1, 3, 2]],
        "hexahedron": [[0, 1, 3, 2, 4, 5, 7, 6]],
    }
    assert plain(mesh.cell_data) == {
        "n": {"line": [1, 1], "triangle": [2, 2], "quad": [3], "hexahedron": [4]}
    }


def test_tetgen_markers_regions_and_attributes(tmp_path):
    (tmp_path / "m.node").write_text(
        "5 3 1 1\n" + rows("{n} {xyz} {n}.5 1").replace("4.5 1", "9 2")
    )
    mesh = read(tmp_path, "m.ele", "2 4 1\n0 0 1 3 4 12\n1 1 2 3 4 2\n")
    assert plain(mesh.groups) == {
        "1": {"vertex": [0, 1, 2, 3]},
        "2": {"vertex": [4], "tetra": [1]},
        "2:point": {"vertex": [4]},
        "2:volume": {"tetra": [1]},
        "12": {"tetra": [0]},
    }
    assert plain(mesh.point_data) == {"attribute0": [0.5, 1.5, 2.5, 3.5, 9]}
    assert plain(mesh.cell_data) == {"attribute0": {"tetra": [12, 2]}}
    with pytest.raises(DataError, match="may be cut short"):
        read(tmp_path, "m.ele", "2 4 1\n0 0 1 3 4 12\n1 1 2 3 4 1")


def test_a_fault_deep_in_a_large_file_has_its_line(tmp_path):
    text = rows("v {xyz}") * 9000 + "\n" + "f 1 -1 40000\n" * 30000
    assert plain(read(tmp_path, "m.obj", text).cells) == {"triangle": [[0, 44999, 39999]] * 30000}
    for line in ("f 1 2 x", "f 1 2 45002", "v 1 2 x"):
        with pytest.raises(DataError, match=r"m\.obj:75002: "):
            read(tmp_path, "m.obj", f"{text}{line}\n")
