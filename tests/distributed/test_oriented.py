"""Oriented keys keep their signs on a store that ranks share."""

import pytest
from support.domains import hex_box
from support.oriented import check_derivatives, oriented_schema

from relalg import Store
from relalg.domains import oriented


@pytest.mark.ranks(2)
def test_derivatives_on_hexes(comm):
    store, schema, (points, hexes) = (
        Store(comm=comm),
        oriented_schema("hexahedron"),
        hex_box(4, 3, 2),
    )
    mesh = oriented.SolidMesh(store, schema, points, {"hexahedron": hexes})
    check_derivatives(store, schema)
    assert sum(comm.allgather(len(mesh.piece().cells["hexahedron"]))) == len(hexes)
