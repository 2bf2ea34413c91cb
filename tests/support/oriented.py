"""Fresh schemas for oriented meshes, and the exterior derivatives as kernels."""

from typing import Literal

import numpy as np

from relalg import Field, Float32, kernel
from relalg.domains import oriented

FACES = {"triangle": oriented.Tris, "quad": oriented.Quads, "mixed": oriented.Polygons}
SOLIDS = {"tetra": (oriented.Tets, "triangle"), "hexahedron": (oriented.Hexes, "quad")}


def oriented_schema(kind, real=Float32, axes=3):
    solid, face = SOLIDS.get(kind, (None, kind))
    size = Literal[axes]

    class V(oriented.Vertices["E", real, size]):
        u: Field["V", real]

    class E(oriented.Edges[V, "F"]):
        u: Field["E", real]

    class F(FACES[face][V, E]):
        u: Field["F", real]

    if solid is None:
        return V, E, F

    class C(solid[V, E, F]):
        u: Field["C", real]

    return V, E, F, C


@kernel
def grad(e):
    e.u = e.head.u - e.tail.u


@kernel
def curl(f):
    f.u = sum(sign * edge.u for edge, sign in f.edges if edge is not None)


@kernel
def div(c):
    c.u = sum(sign * face.u for face, sign in c.faces)


@kernel
def grad_transposed(v):
    v.u = sum(e.sign_of(v) * e.u for e in v.edges)


@kernel
def curl_transposed(e):
    e.u = sum(f.sign_of(e) * f.u for f in e.faces)


@kernel
def div_transposed(f, faces):
    f.u = sum(c.sign_of(f) * c.u for c in faces.inverse(f))


def check_derivatives(store, schema):
    """dd = 0 exactly on whole numbers, and the queries give each derivative's transpose."""
    random, sets = np.random.default_rng(0), [store.all(x) for x in schema]
    up = [grad, curl, div][: len(schema) - 1]
    down = [grad_transposed, curl_transposed, lambda rows: div_transposed(rows, schema[3].f)]
    for k, d in enumerate(up):
        low, high = schema[k].u, schema[k + 1].u
        store[low] = x = random.integers(-9, 10, len(sets[k]))
        d(sets[k + 1])
        dx = store[high].astype(int)
        assert dx.any()
        if k + 1 < len(up):
            up[k + 1](sets[k + 2])
            assert not store[schema[k + 2].u].any()
        store[high] = y = random.integers(-9, 10, len(sets[k + 1]))
        down[k](sets[k])
        assert dx @ y == x @ store[low].astype(int)
