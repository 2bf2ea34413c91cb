"""MLS-MPM fluid, 100,000 particles in random order, 64^3 grid, quadratic splines."""

import itertools

import numba as nb
import numpy as np
import taichi as ti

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

N, G, DT, E, STEPS, CHECK_STEPS, TOL = 100_000, 64, 2e-4, 400.0, 3, 5, 5e-4
DX = 1 / G
F = np.float32


class Nodes(Grid3):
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
def clear(n: Row[Nodes]) -> None:
    n.vel, n.mass = Vec3f(0), 0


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
    nodes, points = store.add(Nodes, (G, G, G)), store.add(Points, N)
    store[Points.pos], store[Points.vel], store[Points.J] = pos, vel, 1

    def step():
        clear(nodes)
        to_grid(points)
        on_grid(nodes)
        from_grid(points)

    return step, lambda: store[Points.vel]


@nb.njit(inline="always")
def spline(x):
    base = int(x * F(G) - F(0.5))
    f = x * F(G) - F(base)
    return (
        base,
        f,
        (
            F(0.5) * (F(1.5) - f) * (F(1.5) - f),
            F(0.75) - (f - F(1)) * (f - F(1)),
            F(0.5) * (f - F(0.5)) * (f - F(0.5)),
        ),
    )


@nb.njit(fastmath=True, error_model="numpy")
def nb_to_grid(x, v, C, J, g, lo, hi):
    dx, U = F(DX), np.uint64
    for p in range(U(lo), U(hi)):
        (bx, fx, wx), (by, fy, wy), (bz, fz, wz) = spline(x[p, 0]), spline(x[p, 1]), spline(x[p, 2])
        s = F(-DT * 4 * E * G * G) * (J[p] - F(1))
        a0, a1, a2, a3, a4, a5 = C[p, 0] + s, C[p, 1], C[p, 2], C[p, 3], C[p, 4] + s, C[p, 5]
        a6, a7, a8, v0, v1, v2 = C[p, 6], C[p, 7], C[p, 8] + s, v[p, 0], v[p, 1], v[p, 2]
        for i in range(3):
            for j in range(3):
                for k in range(3):
                    w, o = wx[i] * wy[j] * wz[k], 4 * (((bx + i) * G + by + j) * G + bz + k)
                    d0, d1, d2 = (F(i) - fx) * dx, (F(j) - fy) * dx, (F(k) - fz) * dx
                    g[U(o)] += w * (v0 + a0 * d0 + a1 * d1 + a2 * d2)
                    g[U(o + 1)] += w * (v1 + a3 * d0 + a4 * d1 + a5 * d2)
                    g[U(o + 2)] += w * (v2 + a6 * d0 + a7 * d1 + a8 * d2)
                    g[U(o + 3)] += w


@nb.njit(fastmath=True, error_model="numpy")
def nb_from_grid(x, v, C, J, grid, lo, hi):
    U = np.uint64
    for p in range(U(lo), U(hi)):
        (bx, fx, wx), (by, fy, wy), (bz, fz, wz) = spline(x[p, 0]), spline(x[p, 1]), spline(x[p, 2])
        v0 = v1 = v2 = a0 = a1 = a2 = a3 = a4 = a5 = a6 = a7 = a8 = F(0)
        for i in range(3):
            for j in range(3):
                for k in range(3):
                    w, o = wx[i] * wy[j] * wz[k], 4 * (((bx + i) * G + by + j) * G + bz + k)
                    d0, d1, d2 = F(i) - fx, F(j) - fy, F(k) - fz
                    g0, g1, g2 = w * grid[U(o)], w * grid[U(o + 1)], w * grid[U(o + 2)]
                    v0 += g0
                    v1 += g1
                    v2 += g2
                    a0 += g0 * d0
                    a1 += g0 * d1
                    a2 += g0 * d2
                    a3 += g1 * d0
                    a4 += g1 * d1
                    a5 += g1 * d2
                    a6 += g2 * d0
                    a7 += g2 * d1
                    a8 += g2 * d2
        s = F(4 * G)
        C[p, 0], C[p, 1], C[p, 2], C[p, 3], C[p, 4] = s * a0, s * a1, s * a2, s * a3, s * a4
        C[p, 5], C[p, 6], C[p, 7], C[p, 8] = s * a5, s * a6, s * a7, s * a8
        v[p, 0], v[p, 1], v[p, 2] = v0, v1, v2
        x[p, 0] += F(DT) * v0
        x[p, 1] += F(DT) * v1
        x[p, 2] += F(DT) * v2
        J[p] *= F(1) + F(DT) * s * (a0 + a4 + a8)


@nb.njit(parallel=True, fastmath=True, error_model="numpy")
def nb_step(x, v, C, J, copies, grid):  # a private grid for each thread
    T, U = len(copies), np.uint64
    for t in nb.prange(T):
        nb_to_grid(x, v, C, J, copies[t], t * N // T, (t + 1) * N // T)
    for n in nb.prange(G**3):
        m, o = F(0), 4 * np.int64(n)
        for t in range(T):
            m += copies[t, U(o + 3)]
        if m > 0:
            for k in range(3):
                s, at = F(0), (np.int64(n) // (G * G if k == 0 else G if k == 1 else 1)) % G
                for t in range(T):
                    s += copies[t, U(o + k)]
                    copies[t, U(o + k)] = 0
                s = s / m + (F(-9.8 * DT) if k == 1 else F(0))
                grid[U(o + k)] = F(0) if (at < 3 and s < 0) or (at > G - 4 and s > 0) else s
            for t in range(T):
                copies[t, U(o + 3)] = 0
    for t in nb.prange(T):
        nb_from_grid(x, v, C, J, grid, t * N // T, (t + 1) * N // T)


def with_taichi(pos, vel):
    ti.init(arch=ti.cpu, offline_cache=False, log_level=ti.ERROR)
    x, v, C, J = (
        ti.Vector.field(3, ti.f32, N),
        ti.Vector.field(3, ti.f32, N),
        ti.Matrix.field(3, 3, ti.f32, N),
        ti.field(ti.f32, N),
    )
    gv, gm = ti.Vector.field(3, ti.f32, (G,) * 3), ti.field(ti.f32, (G,) * 3)
    x.from_numpy(pos)
    v.from_numpy(vel)
    J.fill(1)

    @ti.func
    def shape(at):
        base = ti.cast(at * G - 0.5, ti.i32)
        f = at * G - base
        return (
            base,
            f,
            ti.Matrix.rows([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2]),
        )

    @ti.kernel
    def go():
        for n in ti.grouped(gm):
            gv[n] = 0
            gm[n] = 0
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

    return lambda: (go(), ti.sync()), v.to_numpy


def make():
    pos = np.random.default_rng(0).uniform(0.2, 0.6, (N, 3)).astype(F)
    vel = np.sin(9 * pos[:, [1, 2, 0]]).astype(F).copy(order="C")
    state = (
        pos.copy(),
        vel.copy(),
        np.zeros((N, 9), F),
        np.ones(N, F),
        np.zeros((nb.get_num_threads(), 4 * G**3), F),
        np.zeros(4 * G**3, F),
    )
    return {
        "relalg": with_relalg(pos, vel),
        "numba": (lambda: nb_step(*state), lambda: state[1]),
        "taichi": with_taichi(pos, vel),
    }
