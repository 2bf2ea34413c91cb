"""The first hit of 256 x 256 camera rays on koala.obj (99,994 triangles). All trees are built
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
    Struct,
    Vec3f,
    argmin,
    cross,
    dot,
    io,
    join,
    kernel,
    maximum,
    minimum,
)

R, FAR, STEPS, CHECK_STEPS, OUTLIERS = (
    256,
    10.0,
    1,
    1,
    1e-3,
)  # rays that graze an edge may go either way
MESHES = Path(os.environ.get("MESHES", Path(__file__).resolve().parents[3] / "shared" / "meshes"))
F = np.float32
wp.config.log_level = wp.LOG_ERROR


class Tris(Relation):
    p: Field[Tris, tuple[Vec3f, Vec3f, Vec3f]]


class Rays(Relation):
    start: Field[Rays, Vec3f]
    way: Field[Rays, Vec3f]
    t: Field[Rays, Float32]
    hit: Field[Rays, Row[Tris] | None]


class Line(Struct):  # a Box3 round a ray would hold most of the mesh
    start: Vec3f
    over: Vec3f

    def overlaps(self, box):
        a, b = (box.lo - self.start) * self.over, (box.hi - self.start) * self.over
        return max(max(minimum(a, b)), 0) <= min(maximum(a, b))

    def union(self, other):
        return self  # never used under Scan

    @property
    def centre(self):
        return self.start


@kernel
def forget(r: Row[Rays]) -> None:
    r.t, r.hit = FAR, None


@join
def shoot(r: Row[Rays], tri: Row[Tris]) -> None:
    e1, e2, s = tri.p[1] - tri.p[0], tri.p[2] - tri.p[0], r.start - tri.p[0]
    h, q = cross(r.way, e2), cross(s, e1)
    k = 1 / dot(e1, h)
    u, v, t = k * dot(s, h), k * dot(r.way, q), k * dot(e2, q)
    if u >= 0 and v >= 0 and u + v <= 1 and t > 0:
        with argmin(Rays.t, r, t):
            r.hit = tri


def with_relalg(corners, start, way):
    store = Store()
    tris, rays = store.add(Tris, len(corners)), store.add(Rays, len(way))
    store[Tris.p], store[Rays.start], store[Rays.way] = corners, start, way
    cast = shoot.using(Scan(lambda r: Line(r.start, 1 / r.way)), BVH(lambda t: Box3.around(*t.p)))

    def step():
        forget(rays)
        cast(rays, tris)

    return step, lambda: store[Rays.t]


@nb.njit(inline="always")
def enter(box, n, o, inv, best):
    near, far = F(0), best
    for k in range(3):
        a, b = (box[n, k] - o[k]) * inv[k], (box[n, k + 3] - o[k]) * inv[k]
        near, far = max(near, min(a, b)), min(far, max(a, b))
    return near if near <= far else F(1e30)


@nb.njit(inline="always")
def cr(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@nb.njit(inline="always")
def dt(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@nb.njit(inline="always")
def sub(a, b):
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@nb.njit(fastmath=True, error_model="numpy")
def trace(box, node, tri, start, way, out, hit, stack, th, T):
    for line in range(th, R, T):
        for r in range(line * R, line * R + R):
            o, d = (start[r, 0], start[r, 1], start[r, 2]), (way[r, 0], way[r, 1], way[r, 2])
            inv, best, which, top = (F(1) / d[0], F(1) / d[1], F(1) / d[2]), F(FAR), -1, 1
            stack[0] = 0
            while top:
                top -= 1
                first, count = node[stack[top], 0], node[stack[top], 1]
                for i in range(first, first + count):
                    p = (tri[i, 0], tri[i, 1], tri[i, 2])
                    e1, e2, s = (
                        sub((tri[i, 3], tri[i, 4], tri[i, 5]), p),
                        sub((tri[i, 6], tri[i, 7], tri[i, 8]), p),
                        sub(o, p),
                    )
                    h, q = cr(d, e2), cr(s, e1)
                    k = F(1) / dt(e1, h)
                    u, v, t = k * dt(s, h), k * dt(d, q), k * dt(e2, q)
                    if u >= 0 and v >= 0 and u + v <= 1 and 0 < t < best:
                        best, which = t, i
                if count == 0:
                    a, b = enter(box, first, o, inv, best), enter(box, first + 1, o, inv, best)
                    if max(a, b) < F(1e30):
                        stack[top] = first + (a <= b)
                        top += 1
                    if min(a, b) < F(1e30):
                        stack[top] = first + (a > b)
                        top += 1
            out[r], hit[r] = best, which


@nb.njit(parallel=True)
def nb_step(box, node, tri, start, way, out, hit, stacks):
    for th in nb.prange(len(stacks)):
        trace(box, node, tri, start, way, out, hit, stacks[th], np.int64(th), len(stacks))


@wp.kernel
def wp_step(
    mesh: wp.uint64,
    start: wp.array(dtype=wp.vec3),
    way: wp.array(dtype=wp.vec3),
    out: wp.array(dtype=float),
):
    r = wp.tid()
    found = wp.mesh_query_ray(mesh, start[r], way[r], FAR)
    out[r] = wp.where(found.result, found.t, FAR)


def make():
    data = io.read(MESHES / "koala.obj")
    points, faces = np.array(data.points), np.array(data.cells["triangle"])
    points = ((points - (points.min(0) + points.max(0)) / 2) / np.ptp(points, axis=0).max()).astype(
        F
    )
    x, y = (np.mgrid[:R, :R].reshape(2, -1) + 0.5) / R - 0.5
    eye = np.array([0.9, 0.5, 1.7])
    way = np.c_[x, y, 0 * x] - eye
    way, start = (
        (way / np.linalg.norm(way, axis=1)[:, None]).astype(F),
        np.tile(eye, (R * R, 1)).astype(F),
    )
    box, node, order = build(points[faces])
    state = (
        box,
        node,
        points[faces][order].reshape(-1, 9),
        start,
        way,
        np.zeros(R * R, F),
        np.zeros(R * R, np.int32),
        np.zeros((nb.get_num_threads(), 96), np.uint32),
    )
    mesh = wp.Mesh(
        wp.array(points, wp.vec3, device="cpu"), wp.array(faces.ravel(), wp.int32, device="cpu")
    )
    args = [
        wp.array(start, wp.vec3, device="cpu"),
        wp.array(way, wp.vec3, device="cpu"),
        wp.zeros(R * R, float, device="cpu"),
    ]
    return {
        "relalg": with_relalg(points[faces], start, way),
        "numba": (lambda: nb_step(*state), lambda: state[5]),
        "warp": (lambda: wp.launch(wp_step, R * R, [mesh.id, *args], device="cpu"), args[2].numpy),
    }
