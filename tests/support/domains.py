"""Fresh schemas for each domain, and brute-force answers about meshes."""

import itertools
import json
from collections import Counter
from typing import Literal

import numpy as np

from relalg import Field, Float32, Float64, Vec
from relalg.domains import grid, halfedge, hexmesh, polymesh, tetmesh, trimesh

CUBE = np.array([(*xy, z) for z in (0, 1) for xy in [(0, 0), (1, 0), (1, 1), (0, 1)]], float)
UNIFORM = {
    "triangle": (trimesh, trimesh.Tris, trimesh.TriMesh),
    "tetra": (tetmesh, tetmesh.Tets, tetmesh.TetMesh),
    "hexahedron": (hexmesh, hexmesh.Hexes, hexmesh.HexMesh),
}


def uniform_schema(kind, real=Float64):
    module, cells, _ = UNIFORM[kind]

    class V(module.Vertices["E", "C", real]):
        heat: Field["V", real]

    class E(module.Edges[V]):
        pass

    class C(cells[V, E]):
        load: Field["C", real]

    return V, E, C


def poly_schema(real=Float64, axes=3):
    size = Literal[axes]

    class V(polymesh.Vertices["E", "F", "C", real, size]):
        pass

    class E(polymesh.Edges[V, "F"]):
        pass

    class F(polymesh.Faces[V, E, "C", real, size]):
        pass

    class C(polymesh.Cells[V, F, real, size]):
        gap: Field["C", Vec[size, real]]
        spread: Field["C", real]

    return V, E, F, C


def halfedge_schema(real=Float64):
    class V(halfedge.Vertices["H", real]):
        turns: Field["V", real]

    class H(halfedge.HalfEdges[V, "H", "F"]):
        pass

    class F(halfedge.Faces[H]):
        pass

    return V, H, F


def grid_schema(axes, periodic=False, real=Float32):
    cells, vertices, duals = (getattr(grid, f"{n}{axes}") for n in ("Cells", "Vertices", "Duals"))

    class C(cells[real], periodic=periodic):
        q: Field["C", real]

    class V(vertices[real], periodic=periodic):
        q: Field["V", real]

    class D(duals, periodic=periodic):
        q: Field["D", real]

    return C, V, D


def facts_of(meshes, name):
    return json.loads((meshes / "facts.json").read_text())[name]


def hex_box(*shape):
    points = np.array(list(np.ndindex(*np.add(shape, 1))), float)
    corners = np.array(list(np.ndindex(*shape)))[:, None] + CUBE.astype(int)
    return points, np.ravel_multi_index(tuple(corners.T), np.add(shape, 1)).T


def sides_of(polygon):
    return list(itertools.pairwise([*polygon, polygon[0]]))


def rim_of(polygons):
    """The sides that one polygon has."""
    uses = Counter(frozenset(side) for polygon in polygons for side in sides_of(polygon))
    return {side for side, count in uses.items() if count == 1}
