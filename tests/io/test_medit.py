import pytest

from relalg import io
from relalg.staging.errors import DataError

SQUARE = """\
MeshVersionFormatted 2
Dimension 2
Vertices
4
0 0 9
1 0 9
1 1 9
0 1 9
Triangles
2
1 2 3 7
1 3 4 8
End
"""
POINTS = [[0, 0], [1, 0], [1, 1], [0, 1]]
TRIANGLES = [[0, 1, 2], [0, 2, 3]]
OTHER_SECTIONS = """\
Identifier
"G=Vertices;1, Date: today"
Corners 2 1 2
RequiredVertices
1
3
Ridges 0
Normals 1
0.0 1.0
NormalAtVertices 1
1 1
SubDomainFromMesh 1
3 1 1 0
VertexOnGeometricVertex 1
1 1
Tetrahedra 0
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "m.mesh").write_text(text)
        return io.read(tmp_path / "m.mesh")

    return read


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("End\n", ""),
        ("End\n", "End\nWritten with 4 vertices\n"),
        ("Dimension 2", "Dimension\n2"),
        ("Vertices\n4", "Vertices 4"),
        ("\n", " "),
        (" ", "\n"),
        ("0 0 9\n1 0 9\n1 1 9\n0 1 9", "0 0 9 1 0\n9 1 1 9 0\n1 9"),
        ("1 0 9\n1 1 9", "+1. .0 +9\n1D0 1.e+00 09"),
        ("Triangles", "TrianglesP2 0\nPolygons\n0\nSpheres 0\nTriangles"),
        ("Triangles", OTHER_SECTIONS + "Triangles"),
        ("2\n1 2 3 7\n", "1\n1 2 3 7\nTriangles 1\n"),
        ("1 2 3 7\n1 3 4 8", "0 1 2 7\n0 2 3 8"),
        ("1 2 3 7", "1.0 2.000e+00 3 7"),
    ],
)
def test_forms_of_one_mesh(read, old, new):
    assert old in SQUARE
    mesh = read(SQUARE.replace(old, new))
    assert mesh.points.tolist() == POINTS
    assert {kind: cells.tolist() for kind, cells in mesh.cells.items()} == {"triangle": TRIANGLES}


def test_every_kind_of_cell_even_before_the_vertices(read):
    kinds = {
        "Edges": ("line", 2),
        "Triangles": ("triangle", 3),
        "Quadrilaterals": ("quad", 4),
        "Tetrahedra": ("tetra", 4),
        "Pyramids": ("pyramid", 5),
        "Prisms": ("wedge", 6),
        "Hexahedra": ("hexahedron", 8),
    }
    text = "MeshVersionFormatted 1\nDimension 3\n"
    for keyword, (_, corners) in kinds.items():
        text += f"{keyword} 1\n{' '.join('12345678'[:corners])} 0\n"
    mesh = read(text + "Vertices 8\n" + "0 0 0 0\n" * 8)
    assert {kind: cells.tolist() for kind, cells in mesh.cells.items()} == {
        kind: [list(range(corners))] for kind, corners in kinds.values()
    }


def test_points_alone(read):
    assert read(SQUARE[: SQUARE.index("Triangles")] + "End").cells == {}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Vertices\n4", "Vertices\n3", ":4: the count of Vertices is 3, but 4 rows follow"),
        ("Vertices\n4", "Vertices\n5", ":4: the count of Vertices is 5, but 4 rows follow"),
        ("Vertices\n4", "Vertices\n" + "9" * 20, ":4: the count of Vertices is 9{20}, but 4"),
        ("Vertices\n4", "Vertices\n-4", ":4: the count of Vertices must be a whole number"),
        ("Triangles\n2", "Triangles\n0", ":10: the count of Triangles is 0, but 2 rows"),
        ("Dimension 2", "Dimension 3", ":5: a row of Vertices needs 4 numbers"),
        ("Dimension 2", "Dimension 4", ":2: Dimension must be"),
        ("Dimension 2", "", ": the keyword Dimension is missing"),
        ("1 0 9\n1 1 9", "1 0\n1 1 9 9", ":6: a row of Vertices needs 3 numbers, but this line"),
        ("Triangles", "Triangels", ":9: 'Triangels' is neither .* Correct it to Triangles"),
        ("Triangles", "TrianglesP2", ":9: TrianglesP2 holds cells of a kind that cannot be read"),
        ("Triangles\n", "", ":9: a row of Vertices needs 3 numbers"),
        ("Triangles", "End\nTriangles", ":10: Triangles comes after End"),
        ("End", "Vertices 0", ":13: Vertices appears twice"),
        ("End\n", "Corners 3\n1\n2\n", ":13: the count of Corners is 3, but 2 rows"),
        ("End\n", "Edges", ":13: Edges is not followed by a count"),
        ("End\n", "Normal", ":13: nothing follows Normal"),
        ("1 3 4 8", "1 3 0 8\nEdges 1 3 4 0", ":12: the index 0 is out of range"),
        ("MeshVersionFormatted 2", "MFEM mesh v1.0", ":1: 'MFEM' is neither.*an MFEM mesh"),
        ("Triangles", "Spheres 1\n0 0 1\nTriangles", ":9: 'Spheres' .* with any rows"),
        ("MeshVersionFormatted 2", "4 2", ":1: a Medit file starts with"),
    ],
)
def test_a_broken_file(read, old, new, message):
    assert old in SQUARE
    with pytest.raises(DataError, match=rf"m\.mesh{message}"):
        read(SQUARE.replace(old, new))


def test_each_dimension_of_a_shared_number_is_a_group(read):
    groups = read(SQUARE.replace("End", "Edges 2\n1 2 7\n2 3 9\nEnd")).groups
    assert {name: {k: ids.tolist() for k, ids in x.items()} for name, x in groups.items()} == {
        "7": {"triangle": [0], "line": [0]},
        "7:curve": {"line": [0]},
        "7:surface": {"triangle": [0]},
        "8": {"triangle": [1]},
        "9": {"line": [1], "vertex": [0, 1, 2, 3]},
        "9:point": {"vertex": [0, 1, 2, 3]},
        "9:curve": {"line": [1]},
    }
