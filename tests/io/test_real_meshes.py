"""The readers agree with counts and measures that were computed independently."""

import hashlib
import itertools
import json

import numpy as np
import pytest

from relalg import io

NAMES = [
    *("20mm-xyz-cube.stl", "bar2k.node", "beams.msh", "cube_cylinder.mesh", "cuubat.msh"),
    *("cycloidal.ply", "hemisphere.off", "koala.obj", "matrix_fiber.mesh", "quadknot.obj"),
    *("mesh_NACA0012_inv.su2", "spot.obj", "square_triquad.mesh"),
    "turtle-volumetric-homogeneous.veg",
]
ABOUT_THE_FACTS = {"second_reader", "relative_difference_between_methods", "sha256"}
FACES = {
    "tetra": [[0, 2, 1], [0, 1, 3], [1, 2, 3], [0, 3, 2]],
    "hexahedron": [
        *([0, 3, 2, 1], [4, 5, 6, 7], [0, 1, 5, 4]),
        *([1, 2, 6, 5], [2, 3, 7, 6], [3, 0, 4, 7]),
    ],
}
SQUARE = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
CUBE = np.array([(x, y, z) for z in (-1, 1) for x, y in SQUARE])


def repeats(rows):
    """How often each distinct row occurs."""
    rows = rows[np.lexsort(rows.T)]
    return np.diff(np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(axis=1), True]))


def sides(polygons):
    return np.stack([polygons, np.roll(polygons, -1, axis=1)], axis=-1).reshape(-1, 2)


def volumes(corners):
    if corners.shape[1] == 4:
        return np.linalg.det(corners[:, 1:] - corners[:, :1]) / 6
    total = 0
    for gauss in CUBE / np.sqrt(3):
        factors = 1 + CUBE * gauss
        gradients = CUBE * factors.prod(axis=1, keepdims=True) / factors / 8
        total += np.linalg.det(np.einsum("nci,cj->nij", corners, gradients))
    return total


def measure(mesh):
    points = np.pad(mesh.points, ((0, 0), (0, 3 - mesh.points.shape[1])))
    found = {
        "vertices": len(points),
        "coincident_vertices": len(points) - len(repeats(points)),
        "cells": {kind: len(cells) for kind, cells in mesh.cells.items()},
        "cells_per_tag": {
            name: count
            for name, group in mesh.groups.items()
            if (count := sum(len(group[kind]) for kind in group.keys() - {"vertex"}))
        },
    }
    if solids := FACES.keys() & mesh.cells.keys():
        (kind,) = solids
        top = [mesh.cells[kind]]
        faces = top[0][:, FACES[kind]].reshape(-1, len(FACES[kind][0]))
        edges, facets = sides(faces), repeats(np.sort(faces))
        signed = volumes(points[top[0]])
        found["faces"] = len(facets)
        found["negatively_oriented_cells"] = (signed < 0).sum()
        found["volume"] = signed.sum()
    else:
        top = [cells for kind, cells in mesh.cells.items() if kind != "line"]
        edges = np.concatenate([sides(cells) for cells in top])
        facets = repeats(np.sort(edges))
        found["consistently_oriented"] = repeats(edges).max() == 1
        found["area"] = found["area_fan"] = found["enclosed_volume"] = 0
        for cells in top:
            apex, spokes = points[cells[:, :1]], points[cells[:, 1:]] - points[cells[:, :1]]
            fan = np.cross(spokes[:, :-1], spokes[:, 1:]) / 2
            found["area"] += np.linalg.norm(fan.sum(axis=1), axis=-1).sum()
            found["area_fan"] += np.linalg.norm(fan, axis=-1).sum()
            found["enclosed_volume"] += (fan * apex).sum() / 3
    used = np.unique(np.concatenate([cells.ravel() for cells in top]))
    found["unreferenced_vertices"] = len(points) - len(used)
    found["edges"] = len(repeats(np.sort(edges)))
    found["boundary_facets"] = (facets == 1).sum()
    found["nonmanifold_facets"] = (facets > 2).sum()
    return found


def test_every_file_is_checked(meshes):
    facts = json.loads((meshes / "facts.json").read_text())
    assert sorted(facts) == sorted(NAMES)
    digests = dict(itertools.chain(*(entry["sha256"].items() for entry in facts.values())))
    assert {path.name for path in meshes.iterdir()} == {*digests, "facts.json", "README.md"}
    for name, digest in digests.items():
        assert hashlib.sha256((meshes / name).read_bytes()).hexdigest() == digest


@pytest.mark.parametrize("name", NAMES)
def test_a_real_mesh_matches_all_its_facts(meshes, name):
    facts = json.loads((meshes / "facts.json").read_text())[name]
    found = measure(io.read(meshes / name))
    for key in facts.keys() - ABOUT_THE_FACTS:
        expected = facts[key]
        if isinstance(expected, float):
            expected = pytest.approx(expected, rel=1e-10, abs=0)
        assert found[key] == expected, key
