"""A box of triangles, tets or hexes with marked faces, and what is known of those."""

import itertools

import numpy as np
import pytest

from relalg import Float64, dot, io, kernel
from support.domains import UNIFORM, hex_box, uniform_schema


def with_faces(kind, real=Float64):
    v, e, c = uniform_schema(kind)

    class F(UNIFORM[kind][0].Faces[v, c, real]): ...

    return v, e, c, F


def box(kind):
    """A box of sides 2, 3 and 1, less its third axis for triangles, with half its cells mirrored.

    The group "end" marks the faces at x = 2, and "middle" those at x = 1.
    """
    random, (points, cells) = np.random.default_rng(0), hex_box(2, 3, 1)
    mirror, marker, size = [4, 5, 6, 7, 0, 1, 2, 3], "quad", 4
    if kind == "tetra":
        paths = [(1, 2), (1, 5), (3, 2), (3, 7), (4, 5), (4, 7)]
        cells = cells[:, [(0, a, b, 6) for a, b in paths]].reshape(-1, 4)
        mirror, marker, size = [1, 0, 2, 3], "triangle", 3
    elif kind == "triangle":
        cells = cells[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
        points[:, 2] = 0
        mirror, marker, size = [1, 0, 2], "line", 2
    cells = np.where(random.random((len(cells), 1)) < 0.5, cells[:, mirror], cells)
    subsets = {part for cell in cells for part in itertools.combinations(sorted(cell), size)}
    markers = random.permuted([part for part in subsets if np.ptp(points[part, 0]) == 0], axis=1)
    x = points[markers[:, 0], 0]
    groups = {
        "end": {marker: np.flatnonzero(x == 2)},
        "middle": {marker: np.flatnonzero(x == 1)},
        "body": {kind: np.arange(len(cells))},
    }
    return io.MeshData(points=points, cells={marker: markers, kind: cells}, groups=groups)


@kernel
def outflow(f):
    f.inside.load += f.area * dot(f.normal, f.center)
    for v in f.v:
        v.heat += f.area / len(f.v)


def check_faces(store, kind):
    data, (v, _, c, f) = box(kind), (schema := with_faces(kind))
    mesh, axes = UNIFORM[kind][0].load(store, schema, data), 2 if kind == "triangle" else 3
    end, middle = mesh.groups["end"].faces.ids(), mesh.groups["middle"].faces.ids()
    normals, areas, corners = store[f.normal], store[f.area], data.points[store[f.v]]
    assert (corners[end, :, 0] == 2).all()
    assert np.allclose(normals[end], [1, 0, 0])
    assert [areas[end].sum(), areas[middle].sum()] == pytest.approx([3, 3])
    assert not len(mesh.groups["body"].faces)
    assert np.array_equal((store.all(f) - mesh.boundary_faces).ids(), middle)
    assert np.array_equal(np.flatnonzero(store[f.outside] >= 0), middle)

    centers = data.points[data.cells[kind]].mean(axis=1)
    assert np.allclose(store[f.center], corners.mean(axis=1))
    assert ((corners[:, 0] - centers[store[f.inside]]) * normals).sum(axis=1).min() > 0
    assert ((centers[store[f.outside]] - corners[:, 0]) * normals).sum(axis=1)[middle].min() > 0
    second = [0, 0, 1] if axes == 2 else corners[:, 2] - corners[:, 0]
    assert (np.cross(corners[:, 1] - corners[:, 0], second) * normals).sum(axis=1).min() > 0

    outflow(mesh.boundary_faces)
    assert store[c.load].sum() == pytest.approx(axes * 6)  # by the divergence theorem
    assert store[v.heat].sum() == pytest.approx(10 if axes == 2 else 22)
    assert np.array_equal(np.flatnonzero(store[v.heat]), mesh.boundary.ids())
