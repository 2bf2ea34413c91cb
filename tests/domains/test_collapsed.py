"""Cells that repeat corners, and the advice that sends a mesh from one domain to another."""

import numpy as np
import pytest
from support.domains import CUBE, halfedge_schema, poly_schema, uniform_schema

from relalg import DataError, Store, io
from relalg.domains import halfedge, hexmesh, polymesh, tetmesh, trimesh


def measured(cells, **options):
    store, (_, _, f, c) = Store(), (schema := poly_schema())
    mesh = polymesh.PolyMesh(store, schema, CUBE, cells, **options)
    fields = f.v, f.area, f.normal, f.center, f.inside, f.outside, c.volume, c.center
    return mesh, [store[field] for field in fields]


@pytest.mark.parametrize(
    ("kind", "corners", "plain", "left", "volume"),
    [
        ("hexahedron", "01224566", "wedge", "012456", 1 / 2),
        ("hexahedron", "00234467", "wedge", "023467", 1 / 2),
        ("hexahedron", "45660122", "wedge", "012456", 1 / 2),
        ("hexahedron", "01234477", "wedge", "041372", 1 / 2),
        ("hexahedron", "01234444", "pyramid", "01234", 1 / 3),
        ("hexahedron", "01334444", "tetra", "0134", 1 / 6),
        ("hexahedron", "01344444", "tetra", "0134", 1 / 6),
        ("wedge", "013444", "tetra", "0134", 1 / 6),
        ("pyramid", "01334", "tetra", "0134", 1 / 6),
        ("quad", "0122", "triangle", "012", 1 / 2),
        ("quad", "0120", "triangle", "012", 1 / 2),
        ("polygon5", "01123", "quad", "0123", 1),
    ],
)
def test_a_collapsed_cell_is_the_shape_that_is_left(kind, corners, plain, left, volume):
    mesh, found = measured({kind: [[*map(int, corners)]]})
    _, wanted = measured({plain: [[*map(int, left)]]})
    assert found[-2] == pytest.approx([volume])
    assert np.array_equal(np.sort(found[0]), np.sort(wanted[0]))
    assert all(map(np.allclose, found[1:], wanted[1:]))
    assert mesh.data().cells[kind].tolist() == [[*map(int, corners)]]


def test_a_collapsed_cell_joins_its_neighbours_and_markers():
    cells = {
        "wedge": [[0, 1, 2, 4, 5, 6]],
        "hexahedron": [[0, 2, 3, 3, 4, 6, 7, 7]],
        "quad": [[4, 6, 7, 7]],
    }
    mesh, found = measured(cells, groups={"lid": {"quad": [0]}})
    assert (len(mesh.interior_faces), len(mesh.boundary_faces), len(mesh.edges)) == (1, 8, 14)
    assert found[2][mesh.groups["lid"].faces.ids()].tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    ("kind", "corners"),
    [
        *(("hexahedron", corners) for corners in ("01230123", "01034567", "01234507", "00000000")),
        ("quad", "0102"),
        ("triangle", "011"),
        ("tetra", "0133"),
    ],
)
def test_a_cell_of_which_no_cell_is_left_is_refused(kind, corners):
    with pytest.raises(DataError, match=f"{kind} 0 has the same corner twice, .* leaves no"):
        measured({kind: [[*map(int, corners)]]})


DOMAINS = {
    "trimesh": (trimesh, lambda: uniform_schema("triangle")),
    "tetmesh": (tetmesh, lambda: uniform_schema("tetra")),
    "hexmesh": (hexmesh, lambda: uniform_schema("hexahedron")),
    "halfedge": (halfedge, halfedge_schema),
    "polymesh": (polymesh, poly_schema),
}


@pytest.mark.parametrize(
    ("domain", "cells", "advised"),
    [
        ("hexmesh", {"hexahedron": [[0, 1, 2, 2, 4, 5, 6, 6]]}, ["polymesh"]),
        ("hexmesh", {"hexahedron": [[0, 1, 2, 3, 0, 1, 2, 3]]}, []),
        ("halfedge", {"quad": [[0, 1, 2, 2]]}, ["polymesh"]),
        ("halfedge", {"quad": [[0, 1, 2, 3], [0, 1, 5, 4]]}, ["polymesh"]),
        ("halfedge", {"quad": [[0, 1, 2, 3], [0, 1, 5, 4], [0, 1, 6, 7]]}, []),
        ("halfedge", {"triangle": [[0, 1, 2], [0, 1, 5], [0, 1, 6]]}, ["trimesh"]),
        ("tetmesh", {"triangle": [[0, 1, 2]]}, ["polymesh"]),
        ("trimesh", {"line": [[0, 1]]}, []),
    ],
)
def test_the_domain_that_an_error_advises_takes_the_mesh(domain, cells, advised):
    def load(name):
        module, schema = DOMAINS[name]
        return module.load(Store(), schema(), io.MeshData(points=CUBE, cells=cells))

    with pytest.raises(DataError) as caught:
        load(domain)
    assert [name for name in DOMAINS if name in str(caught.value)] == advised
    assert all(len(load(name).vertices) == 8 for name in advised)
