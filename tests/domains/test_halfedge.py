import numpy as np
import pytest
from support.devices import COMPILED
from support.domains import CUBE, facts_of, halfedge_schema, rim_of, sides_of

from relalg import DataError, Float32, Store, io, kernel
from relalg.domains import halfedge


@kernel
def walk_round(v):
    start = v.halfedge
    if start is not None:
        h = start.twin.next
        v.turns = 1
        while h != start:
            h = h.twin.next
            v.turns += 1


@pytest.mark.parametrize(
    "name", ["spot.obj", "hemisphere.off", "quadknot.obj", "square_triquad.mesh"]
)
@pytest.mark.devices(*COMPILED)
def test_real_meshes_match_their_facts_and_brute_force(meshes, name, device):
    facts, store, (v, h, f) = facts_of(meshes, name), Store(device), halfedge_schema()
    mesh = halfedge.load(store, (v, h, f), meshes / name)
    assert len(mesh.halfedges) == 2 * facts["edges"]
    assert len(mesh.boundary_halfedges) == facts["boundary_facets"]
    assert {k: len(rows) for k, rows in mesh.data().cells.items()} == facts["cells"]
    assert {k: len(g.cells) for k, g in mesh.groups.items()}.items() >= facts.get(
        "cells_per_tag", {}
    ).items()
    tail, head, after, before, twin, face = (
        store[key] for key in (h.tail, h.head, h.next, h.prev, h.twin, h.face)
    )
    assert np.array_equal(twin[twin], mesh.halfedges.ids())
    assert np.array_equal(before[after], mesh.halfedges.ids())
    assert np.array_equal(tail[after], head)
    assert np.array_equal(head[twin], tail)
    assert np.array_equal(face[after], face)
    polygons = [row for rows in io.read(meshes / name).cells.values() for row in rows.tolist()]
    assert [row for rows in mesh.data().cells.values() for row in rows.tolist()] == polygons
    for i, (polygon, at) in enumerate(zip(polygons, store[f.halfedge], strict=True)):
        for side in sides_of(polygon):
            assert (tail[at], head[at], face[at]) == (*side, i)
            at = after[at]
    assert set(mesh.boundary.ids()) == set().union(*rim_of(polygons))
    assert (face[store[v.halfedge][mesh.boundary.ids()]] == -1).all()
    walk_round(mesh.vertices)
    assert np.array_equal(store[v.turns], np.bincount(tail))


def test_an_unused_vertex_has_no_halfedge(device):
    store, schema = Store(device), halfedge_schema(Float32)
    mesh = halfedge.HalfEdgeMesh(store, schema, CUBE[:4], {"triangle": [[0, 1, 3]]})
    walk_round(mesh.vertices)
    assert mesh.data().point_data["turns"].tolist() == [2, 2, 0, 2]
    assert (len([*mesh.faces[0].halfedges]), len([*mesh.vertices[0].halfedges])) == (3, 2)


def test_data_follows_the_keys():
    store, other, (v, h, f) = Store(), Store(), halfedge_schema()
    mesh = halfedge.HalfEdgeMesh(store, (v, h, f), CUBE, {"triangle": [[0, 1, 2], [0, 2, 3]]})
    halfedge.HalfEdgeMesh(other, (v, h, f), CUBE, {"triangle": [[0, 1, 3], [1, 2, 3]]})
    store[h.tail] = other[h.tail]
    assert mesh.data().cells["triangle"].tolist() == [[0, 1, 3], [1, 2, 3]]
    store[h.next] = store[h.twin]
    with pytest.raises(DataError, match="face 0 is no longer a triangle"):
        mesh.data()


def closed(a, b, c, d):
    return [[a, c, b], [a, b, d], [b, c, d], [a, d, c]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"triangle": [[0, 1, 2], [0, 1, 3]]}, "faces 0 and 1 both run from vertex 0 to vertex 1"),
        ({"triangle": [[0, 1, 2], [1, 0, 3], [1, 0, 4]]}, "over two faces"),
        ({"triangle": [[0, 1, 2], [2, 3, 4]]}, "touch at vertex 2"),
        ({"triangle": closed(0, 1, 2, 3) + closed(3, 4, 5, 6)}, "touch at vertex 3"),
        ({"triangle": [*closed(0, 1, 2, 3), [1, 4, 5]]}, "touch at vertex 1"),
        ({"tetra": [[0, 1, 2, 4]]}, "needs polygons"),
    ],
)
def test_what_is_no_oriented_manifold_leaves_the_store_unchanged(cells, message):
    store, schema = Store(), halfedge_schema()
    with pytest.raises(DataError, match=message):
        halfedge.HalfEdgeMesh(store, schema, CUBE, cells)
    assert not any(relation in store for relation in schema)
