"""Distance from 20,000 points to koala.obj, within a tenth of its size. All trees are built
beforehand.
"""

from __future__ import annotations

import os
from pathlib import Path

import numba as nb
import numpy as np
import warp as wp
from _bvh import build

from relalg import (
    BVH,
    Box3,
    Field,
    Float32,
    Relation,
    Row,
    Scan,
    Store,
    Vec3f,
    clamp,
    cross,
    dot,
    io,
    join,
    kernel,
    minimum,
)

N, REACH, STEPS, CHECK_STEPS, TOL = 20_000, 0.1, 1, 1, 1e-3
MESHES = Path(os.environ.get("MESHES", Path(__file__).resolve().parents[3] / "shared" / "meshes"))
F = np.float32
wp.config.log_level = wp.LOG_ERROR


class Tris(Relation):
    p: Field[Tris, tuple[Vec3f, Vec3f, Vec3f]]


class Probes(Relation):
    pos: Field[Probes, Vec3f]
    d2: Field[Probes, Float32]


def to_side(e, s):
    r = s - e * clamp(dot(s, e) / dot(e, e), 0.0, 1.0)
    return dot(r, r)


@kernel
def forget(q: Row[Probes]) -> None:
    q.d2 = REACH**2


@join
def measure(q: Row[Probes], t: Row[Tris]) -> None:
    sides = [(t.p[(i + 1) % 3] - t.p[i], q.pos - t.p[i]) for i in range(3)]
    n = cross(sides[0][0], sides[1][0])
    if all(dot(cross(e, s), n) > 0 for e, s in sides):
        d2 = dot(sides[0][1], n) ** 2 / dot(n, n)
    else:
        d2 = min(to_side(e, s) for e, s in sides)
    q.d2 = minimum(q.d2, d2)


def with_relalg(corners, pos):
    store = Store()
    tris, probes = store.add(Tris, len(corners)), store.add(Probes, N)
    store[Tris.p], store[Probes.pos] = corners, pos
    search = measure.using(
        Scan(lambda q: Box3.around(q.pos, margin=REACH)), BVH(lambda t: Box3.around(*t.p))
    )

    def step():
        forget(probes)
        search(probes, tris)

    return step, lambda: np.sqrt(store[Probes.d2])


@nb.njit(inline="always")
def cr(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@nb.njit(inline="always")
def dt(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@nb.njit(inline="always")
def sub(a, b):
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@nb.njit(inline="always")
def gap(box, n, o):
    total = F(0)
    for k in range(3):
        d = max(box[n, k] - o[k], o[k] - box[n, k + 3], F(0))
        total += d * d
    return total


@nb.njit(inline="always")
def side(e, s):
    t = min(max(dt(s, e) / dt(e, e), F(0)), F(1))
    r = (s[0] - t * e[0], s[1] - t * e[1], s[2] - t * e[2])
    return dt(r, r)


@nb.njit(fastmath=True, error_model="numpy")
def descend(box, node, tri, pos, out, stack, lo, hi):
    for r in range(lo, hi):
        o, best, top = (pos[r, 0], pos[r, 1], pos[r, 2]), F(REACH**2), 1
        stack[0] = 0
        while top:
            top -= 1
            if gap(box, stack[top], o) >= best:
                continue
            first, count = node[stack[top], 0], node[stack[top], 1]
            for i in range(first, first + count):
                a, b, c = (
                    (tri[i, 0], tri[i, 1], tri[i, 2]),
                    (tri[i, 3], tri[i, 4], tri[i, 5]),
                    (tri[i, 6], tri[i, 7], tri[i, 8]),
                )
                e0, e1, e2, s0, s1, s2 = (
                    sub(b, a),
                    sub(c, b),
                    sub(a, c),
                    sub(o, a),
                    sub(o, b),
                    sub(o, c),
                )
                n = cr(e0, e1)
                if (dt(cr(e0, s0), n) > 0) & (dt(cr(e1, s1), n) > 0) & (dt(cr(e2, s2), n) > 0):
                    best = min(best, dt(s0, n) * dt(s0, n) / dt(n, n))
                else:
                    best = min(best, side(e0, s0), side(e1, s1), side(e2, s2))
            if count == 0:
                swap = gap(box, first, o) <= gap(box, first + 1, o)
                stack[top], stack[top + 1] = first + swap, first + 1 - swap
                top += 2
        out[r] = best


@nb.njit(parallel=True)
def nb_step(box, node, tri, pos, out, stacks):
    T = len(stacks)
    for t in nb.prange(T):
        descend(box, node, tri, pos, out, stacks[t], t * N // T, (t + 1) * N // T)


@wp.kernel
def wp_step(mesh: wp.uint64, pos: wp.array(dtype=wp.vec3), out: wp.array(dtype=float)):
    r = wp.tid()
    found = wp.mesh_query_point_no_sign(mesh, pos[r], REACH)
    out[r] = REACH
    if found.result:
        out[r] = wp.length(wp.mesh_eval_position(mesh, found.face, found.u, found.v) - pos[r])


def make():
    data = io.read(MESHES / "koala.obj")
    points, faces = np.array(data.points), np.array(data.cells["triangle"])
    points = ((points - (points.min(0) + points.max(0)) / 2) / np.ptp(points, axis=0).max()).astype(
        F
    )
    pos = np.random.default_rng(0).uniform(points.min(0), points.max(0), (N, 3)).astype(F)
    box, node, order = build(points[faces])
    state = (
        box,
        node,
        points[faces][order].reshape(-1, 9),
        pos,
        np.zeros(N, F),
        np.zeros((nb.get_num_threads(), 96), np.uint32),
    )
    mesh = wp.Mesh(
        wp.array(points, wp.vec3, device="cpu"), wp.array(faces.ravel(), wp.int32, device="cpu")
    )
    args = [wp.array(pos, wp.vec3, device="cpu"), wp.zeros(N, float, device="cpu")]
    return {
        "relalg": with_relalg(points[faces], pos),
        "numba": (lambda: nb_step(*state), lambda: np.sqrt(state[4])),
        "warp": (lambda: wp.launch(wp_step, N, [mesh.id, *args], device="cpu"), args[1].numpy),
    }
