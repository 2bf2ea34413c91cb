"""The forms that Gmsh's format allows, and the files of other programs that share its suffix."""

import re
import struct
import textwrap

import pytest

from relalg import DataError, io

POINTS = [[0, 0, 0], [3, 0, 0], [0, 2, 0], [0, 0, 5]]
HEAD = "$MeshFormat\n2.2 0 8\n$EndMeshFormat\n"
NODES = "$Nodes\n4\n1 0 0 0\n2 3 0 0\n3 0 2 0\n4 0 0 5\n$EndNodes\n"
CELLS = {"triangle": [[0, 2, 1]], "tetra": [[0, 1, 2, 3]]}
TAIL = "$Elements\n2\n1 2 2 7 1 1 3 2\n2 4 2 8 1 1 2 3 4\n$EndElements\n"
HEAT = '$NodeData\n1\n"heat"\n1\n0.0\n3\n0\n1\n4\n1 5\n2 6\n3 7\n4 8\n$EndNodeData\n'
VERSION_2 = HEAD + NODES + TAIL + HEAT
VERSION_4 = (
    "$MeshFormat\n4.1 0 8\n$EndMeshFormat\n"
    "$Entities\n0 0 1 1\n1 0 0 0 3 2 0 1 7 0\n1 0 0 0 3 2 5 1 8 1 1\n$EndEntities\n"
    "$Nodes\n2 4 1 4\n2 1 1 3\n1\n2\n3\n0 0 0 0 0\n3 0 0 1 0\n0 2 0 0 1\n3 1 0 1\n4\n0 0 5\n"
    "$EndNodes\n$Elements\n3 2 1 2\n2 1 2 1\n1 1 3 2\n1 1 8 0\n3 1 4 1\n2 1 2 3 4\n$EndElements\n"
    + HEAT
)
# For each node, its entity's dimension and its parameters.
PARAMETRIC = [(0, []), (1, [0.5]), (2, [0.25, 2]), (3, [])]


@pytest.fixture
def read(tmp_path):
    def read(content, name="m.msh"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return io.read(tmp_path / name)

    return read


def lists(arrays):
    return {k: lists(x) if isinstance(x, dict) else x.tolist() for k, x in arrays.items()}


def elements(*rows):
    numbered = "".join(f"{i + 1} {row}\n" for i, row in enumerate(rows))
    return f"$Elements\n{len(rows)}\n{numbered}$EndElements\n"


def assert_is_the_tet(mesh):
    assert (mesh.points.tolist(), lists(mesh.cells)) == (POINTS, CELLS)
    assert lists(mesh.groups) == {"7": {"triangle": [0]}, "8": {"tetra": [0]}}


@pytest.mark.parametrize("text", [VERSION_2, VERSION_4], ids=["2", "4"])
@pytest.mark.parametrize("width", [1, 5, 11, 13, 22, 1000])
def test_numbers_may_break_across_lines_anywhere(read, text, width):
    def reflow(found):
        return textwrap.fill(found[0], width, break_long_words=False) + "\n"

    head, _, body = text.partition("$EndMeshFormat")
    mesh = read(head + "$EndMeshFormat" + re.sub(r"(?m)(^\d.*\n){2,}", reflow, body))
    assert_is_the_tet(mesh)
    assert lists(mesh.point_data) == {"heat": [5, 6, 7, 8]}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2.2 0 8", "2.200000 0 8"),
        ("$Nodes\n4\n", "$Nodes\n+04\n"),
        ("$Elements\n2\n", "$Elements\n2.0\n"),
        ("2 3 0 0", "+2 .3D+01 -0. 0e0"),
        ("8 1 1 2 3 4", "+8 01 1.0 2 3 4e0"),
        ("$Nodes", "$PhysicalNames\n0\n$EndPhysicalNames\n$Nodes"),
        ("$Nodes", "$PhysicalNames\n$EndPhysicalNames\n$Nodes"),
        ("$Nodes", '$PhysicalNames\n2\n2 7 ""\n3 8 ""\n$EndPhysicalNames\n$Nodes'),
        ("$Nodes", "$PartitionedEntities\n$EndPartitionedEntities\n$Nodes"),
        ("$NodeData", "$ElementData\n$EndElementData\n$Periodic\n0\n$EndPeriodic\n$NodeData"),
    ],
)
def test_forms_of_one_mesh(read, old, new):
    assert old in VERSION_2
    assert_is_the_tet(read(VERSION_2.replace(old, new)))


def test_a_number_lost_in_one_row_and_gained_in_another_is_refused(read):
    with pytest.raises(DataError, match=":7: a node needs"):
        read(VERSION_2.replace("2 3 0 0\n3 0 2 0", "2 3 0\n3 0 2 0 0"))
    with pytest.raises(DataError, match="element 1 has the wrong count"):
        read(VERSION_2.replace("3 2\n2 4 2 8", "3\n2 4 2 8 1"))


def test_points_alone_are_told_from_a_cut(read):
    mesh = read(HEAD + NODES + elements())
    assert (mesh.points.tolist(), mesh.cells) == (POINTS, {})
    with pytest.raises(DataError, match="cut short"):
        read(HEAD + NODES)


def test_parametric_nodes_as_text(read):
    rows = [
        " ".join(map(str, [i + 1, *POINTS[i], dimension, 1, *parameters]))
        for i, (dimension, parameters) in enumerate(PARAMETRIC)
    ]
    text = HEAD + "\n".join(["$ParametricNodes", "4", *rows, "$EndParametricNodes\n"]) + TAIL
    assert_is_the_tet(read(text))
    for old, new in [(" 0.5", ""), ("\n4\n", "\n5\n"), ("\n4\n", "\n3\n"), ("0 2 1", "0 7 1")]:
        with pytest.raises(DataError, match=r"nodes should be here|wrong count|should end here"):
            read(text.replace(old, new))
    with pytest.raises(DataError, match="appears twice"):
        read(text + NODES)


@pytest.mark.parametrize("order", "<>")
def test_parametric_nodes_in_binary(read, order):
    nodes = b"".join(
        struct.pack(f"{order}i3d2i{len(uv)}d", i + 1, *POINTS[i], dimension, 1, *uv)
        for i, (dimension, uv) in enumerate(PARAMETRIC)
    )
    cells = struct.pack(f"{order}19i", 2, 1, 2, 1, 7, 1, 1, 3, 2, 4, 1, 2, 2, 8, 1, 1, 2, 3, 4)
    data = (
        b"$MeshFormat\n2.2 1 8\n%b\n$EndMeshFormat\n$ParametricNodes\n4\n%b\n$EndParametricNodes\n"
        b"$Elements\n2\n%b\n$EndElements\n"
    ) % (struct.pack(f"{order}i", 1), nodes, cells)
    assert_is_the_tet(read(data))
    for cut in range(len(data) - 1):
        with pytest.raises(DataError):
            read(data[:cut])


@pytest.mark.parametrize(
    ("code", "kind", "first", "again"),
    [
        (1, "line", "1 2", "2 1"),
        (2, "triangle", "1 2 3", "1 3 2"),
        (2, "triangle", "1 2 3", "2 3 1"),
        (3, "quad", "1 2 3 4", "1 4 3 2"),
        (4, "tetra", "1 2 3 4", "2 1 3 4"),
    ],
)
@pytest.mark.parametrize("group", [8, 9])
def test_a_cell_that_is_listed_again_in_another_order_is_one(read, code, kind, first, again, group):
    mesh = read(HEAD + NODES + elements(f"{code} 2 8 1 {first}", f"{code} 2 {group} 1 {again}"))
    assert lists(mesh.cells) == {kind: [[int(node) - 1 for node in first.split()]]}
    assert lists(mesh.groups) == {"8": {kind: [0]}, str(group): {kind: [0]}}


@pytest.mark.parametrize("group", [0, 8])
def test_two_curves_between_the_same_nodes_stay_two(read, group):
    mesh = read(HEAD + NODES + elements(f"1 2 {group} 1 1 2", f"1 2 {group} 2 2 1"))
    assert lists(mesh.cells) == {"line": [[0, 1], [1, 0]]}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], "1 1:curve 1:surface 1:volume"),
        (['3 1 "body"'], "body 1 1:curve 1:surface"),
        (['1 1 "held"', '2 1 "held"'], "held 1"),
        (['2 1 "ball"', '3 1 "ball"'], "ball ball:surface ball:volume 1"),
        (['1 1 "1"', '3 1 "body"'], "body 1 1:curve 1:surface"),
        (['1 1 "1:volume"'], "1 1:volume 1:surface 1:volume'"),
        (['1 "old"'], "old old:curve old:surface old:volume"),
    ],
)
def test_what_several_dimensions_share_is_split(read, names, expected):
    section = "\n".join(["$PhysicalNames", str(len(names)), *names, "$EndPhysicalNames\n"])
    rows = elements("1 2 1 1 1 2", "2 2 1 1 1 3 2", "4 2 1 1 1 2 3 4")
    groups = read(HEAD + section + NODES + rows).groups
    assert sorted(groups) == sorted(expected.split())
    for name in groups:
        if name.endswith(":surface"):
            assert lists(groups[name]) == {"triangle": [0]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.mesh", "MFEM NURBS mesh v1.0\n\ndimension\n2\n", "an MFEM mesh"),
        ("m.mesh", "# by hand\n\nMFEM mesh v1.0\n", "an MFEM mesh"),
        ("m.mesh", VERSION_2, r"a Gmsh file\. Rename it to end in \.msh"),
        ("m.mesh", b"$MeshFormat\n4.1 1 8\n\1\0\0\0\n", "a Gmsh file"),
        ("m.mesh", "mesh3d\ndimension\n3\n", "a Netgen mesh"),
        ("m.mesh", b"\0\x10[MeshSerializer_v1.8]\n", "an Ogre mesh"),
        ("m.mesh", b"\1\0\0\0\2\0\0\0", r"binary Medit\. Rename it to end in \.meshb"),
        ("m.mesh", "# vtk DataFile Version 2.0\n", "a VTK file"),
        ("m.msh", "MeshVersionFormatted 2\n", r"a Medit file\. Rename it to end in \.mesh"),
        ("m.msh", '(0 "GAMBIT to Fluent File")\n(2 3)\n', "a Fluent mesh"),
        ("m.msh", "MESH dimension 3 ElemType Triangle Nnode 3\n", "a GiD mesh"),
        ("m.msh", "$NOD\n3\n", "a Gmsh file of version 1"),
    ],
)
def test_another_programs_file_is_named(read, name, content, message):
    with pytest.raises(DataError, match=f"(this|the file) is {message}"):
        read(content, name)
