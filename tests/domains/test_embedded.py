import numpy as np
import pytest
from support.devices import COMPILED
from support.domains import uniform_schema

from relalg import DataError, Float32, Float64, SchemaError, Store, io
from relalg.demos.beam import beam
from relalg.domains import embedded, tetmesh

pytestmark = pytest.mark.devices(*COMPILED)


def surface_schema(tets, real=Float64):
    class V(embedded.Vertices["E", "T", tets, real]):
        pass

    class E(embedded.Edges[V]):
        pass

    class T(embedded.Tris[V, E]):
        pass

    return V, E, T


def caged(device, points, tets, real=Float64):
    store, schema = Store(device), uniform_schema("tetra", real)
    return store, schema, tetmesh.TetMesh(store, schema, points, tets)


@pytest.mark.parametrize(
    ("coarse", "fine"), [(Float64, Float64), (Float32, Float32), (Float64, Float32)]
)
def test_a_real_surface_follows_its_cage(meshes, coarse, fine, device):
    points, tets = beam(3, 4, 4)
    points = (points / [3, 4, 4]) ** 2 * 2.5 - 1.2  # tets of many sizes
    store, (node, _, tet), cage = caged(device, points, tets, coarse)
    v, e, t = surface_schema(tet, fine)
    surface = embedded.load(store, (v, e, t), cage, meshes / "spot.obj")
    rest = io.read(meshes / "spot.obj").points
    assert store[v.weights].min() > -1e-6
    assert np.allclose(store[v.weights].sum(axis=1), 1)
    turn = np.random.default_rng(0).normal(size=(3, 3))
    store[node.pos] = points @ turn + 2
    surface.update()
    assert np.allclose(surface.data().points, rest @ turn + 2, atol=1e-5)
    assert (len(surface.tris), len(surface.edges), len(surface.boundary)) == (5856, 17568, 0)


@pytest.mark.parametrize("real", [Float32, Float64])
def test_the_cages_own_vertices_are_inside_it(meshes, real, device):
    data = io.read(meshes / "turtle-volumetric-homogeneous.veg")
    store, (_, _, tet), cage = caged(device, data.points, data.cells["tetra"], real)
    v, e, t = surface_schema(tet)
    embedded.Surface(store, (v, e, t), cage, data.points, [[0, 1, 2]])
    heaviest = store[tet.v][store[v.tet], store[v.weights].argmax(axis=1)]
    assert heaviest.tolist() == list(range(len(data.points)))


def test_a_point_outside_needs_reach(device):
    store, (_, _, tet), cage = caged(device, *beam(2, 1, 1))
    schema, points = surface_schema(tet), [[0.5, 0.5, 0.5], [2.25, 0.3, 0.6], [1, 1, 0]]
    for reach in (0, 0.2):
        with pytest.raises(DataError, match=r"point 1, .* outside"):
            embedded.Surface(store, schema, cage, points, [[0, 1, 2]], reach=reach)
    with pytest.raises(DataError, match="reach is"):
        embedded.Surface(store, schema, cage, points, [[0, 1, 2]], reach=-1)
    assert not any(relation in store for relation in schema)
    embedded.Surface(store, schema, cage, points, [[0, 1, 2]], reach=0.3).update()
    assert np.allclose(store[schema[0].pos], points)


def test_another_cage_is_refused(device):
    store, (_, _, tet), cage = caged(device, *beam(1, 1, 1))
    other = tetmesh.TetMesh(store, uniform_schema("tetra"), *beam(1, 1, 1))
    schema = surface_schema(tet)
    for where, home in [(store, other), (Store(), cage)]:
        with pytest.raises(SchemaError):
            embedded.Surface(where, schema, home, np.eye(3), [[0, 1, 2]])
    assert schema[0] not in store
