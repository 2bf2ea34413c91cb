"""The 24 x 24 Float64 stiffness matrices of 20,000 elastic trilinear hexahedra, by 8-point
quadrature.
"""

import itertools
from typing import Literal

import numba as nb
import numpy as np

from relalg import (
    Array,
    Field,
    Float64,
    Mat,
    Mat3d,
    Relation,
    Row,
    Store,
    Vec3d,
    det,
    dot,
    inv,
    kernel,
    outer,
)

SHAPE, LAMBDA, MU, STEPS, CHECK_STEPS, TOL = (40, 25, 20), 1.5, 1.0, 1, 1, 1e-11
CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))


def shape_gradients():
    """[q, a, k] is the slope of shape function a along reference axis k, at Gauss point q."""
    signs = 2.0 * CORNERS - 1
    factors = 1 + signs[:, None] / np.sqrt(3) * signs
    return signs * factors.prod(axis=2, keepdims=True) / factors / 8


DN = shape_gradients()
Stiffness = Mat[Literal[24], Literal[24], Float64]


class Nodes(Relation):
    pos: "Field[Nodes, Vec3d]"


class Hexes(Relation):
    nodes: "Field[Hexes, Array[Literal[8], Row[Nodes]]]"
    K: "Field[Hexes, Stiffness]"


@kernel
def integrate(e: Row[Hexes]) -> None:
    K = Stiffness(0)
    for q in range(8):
        slopes = [Vec3d(DN[q, a, 0], DN[q, a, 1], DN[q, a, 2]) for a in range(8)]
        J = Mat3d(0)
        for a in range(8):
            J += outer(slopes[a], e.nodes[a].pos)
        weight, back = det(J), inv(J)
        g = [back @ slope for slope in slopes]
        for a in range(8):
            for b in range(8):
                for i in range(3):
                    for j in range(3):
                        K[3 * a + i, 3 * b + j] += weight * (
                            LAMBDA * g[a][i] * g[b][j] + MU * g[a][j] * g[b][i]
                        )
                    K[3 * a + i, 3 * b + i] += weight * MU * dot(g[a], g[b])
    e.K = K


def with_relalg(pos, nodes):
    store = Store()
    store.add(Nodes, len(pos))
    hexes = store.add(Hexes, len(nodes))
    store[Nodes.pos], store[Hexes.nodes] = pos, nodes
    return lambda: integrate(hexes), lambda: store[Hexes.K]


@nb.njit(inline="always")
def cr(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@nb.njit(inline="always")
def tangent(pos, nodes, e, q, k):
    x = y = z = 0.0
    for a in range(8):
        n, s = nodes[e, a], DN[q, a, k]
        x += s * pos[n, 0]
        y += s * pos[n, 1]
        z += s * pos[n, 2]
    return x, y, z


@nb.njit(fastmath=True, error_model="numpy")
def elements(pos, nodes, K, work, lo, hi):
    g, wg, P = (
        work[:192],
        work[192:384],
        work[384:],
    )  # gradients, weighted ones, and their summed products
    for e in range(lo, hi):
        for q in range(8):
            r, s, t = (
                tangent(pos, nodes, e, q, 0),
                tangent(pos, nodes, e, q, 1),
                tangent(pos, nodes, e, q, 2),
            )
            c0, c1, c2 = cr(s, t), cr(t, r), cr(r, s)
            over = 1 / (r[0] * c0[0] + r[1] * c0[1] + r[2] * c0[2])
            for a in range(8):
                for i in range(3):
                    value = c0[i] * DN[q, a, 0] + c1[i] * DN[q, a, 1] + c2[i] * DN[q, a, 2]
                    wg[24 * q + 3 * a + i], g[24 * q + 3 * a + i] = value, value * over
        for m in range(24):
            for n in range(24):
                total = 0.0
                for q in range(8):
                    total += wg[24 * q + m] * g[24 * q + n]
                P[24 * m + n] = total
        out = K[e]
        for a in range(8):
            for b in range(8):
                o = 72 * a + 3 * b
                shear = MU * (P[o] + P[o + 25] + P[o + 50])
                for i in range(3):
                    for j in range(3):
                        value = LAMBDA * P[o + 24 * i + j] + MU * P[o + 24 * j + i]
                        out[o + 24 * i + j] = value + shear if i == j else value


@nb.njit(parallel=True)
def nb_step(pos, nodes, K, work):
    T, n = len(work), len(nodes)
    for t in nb.prange(T):
        elements(pos, nodes, K, work[t], t * n // T, (t + 1) * n // T)


def make():
    sizes = np.array(SHAPE) + 1
    lattice = np.indices(sizes).reshape(3, -1).T
    pos = np.ascontiguousarray(lattice + np.random.default_rng(0).uniform(-0.2, 0.2, lattice.shape))
    corners = np.indices(SHAPE).reshape(3, -1).T[:, None] + CORNERS
    nodes = np.ravel_multi_index(np.moveaxis(corners, -1, 0), sizes).astype(np.uint32, order="C")
    K, work = np.zeros((len(nodes), 576)), np.zeros((nb.get_num_threads(), 960))
    return {
        "relalg": with_relalg(pos, nodes),
        "numba": (lambda: nb_step(pos, nodes, K, work), lambda: K.reshape(-1, 24, 24)),
    }
