import pytest

from relalg import io
from relalg.staging.errors import DataError

POINTS = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
NODE = "4 3 0 0\n1 0 0 0\n2 1 0 0\n3 0 1 0\n4 0 0 1\n"
ELE = "1 4 0\n1 4 3 2 1\n"
MANY_NODES = "30 3 0 0\n" + "".join(f"{i} {i} 0 0\n" for i in range(30))


@pytest.fixture
def read(tmp_path):
    def read(node, ele):
        (tmp_path / "m.node").write_text(node)
        (tmp_path / "m.ele").write_text(ele)
        return io.read(tmp_path / "m")

    return read


@pytest.mark.parametrize(
    ("node", "ele"),
    [
        (NODE, ELE),
        ("4 3 0 0\n0 0 0 0\n1 1 0 0\n2 0 1 0\n3 0 0 1\n", "1 4 0\n0 3 2 1 0\n"),
        ("4 3 1 1\n1 0 0 0 .5 7\n2 1 0 0 nan 7\n3 0 1 0 .5 7\n4 0 0 1 .5 -1\n", ELE),
        (NODE, "1 4 2\n1 4 3 2 1 -10 0.5\n"),
        (NODE.replace("4 3 0 0", "4"), ELE.replace("1 4 0", "1")),
    ],
)
def test_forms_of_one_mesh(read, node, ele):
    mesh = read(node, ele)
    assert mesh.points.tolist() == POINTS
    assert mesh.cells["tetra"].tolist() == [[3, 2, 1, 0]]


def test_second_order_tets_are_read_by_their_corners(read):
    mesh = read(MANY_NODES, "1 10 0\n0 9 8 7 6 5 4 3 2 1 0\n")
    assert len(mesh.points) == 30
    assert mesh.cells["tetra"].tolist() == [[9, 8, 7, 6]]


def test_triangles_in_the_plane(read):
    node = "3 2 0 1\n1 0 0 1\n2 1 0 1\n3 0 1 1\n"
    mesh = read(node, "1 3 0\n1 1 2 3\n")
    assert mesh.points.tolist() == [[0, 0], [1, 0], [0, 1]]
    assert mesh.cells["triangle"].tolist() == [[0, 1, 2]]
    with pytest.raises(DataError, match="a cell in 2D has 3 or 6 nodes, not 4"):
        read(node, ELE)


def test_a_last_index_that_may_be_cut_is_refused(read):
    assert read(MANY_NODES, "1 4 0\n0 5 6 7 29").cells["tetra"].tolist() == [[5, 6, 7, 29]]
    assert read(MANY_NODES, "1 4 0\n0 5 6 7 2\n").cells["tetra"].tolist() == [[5, 6, 7, 2]]
    with pytest.raises(DataError, match=r"m\.ele:2: .* may be cut short. Add a line break"):
        read(MANY_NODES, "1 4 0\n0 5 6 7 2")


@pytest.mark.parametrize(("present", "missing"), [("m.node", "m.ele"), ("m.ele", "m.node")])
def test_half_a_pair(tmp_path, present, missing):
    (tmp_path / present).write_text(NODE)
    for name in (present, "m"):
        with pytest.raises(DataError, match=f"{missing}: this file is missing"):
            io.read(tmp_path / name)


@pytest.mark.parametrize(
    ("node", "ele", "message"),
    [
        (NODE.replace("4 3 0 0", "3 3 0 0"), ELE, "node:1: the header's count is 3, but 4 rows"),
        (NODE.replace("4 3 0 0", "1e18 3 0 0"), ELE, "node:1: the header's count is 1e18, but 4"),
        (NODE.replace("4 3 0 0", "4 3 1e30 0"), ELE, "node:2: the header calls for"),
        (NODE.replace("4 3 0 0", "4 2 0 0"), ELE, "node:2: the header calls for 3 numbers a row"),
        (NODE.replace("4 3 0 0", "4 5 0 0"), ELE, "node:1: the dimension must be 2 or 3"),
        (NODE.replace("4 3 0 0", "4 3 0 2"), ELE, "node:1: the marker flag must be 0 or 1"),
        (NODE.replace("3 0 1 0", "7 0 1 0"), ELE, "node:4: point 7 is out of order"),
        (NODE.replace("1 0 0 0", "2 0 0 0"), ELE, "node:2: point 2 is out of order"),
        ("0 3 0 0\n", ELE, "node:1: the file has no rows"),
        (NODE, "1 1 2 3 4\n", "ele:1: the header must hold no more than"),
        (NODE, "1 5 0\n1 1 2 3 4 1\n", "ele:1: a cell in 3D has 4 or 10 nodes, not 5"),
        (NODE, "2 4 0\n1 1 2 3\n2 1 2 3 4 1\n", "ele:2: the header calls for 5 numbers a row"),
        (NODE, "1 4 0\n0 0 1 2 3\n", "ele:2: the index 0 is out of range: .* 1 to 4"),
        (NODE, "1 4 0\n.5 1 2 3 4\n", "ele:2: the cell number .5 is not a whole number"),
    ],
)
def test_a_broken_pair(read, node, ele, message):
    with pytest.raises(DataError, match=rf"m\.{message}"):
        read(node, ele)
