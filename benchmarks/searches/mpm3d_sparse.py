"""MLS-MPM fluid, a million particles in random order, in 1% of a sparse 1024^3 grid.

Each step begins with no active cell, so memory follows the particles.
"""

import itertools

import numpy as np

from relalg import (
    Field,
    Float32,
    Grid3,
    Int32,
    Mat3f,
    Relation,
    Row,
    Store,
    Vec3f,
    Vec3i,
    floor,
    index,
    kernel,
    locate,
    outer,
    trace,
)

N, G, DT, E, STEPS, CHECK_STEPS, TOL = 1_000_000, 1024, 1.25e-5, 400.0, 1, 3, 5e-4
DX = 1 / G
SIDE = 0.01 ** (1 / 3)


class Nodes(Grid3, sparse=True):
    vel: "Field[Nodes, Vec3f]"
    mass: "Field[Nodes, Float32]"


class Points(Relation):
    pos: "Field[Points, Vec3f]"
    vel: "Field[Points, Vec3f]"
    C: "Field[Points, Mat3f]"
    J: "Field[Points, Float32]"


def around(pos):
    base = floor(pos * G - 0.5)
    f = pos * G - base
    w = [0.5 * (1.5 - f) * (1.5 - f), 0.75 - (f - 1) * (f - 1), 0.5 * (f - 0.5) * (f - 0.5)]
    for i, j, k in itertools.product(range(3), repeat=3):
        yield (
            locate(Nodes, base.astype(Int32) + Vec3i(i, j, k)),
            w[i].x * w[j].y * w[k].z,
            (Vec3f(i, j, k) - f) * DX,
        )


@kernel
def to_grid(p: Row[Points]) -> None:
    A = p.C + Mat3f.identity() * (-DT * 4 * E * G * G * (p.J - 1))
    for n, w, way in around(p.pos):
        n.vel += w * (p.vel + A @ way)
        n.mass += w


@kernel
def on_grid(n: Row[Nodes]) -> None:
    if n.mass > 0:
        v = n.vel / n.mass + Vec3f(0, -9.8 * DT, 0)
        for k in range(3):
            if (index(n)[k] < 3 and v[k] < 0) or (index(n)[k] > G - 4 and v[k] > 0):
                v[k] = 0
        n.vel = v


@kernel
def from_grid(p: Row[Points]) -> None:
    v, C = Vec3f(0), Mat3f(0)
    for n, w, way in around(p.pos):
        v += w * n.vel
        C += outer(w * n.vel, way)
    p.vel, p.C = v, C * (4.0 * G * G)
    p.pos += DT * v
    p.J *= 1 + DT * trace(p.C)


def with_relalg(pos, vel):
    store = Store()
    nodes, points = store.add(Nodes, (G, G, G)), store.add(Points, len(pos))
    store[Points.pos], store[Points.vel], store[Points.J] = pos, vel, 1

    def step():
        store.delete(nodes)
        to_grid(points)
        on_grid(nodes)
        from_grid(points)

    return step, lambda: store[Points.vel]


def with_taichi(pos, vel):
    import taichi as ti

    ti.init(arch=ti.cpu, offline_cache=False, log_level=ti.ERROR)
    x, v = ti.Vector.field(3, ti.f32, len(pos)), ti.Vector.field(3, ti.f32, len(pos))
    C, J = ti.Matrix.field(3, 3, ti.f32, len(pos)), ti.field(ti.f32, len(pos))
    gv, gm = ti.Vector.field(3, ti.f32), ti.field(ti.f32)
    blocks = ti.root.pointer(ti.ijk, G // 64).pointer(ti.ijk, 8)
    blocks.dense(ti.ijk, 8).place(gv, gm)  # leaves of 4^3 or 16^3 are slower
    x.from_numpy(pos)
    v.from_numpy(vel)
    J.fill(1)

    @ti.func
    def shape(at):
        base = ti.cast(at * G - 0.5, ti.i32)
        f = at * G - base
        rows = [0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2]
        return base, f, ti.Matrix.rows(rows)

    @ti.kernel
    def go():
        for p in x:
            base, f, s = shape(x[p])
            A = C[p] + ti.Matrix.identity(ti.f32, 3) * (-DT * 4 * E * G * G * (J[p] - 1))
            for o in ti.static(ti.grouped(ti.ndrange(3, 3, 3))):
                w = s[o[0], 0] * s[o[1], 1] * s[o[2], 2]
                gv[base + o] += w * (v[p] + A @ ((o - f) * DX))
                gm[base + o] += w
        for n in ti.grouped(gm):
            if gm[n] > 0:
                u = gv[n] / gm[n] + ti.Vector([0, -9.8 * DT, 0])
                gv[n] = ti.select(((n < 3) & (u < 0)) | ((n > G - 4) & (u > 0)), 0, u)
        for p in x:
            base, f, s = shape(x[p])
            u, B = ti.Vector.zero(ti.f32, 3), ti.Matrix.zero(ti.f32, 3, 3)
            for o in ti.static(ti.grouped(ti.ndrange(3, 3, 3))):
                part = s[o[0], 0] * s[o[1], 1] * s[o[2], 2] * gv[base + o]
                u += part
                B += part.outer_product(o - f) * (4.0 * G)
            v[p], C[p], x[p], J[p] = u, B, x[p] + DT * u, J[p] * (1 + DT * B.trace())

    def step():
        blocks.deactivate_all()
        go()
        ti.sync()

    return step, v.to_numpy


def particles(count):
    """They fill a cube, in which a million take 1% of the grid."""
    side = SIDE * (count / N) ** (1 / 3)
    pos = np.random.default_rng(0).uniform(0.2, 0.2 + side, (count, 3)).astype(np.float32)
    return pos, np.sin(9 * pos[:, [1, 2, 0]]).copy(order="C")


def make():
    pos, vel = particles(N)
    return {"relalg": with_relalg(pos, vel), "taichi": with_taichi(pos, vel)}
