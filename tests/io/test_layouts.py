"""What each format allows beyond its usual layout, and VTK's other kinds of data set."""

import base64
import struct

import lz4.block
import numpy as np
import pytest

from relalg import DataError, io

POINTS = [[0, 0, 0], [3, 0, 0], [0, 2, 0], [3, 2, 0.5]]
XYZ = "0 0 0\n3 0 0\n0 2 0\n3 2 0.5\n"
TRIANGLES = [[0, 1, 2], [2, 1, 3]]
VTK = "# vtk DataFile Version 4.2\ntitle\nASCII\n"
GRID = f"DATASET UNSTRUCTURED_GRID\nPOINTS 4 double\n{XYZ}"
CELLS = "CELLS 2 8\n3 0 1 2\n3 2 1 3\nCELL_TYPES 2\n5\n5\n"
HEAT = "SCALARS heat float 1\nLOOKUP_TABLE default\n4 5 6 7\n"
PLY = "ply\nformat ascii 1.0\nelement vertex 4\n" + "".join(f"property float {x}\n" for x in "xyz")
LIST = "property list int int vertex_indices\n"
OBJ = "".join(f"v {line}\n" for line in XYZ.splitlines())
FACET = "facet normal 0 0 1 outer loop vertex {} vertex {} vertex {} endloop endfacet "
FACETS = "".join(FACET.format(*(XYZ.splitlines()[n] for n in face)) for face in TRIANGLES)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return io.read(tmp_path / name)

    return read


def assert_is_the_surface(mesh):
    np.testing.assert_equal((mesh.points, mesh.cells), (POINTS, {"triangle": TRIANGLES}))


def array(name, values, dtype="Int32", width=1):
    return (
        f'<DataArray type="{dtype}" Name="{name}" NumberOfComponents="{width}">{values}</DataArray>'
    )


def xml(dataset, piece, body, more=""):
    return f"<VTKFile><{dataset} {more}><Piece {piece}>{body}</Piece></{dataset}></VTKFile>"


XML_POINTS = f"<Points>{array('p', XYZ, 'Float64', 3)}</Points>"


@pytest.mark.parametrize("width", [1, 2, 5, 7, 9, 100])
@pytest.mark.parametrize(
    ("name", "head", "body"),
    [
        ("m.off", "OFF\n", f"4 2 0 {XYZ} 3 0 1 2 3 2 1 3"),
        ("m.ply", f"{PLY}element face 2\n{LIST}end_header\n", f"{XYZ} 3 0 1 2 3 2 1 3"),
        ("m.vtk", VTK, f"{GRID}{CELLS}POINT_DATA 4 FIELD f 1 heat 1 4 float 4 5 6 7"),
        ("m.stl", "solid outer facet\n", f"{FACETS}endsolid"),
    ],
)
def test_lines_may_break_anywhere(read, name, head, body, width):
    words = body.split()
    text = "\n".join(" ".join(words[at : at + width]) for at in range(0, len(words), width))
    assert_is_the_surface(read(name, f"{head}{text}\n"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.off", f"OFF\n4 2 2\n{XYZ}3 0 1 2\n3 2 1 3\n0 1\n1 2\n"),
        ("m.obj", f"$ by a modeller, version 2\nUnits mm\n{OBJ}f 1 2 3\nf 3 2 4\n"),
        ("m.vtk", f"{VTK}{GRID}{CELLS}CELL_DATA 2\nPOINT_DATA 4\n"),
        ("m.vtk", f"{VTK}{GRID}CELLS 3 9\n3 0 1 2\n0\n3 2 1 3\nCELL_TYPES 3\n5 0 5\n"),
        (
            "m.ply",
            (
                f"{PLY}element face 2\n{LIST}element tetra 0\n{LIST}end_header\n"
                f"{XYZ}3 0 1 2\n3 2 1 3\n"
            ),
        ),
        ("m.ply", f"{PLY}element tristrips 1\n{LIST}end_header\n{XYZ}4 0 1 2 3\n"),
        ("m.ply", f"{PLY}element tristrips 1\n{LIST}end_header\n{XYZ}8 0 1 2 -1 2 1 3 -1\n"),
        ("m.ply", f"{PLY}element tristrips 2\n{LIST}end_header\n{XYZ}3 0 1 2\n4 1 1 2 3\n"),
        ("m.stl", f"solid lid {FACETS}endsolid lid\n"),
    ],
)
def test_optional_and_unusual_parts(read, name, text):
    assert_is_the_surface(read(name, text))


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [("m.off", "OFF\n4 2 0\n", 4), ("m.ply", f"{PLY}element face 2\n{LIST}end_header\n", 11)],
)
def test_a_number_lost_and_another_gained_are_no_line_breaks(read, name, head, line):
    with pytest.raises(DataError, match=f"{name}:{line}: "):
        read(name, f"{head}0 0 0\n3 0\n0 2 0\n3 2 0.5 1\n3 0 1 2\n3 2 1 3\n")


def test_an_off_colour_ends_with_its_line(read):
    mesh = read("m.off", f"OFF\n4 2 0\n{XYZ}3 0\n1 2 9 8 7\n3\n2 1 3 6 5 4\n")
    assert_is_the_surface(mesh)
    assert mesh.cell_data["color"]["triangle"].tolist() == [[9, 8, 7], [6, 5, 4]]


def test_ply_faces_and_strips_are_joined(read):
    head = f"{PLY}element face 1\n{LIST}element tristrips 1\n{LIST}property int part\nend_header\n"
    mesh = read("m.ply", f"{head}{XYZ}3 0 1 2\n3 2 1 3 7\n")
    assert_is_the_surface(mesh)
    np.testing.assert_equal(mesh.cell_data, {"part": {"triangle": [np.nan, 7]}})


@pytest.mark.parametrize("first", ["v0 0 0", "vv 0 0 0", "0 0 0", "cstype bezier"])
def test_a_damaged_first_vertex_is_no_title(read, first):
    with pytest.raises(DataError, match=r"m\.obj:1: "):
        read("m.obj", f"{first}\n{OBJ}f 1 2 3\n")


@pytest.mark.parametrize(("name", "text"), [("m.obj", OBJ), ("m.vtk", VTK + GRID)])
def test_points_alone(read, name, text):
    mesh = read(name, text)
    assert (mesh.points.tolist(), mesh.cells) == (POINTS, {})
    with pytest.raises(DataError, match=r"cut short|line break"):
        read(name, text[:-2])


def test_binary_stl_may_be_padded_with_zeros(read):
    facets = (
        struct.pack("<12fH", 0, 0, 1, *np.ravel([POINTS[n] for n in t]), 0) for t in TRIANGLES
    )
    data = bytes(80) + struct.pack("<I", 2) + b"".join(facets)
    assert_is_the_surface(read("m.stl", data.ljust(512, b"\0")))
    with pytest.raises(DataError, match="counts 2 triangles"):
        read("m.stl", data + data[-50:])


def test_tetgen_takes_commas(read, tmp_path):
    (tmp_path / "m.node").write_text("3, 2, 0, 0\n1, 0, 0\n2, 1.5, 0\n3, 0, 2\n")
    mesh = read("m.ele", "1, 3, 0\n1, 1, 2, 3\n")
    np.testing.assert_equal(mesh.points[mesh.cells["triangle"]], [[[0, 0], [1.5, 0], [0, 2]]])


@pytest.mark.parametrize(
    "arrays",
    [
        "PEDIGREE_IDS origin string\n\n#1\nMETADATA\n\n\n",
        "FIELD f 3\nNULL_ARRAY\nname 1 4 string\na%20b\n\n\n7\n\nmask 1 4 bit\n0 1 1 0\n",
        "FIELD f 1\nany 1 4 variant\n6 1\n13 a\n6 2\n6 3\n",
        "SCALARS mask bit\nLOOKUP_TABLE default\n0 1 1 0\n",
        (
            "FIELD f 1\nmask 2 4 bit\n0 1 1 0 0 0 1 1\nMETADATA\nCOMPONENT_NAMES\n\nscalars\n"
            "INFORMATION 1\nNAME L2_NORM_RANGE LOCATION vtkDataArray\nDATA 2 0 1\n\n"
        ),
    ],
)
def test_vtk_arrays_that_are_not_kept_lose_no_other(read, arrays):
    mesh = read("m.vtk", f"{VTK}{GRID}{CELLS}POINT_DATA 4\n{arrays}{HEAT}")
    assert_is_the_surface(mesh)
    np.testing.assert_equal(mesh.point_data, {"heat": [4, 5, 6, 7]})


def test_binary_vtk_strings_bits_and_metadata(read):
    strings = b"\xc0" + b"\xc2\n\n" + b"\x80\x64" + b"y" * 100 + b"\xc1a"
    mesh = read(
        "m.vtk",
        VTK.replace("ASCII", "BINARY").encode()
        + b"DATASET POLYDATA\nPOINTS 4 double\n%b\n" % np.array(POINTS, ">f8").tobytes()
        + b"METADATA\nCOMPONENT_NAMES\n\n\nup\n\n"
        + b"TRIANGLE_STRIPS 1 5\n%b\n" % struct.pack(">5i", 4, 0, 1, 2, 3)
        + b"POINT_DATA 4\nFIELD f 3\nname 1 4 string\n%b\nmask 3 4 bit\n\n\n\n" % strings
        + b"heat 1 4 short\n%b\n" % struct.pack(">4h", 4, 5, 6, 7),
    )
    assert_is_the_surface(mesh)
    np.testing.assert_equal(mesh.point_data, {"heat": [4, 5, 6, 7]})


def test_vtk_names_and_numbers_as_other_compilers_print_them(read):
    values = "-nan(ind) 1.#QNAN -1.#INF 2.5D-1"
    legacy = f"{VTK}{GRID}{CELLS}POINT_DATA 4\nSCALARS Mode%20#1 float\n{values}\n"
    strips = f"<Strips>{array('connectivity', '0 1.0 2e0 3')}{array('offsets', 4)}</Strips>"
    data = f"<PointData>{array('Mode #1', values, 'Float32')}</PointData>"
    modern = xml("PolyData", 'NumberOfPoints="4" NumberOfStrips="1"', XML_POINTS + strips + data)
    for mesh in (read("m.vtk", legacy), read("m.vtp", modern)):
        assert_is_the_surface(mesh)
        np.testing.assert_equal(mesh.point_data, {"Mode #1": [np.nan, np.nan, -np.inf, 0.25]})
    with pytest.raises(DataError, match="'connectivity' cannot be read"):
        read("m.vtp", modern.replace("1.0", "1.5"))


def test_vtp_numbers_its_cells_by_section_whatever_their_order(read):
    lists = {"Strips": "0 1 2 3", "Polys": "0 1 3 2", "Lines": "0 3", "Verts": "1"}
    body = "".join(
        f"<{tag}>{array('connectivity', corners)}{array('offsets', len(corners.split()))}</{tag}>"
        for tag, corners in lists.items()
    )
    body += f"{XML_POINTS}<CellData>{array('n', '0 1 2 3')}</CellData>"
    counts = 'NumberOfPoints="4" ' + " ".join(f'NumberOf{tag}="1"' for tag in lists)
    mesh = read("m.vtp", xml("PolyData", counts, body))
    cells = {"line": [[0, 3]], "triangle": TRIANGLES, "quad": [[0, 1, 3, 2]]}
    np.testing.assert_equal(mesh.cells, cells)
    np.testing.assert_equal(mesh.cell_data, {"n": {"line": [1], "quad": [2], "triangle": [3, 3]}})


def test_lz4_in_several_blocks(read):
    raw = np.array(POINTS, "<f8").tobytes()
    blocks = [lz4.block.compress(raw[at : at + 40], store_size=False) for at in (0, 40, 80)]
    head = base64.b64encode(struct.pack("<6I", 3, 40, 16, *map(len, blocks)))

    def text(data):
        points = array("p", (head + base64.b64encode(data)).decode(), "Float64", 3)
        points = points.replace("Name", 'format="binary" Name')
        piece = xml("UnstructuredGrid", 'NumberOfPoints="4"', f"<Points>{points}</Points>")
        return piece.replace("<VTKFile", '<VTKFile compressor="vtkLZ4DataCompressor"')

    assert read("m.vtu", text(b"".join(blocks))).points.tolist() == POINTS
    with pytest.raises(DataError, match="'p' cannot be read"):
        read("m.vtu", text(b"".join(blocks)[:-3]))


LATTICE = [[x, y, z] for z in (3, 7) for y in (2, 5) for x in (1, 3, 5)]
LISTED = " ".join(map(str, np.ravel(LATTICE)))
AXES = {"X": "1 3 5", "Y": "2 5", "Z": "3 7"}
PART = "CELL_DATA 2\nSCALARS part int\n8 9\n"
XML_PART = f"<CellData>{array('part', '8 9')}</CellData>"
EXTENT = 'Extent="1 3 0 1 -1 0"'
GRIDS = {
    "image.vtk": f"{VTK}DATASET STRUCTURED_POINTS\nDIMENSIONS 3 2 2\nASPECT_RATIO 2 3 4\n"
    f"ORIGIN 1 2 3\n{PART}",
    "axes.vtk": f"{VTK}DATASET RECTILINEAR_GRID\nDIMENSIONS 3 2 2\n"
    + "".join(f"{x}_COORDINATES {len(at.split())} float\n{at}\n" for x, at in AXES.items())
    + PART,
    "curved.vtk": f"{VTK}DATASET STRUCTURED_GRID\nDIMENSIONS 3 2 2\nPOINTS 12 int\n"
    f"{LISTED}\n{PART}",
    "m.vti": xml("ImageData", EXTENT, XML_PART, 'Origin="-1 2 7" Spacing="2 3 4"'),
    "m.vtr": xml(
        "RectilinearGrid",
        EXTENT,
        f"<Coordinates>{''.join(array(*axis) for axis in AXES.items())}</Coordinates>{XML_PART}",
    ),
    "m.vts": xml(
        "StructuredGrid", EXTENT, f"<Points>{array('p', LISTED, width=3)}</Points>{XML_PART}"
    ),
}


@pytest.mark.parametrize("name", GRIDS)
def test_a_structured_grid_becomes_hexahedra(read, name):
    mesh = read(name, GRIDS[name])
    cells = {"hexahedron": [[0, 1, 4, 3, 6, 7, 10, 9], [1, 2, 5, 4, 7, 8, 11, 10]]}
    np.testing.assert_equal((mesh.points, mesh.cells), (LATTICE, cells))
    np.testing.assert_equal(mesh.cell_data, {"part": {"hexahedron": [8, 9]}})
    for size in (4, 0, 10**12):
        wrong = GRIDS[name].replace("DIMENSIONS 3", f"DIMENSIONS {size}")
        with pytest.raises(DataError, match=name):
            read(name, wrong.replace('Extent="1 3', f'Extent="1 {size}'))


@pytest.mark.parametrize(
    ("extent", "cells"),
    [
        ("0 1 0 0 0 1", {"quad": [[0, 1, 3, 2]]}),
        ("0 0 0 2 0 0", {"line": [[0, 1], [1, 2]]}),
        ("0 0 0 0 0 0", {}),
    ],
)
def test_a_flat_grid_has_cells_of_its_own_dimension(read, extent, cells):
    np.testing.assert_equal(read("m.vti", xml("ImageData", f'Extent="{extent}"', "")).cells, cells)


def test_an_image_is_turned_and_loses_its_hidden_cells(read):
    hidden = f"<CellData>{array('vtkGhostType', '32 0', 'UInt8')}</CellData>"
    placement = 'Origin="5 0 0" Spacing="2 1 1" Direction="0 -1 0 1 0 0 0 0 1"'
    mesh = read("m.vti", xml("ImageData", 'Extent="0 2 0 0 0 0"', hidden, placement))
    assert mesh.points[mesh.cells["line"]].tolist() == [[[5, 2, 0], [5, 4, 0]]]
