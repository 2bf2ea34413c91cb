"""Closest points, signed distances and ray casts, against NumPy."""

from __future__ import annotations

import numpy as np
import pytest
from scipy.optimize import nnls
from scipy.spatial import ConvexHull
from support.devices import eager_store
from support.seeds import seeds

from relalg import Field, Float32, Float64, Relation, Row, Vec3d, kernel, row_id
from relalg.demos.beam import beam
from relalg.domains import tetmesh, trimesh


class Vertices(trimesh.Vertices["Edges", "Tris"]): ...


class Edges(trimesh.Edges[Vertices]): ...


class Tris(trimesh.Tris[Vertices, Edges]): ...


class FineVertices(trimesh.Vertices["FineEdges", "FineTris", Float64]): ...


class FineEdges(trimesh.Edges[FineVertices]): ...


class FineTris(trimesh.Tris[FineVertices, FineEdges]): ...


class Probes(Relation):
    at: Field[Probes, Vec3d]
    way: Field[Probes, Vec3d]
    tri: Field[Probes, Float64]
    distance: Field[Probes, Float64]
    signed: Field[Probes, Float64]
    point: Field[Probes, Vec3d]
    weights: Field[Probes, Vec3d]


def keep(p, hit):
    p.tri = -1 if hit.tri is None else Float64(row_id(hit.tri))
    p.distance = Float64(hit.distance)
    p.point, p.weights = hit.point.astype(Float64), hit.weights.astype(Float64)


@kernel
def measure(p: Row[Probes], tree, real, within: float) -> None:
    keep(p, tree.closest_point(p.at.astype(real), within))
    p.signed = Float64(tree.signed_distance(p.at.astype(real), within))


@kernel
def shoot(p: Row[Probes], tree, real) -> None:
    keep(p, tree.ray_cast(p.at.astype(real), p.way.astype(real)))


def star(rng, count):
    """A closed surface with sharp spikes and creases, all of which the origin sees."""
    ways = rng.normal(size=(count, 3))
    ways = np.vstack([ways / np.linalg.norm(ways, axis=1)[:, None], np.eye(3), -np.eye(3)])
    tris = ConvexHull(ways).simplices
    tris = np.where(np.linalg.det(ways[tris])[:, None] > 0, tris, tris[:, ::-1])
    return (ways * rng.uniform(0.3, 2, (len(ways), 1))).astype(np.float32).astype(float), tris


def loaded(device, seed, points, tris, at, way=0):
    store = eager_store(device)
    schema = (FineVertices, FineEdges, FineTris) if seed % 2 else (Vertices, Edges, Tris)
    tree = trimesh.TriTree(trimesh.TriMesh(store, schema, points, tris).tris)
    probes = store.add(Probes, len(at))
    store[Probes.at], store[Probes.way] = at, way
    return store, (probes, tree, Float64 if seed % 2 else Float32)


def check_places(store, points, tris, tolerance):
    found = store[Probes.tri] >= 0
    weights, corners = (
        store[Probes.weights][found],
        points[tris[store[Probes.tri][found].astype(int)]],
    )
    assert (weights >= 0).all()
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=tolerance)
    mixed = np.einsum("ni,nij->nj", weights, corners)
    np.testing.assert_allclose(store[Probes.point][found], mixed, atol=tolerance)


def distance_to(point, corners):
    """By least squares over the cone of the corners, lifted so that the weights sum to one."""
    weights, _ = nnls(np.vstack([(corners - point).T, np.ones(3)]), [0, 0, 0, 1])
    return np.linalg.norm(weights @ corners / weights.sum() - point)


def inside_star(points, tris, at):
    cones = np.linalg.solve(points[tris].transpose(0, 2, 1), at[:, None, :, None])[..., 0]
    return ((cones >= 0).all(axis=2) & (cones.sum(axis=2) < 1)).any(axis=1)


@pytest.mark.long
@pytest.mark.slow("python")
@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(3))
def test_closest_points_and_signs(device, seed):
    rng = np.random.default_rng(seed)
    (points, tris), count = star(rng, 20), 12 if device == "python" else 200
    at = points[rng.integers(len(points), size=count)] + rng.normal(0, 0.3, (count, 3))
    is_inside = inside_star(points, tris, at)
    want = np.array([min(distance_to(p, c) for c in points[tris]) for p in at])
    if seed == 2:  # as from an STL file whose vertices were not merged
        points, tris = points[tris].reshape(-1, 3), np.arange(tris.size).reshape(-1, 3)
    store, arguments = loaded(device, seed, points, tris, at)
    tolerance = 1e-12 if seed % 2 else 1e-5
    measure(*arguments, 0.5)
    np.testing.assert_array_equal(store[Probes.tri] < 0, want >= 0.5)
    np.testing.assert_allclose(store[Probes.distance], np.minimum(want, 0.5), atol=tolerance)
    signed = np.where(want < 0.5, np.where(is_inside, -want, want), 0.5)
    np.testing.assert_allclose(store[Probes.signed], signed, atol=tolerance)
    gaps = np.linalg.norm(store[Probes.point] - at, axis=1)
    np.testing.assert_allclose(gaps[want < 0.5], want[want < 0.5], atol=tolerance)
    check_places(store, points, tris, tolerance)


@pytest.mark.long
@pytest.mark.slow
def test_signs_beside_slivers_and_at_any_scale(device):
    """Each triangle is split at a point on an edge, and a sliver closes the T-junction."""
    rng, count = np.random.default_rng(0), 30 if device == "python" else 1000
    points, tris = star(rng, 12)
    at = points[rng.integers(len(points), size=count)] + rng.normal(0, 0.3, (count, 3))
    is_inside, (a, b, c) = inside_star(points, tris, at), tris.T
    cut = len(points) + np.arange(len(tris))
    points = np.vstack([points, 0.7 * points[a] + 0.3 * points[b]])
    tris = np.hstack([[a, cut, c], [cut, b, c], [a, b, cut]]).T
    store, arguments = loaded(device, 0, points, tris, at)
    measure(*arguments, np.inf)
    np.testing.assert_array_equal(store[Probes.signed] < 0, is_inside)
    want = store[Probes.signed]
    for scale in (2.0**-40, 2.0**40):
        store[Vertices.pos], store[Probes.at] = scale * points, scale * at
        measure(*arguments, np.inf)
        np.testing.assert_allclose(store[Probes.signed] / scale, want, atol=1e-5)


@pytest.mark.slow("python")
@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(2))
def test_no_ray_escapes_through_an_edge_or_a_vertex(device, seed):
    rng = np.random.default_rng(seed)
    (points, tris), count = star(rng, 40), 40 if device == "python" else 20_000
    a, b = points[tris[rng.integers(len(tris), size=count), :2]].transpose(1, 0, 2)
    aims = a + (b - a) * rng.random((count, 1)) * rng.integers(2, size=(count, 1))
    aims[:6] = points[-6:]  # along the axes
    at = aims * rng.choice([0, 0.3, 0.9], (count, 1))
    store, arguments = loaded(device, seed, points, tris, at, 2 * (aims - at))
    shoot(*arguments)
    assert (store[Probes.tri] >= 0).all()
    tolerance = 1e-11 if seed % 2 else 2e-3
    np.testing.assert_allclose(store[Probes.distance], 0.5, atol=tolerance)
    np.testing.assert_allclose(store[Probes.point], aims, atol=tolerance)
    check_places(store, points, tris, 1e-5)


@pytest.mark.long
@pytest.mark.slow
def test_flat_triangles_and_rays_that_go_nowhere(device):
    points = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [2, 2, 2], [3, 2, 2], [4, 2, 2]])
    points, tris = np.vstack([points, [[9, 9, 9]] * 3]), np.arange(9).reshape(3, 3)
    at = [[0.25, 0.25, 1], [3.5, 2, 3], [9, 9, 11], [np.nan, 0, 0], [0.25, 0.25, 0], [0, 0, -3]]
    ways = [[0, 0, 1], [0, 0, -1], [0, 0, -1], [0, 0, 1], [0, 0, 0], [0, 0, 2]]
    store, arguments = loaded(device, 0, points, tris, at, ways)
    measure(*arguments, np.inf)
    np.testing.assert_array_equal(store[Probes.tri], [0, 1, 2, -1, 0, 0])
    np.testing.assert_allclose(store[Probes.signed], [1, 1, 2, np.inf, 0, -3], 1e-6)
    shoot(*arguments)
    np.testing.assert_array_equal(store[Probes.distance], [*[np.inf] * 5, 1.5])
    assert not store[Probes.point].any()


@pytest.mark.slow
def test_the_skin_of_a_tet_mesh_as_it_moves():
    class Nodes(tetmesh.Vertices["Links", "Tets"]): ...

    class Links(tetmesh.Edges[Nodes]): ...

    class Tets(tetmesh.Tets[Nodes, Links]): ...

    class Faces(tetmesh.Faces[Nodes, Tets]): ...

    store, (points, tets) = eager_store("cpu"), beam(3, 3, 3)
    tree = trimesh.TriTree(
        tetmesh.TetMesh(store, (Nodes, Links, Tets, Faces), points, tets).boundary_faces
    )
    probes = store.add(Probes, 400)
    store[Probes.at] = at = np.random.default_rng(0).integers(-4, 16, (400, 3)) / 2
    for scale in (1, 2):
        store[Nodes.pos] = scale * points
        measure(probes, tree, Float32, np.inf)
        out = abs(at - 1.5 * scale) - 1.5 * scale
        want = np.linalg.norm(np.maximum(out, 0), axis=1) + np.minimum(out.max(axis=1), 0)
        np.testing.assert_allclose(store[Probes.signed], want, atol=1e-5)
