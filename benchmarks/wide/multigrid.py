"""One V(2,2) cycle for Poisson's equation with Neumann walls, 1024^2 down to 8^2, by
damped Jacobi.
"""

from __future__ import annotations

import numba as nb
import numpy as np

from relalg import Field, Float32, Graph, Grid2, Row, Store, affine, index, kernel, locate

N, LEVELS, BOTTOM, STEPS, TOL = 1024, 8, 10, 5, 1e-3
F = np.float32


class Level(Grid2):
    u: Field[Level, Float32]
    v: Field[Level, Float32]
    b: Field[Level, Float32]


def residual(c):
    return c.b + c(1, 0).u + c(-1, 0).u + c(0, 1).u + c(0, -1).u - 4 * c.u


@kernel
def smooth(c: Row[Level]) -> None:
    c.v = c.u + 0.2 * residual(c)


@kernel
def restrict(c: Row[Level], Fine: type) -> None:
    c.b = sum(residual(affine(Fine, [[2, 0], [0, 2]], (i, j), c)) for i in (0, 1) for j in (0, 1))
    c.u = 0


@kernel
def prolong(c: Row[Level], Coarse: type) -> None:
    c.u += locate(Coarse, index(c) // 2).u


def with_relalg(b):
    store = Store()
    levels = [type(f"Level{k}", (Level,), {}) for k in range(LEVELS)]
    sets = [store.add(L, (N >> k, N >> k)) for k, L in enumerate(levels)]
    store[levels[0].b] = b
    graph = Graph(store)

    def relax(k, n):
        with graph.repeat(n):
            graph.call(smooth, sets[k])
            graph.swap(levels[k].u, levels[k].v)

    for k in range(LEVELS - 1):
        relax(k, 2)
        graph.call(restrict, sets[k + 1], levels[k])
    relax(LEVELS - 1, BOTTOM)
    for k in reversed(range(LEVELS - 1)):
        graph.call(prolong, sets[k], levels[k + 1])
        relax(k, 2)
    return graph.run, lambda: store[levels[0].u]


@nb.njit(inline="always")
def left_over(up, own, down, b, j, west, east):
    U = np.uint64
    return b[U(j)] + up[U(j)] + down[U(j)] + own[U(west)] + own[U(east)] - F(4) * own[U(j)]


@nb.njit(fastmath=True)
def sweep(u, v, b, lo, hi):
    n = len(u)
    for i in range(lo, hi):
        up, own, down, rhs, out = u[max(i - 1, 0)], u[i], u[min(i + 1, n - 1)], b[i], v[i]
        out[0] = own[0] + F(0.2) * left_over(up, own, down, rhs, 0, 0, 1)
        for j in range(1, n - 1):
            out[np.uint64(j)] = own[np.uint64(j)] + F(0.2) * left_over(
                up, own, down, rhs, j, j - 1, j + 1
            )
        out[n - 1] = own[n - 1] + F(0.2) * left_over(up, own, down, rhs, n - 1, n - 2, n - 1)


@nb.njit(fastmath=True)
def down_to(u, b, cu, cb, lo, hi):
    n, m = len(u), len(cu)
    for p in range(lo, hi):
        i = 2 * p
        r0, r1, r2, r3, b1, b2, out, zero = (
            u[max(i - 1, 0)],
            u[i],
            u[i + 1],
            u[min(i + 2, n - 1)],
            b[i],
            b[i + 1],
            cb[p],
            cu[p],
        )
        for q in range(1, m - 1):
            j = 2 * q
            out[np.uint64(q)] = (
                left_over(r0, r1, r2, b1, j, j - 1, j + 1)
                + left_over(r0, r1, r2, b1, j + 1, j, j + 2)
                + left_over(r1, r2, r3, b2, j, j - 1, j + 1)
                + left_over(r1, r2, r3, b2, j + 1, j, j + 2)
            )
        for j in (0, n - 2):
            w, e = max(j - 1, 0), min(j + 2, n - 1)
            out[j // 2] = (
                left_over(r0, r1, r2, b1, j, w, j + 1)
                + left_over(r0, r1, r2, b1, j + 1, j, e)
                + left_over(r1, r2, r3, b2, j, w, j + 1)
                + left_over(r1, r2, r3, b2, j + 1, j, e)
            )
        for q in range(m):
            zero[q] = 0


@nb.njit(fastmath=True)
def up_to(u, cu, lo, hi):
    for i in range(lo, hi):
        fine, coarse = u[i], cu[i // 2]
        for q in range(len(coarse)):
            fine[np.uint64(2 * q)] += coarse[q]
            fine[np.uint64(2 * q + 1)] += coarse[q]


@nb.njit
def part(what, u, v, b, cu, cb, t, T):
    n = len(cu) if what == 1 else len(u)
    lo, hi = t * n // T, (t + 1) * n // T
    if what == 0:
        sweep(u, v, b, lo, hi)
    elif what == 1:
        down_to(u, b, cu, cb, lo, hi)
    else:
        up_to(u, cu, lo, hi)


@nb.njit(parallel=True)
def launch(what, u, v, b, cu, cb, T):
    if len(u) > 128:
        for t in nb.prange(T):
            part(what, u, v, b, cu, cb, np.int64(t), T)
    else:  # small levels are not worth threads
        part(what, u, v, b, cu, cb, 0, 1)


@nb.njit
def nb_step(u, v, b, T):
    zero = np.int64(T - T)  # not a literal, so that launch is compiled once
    for k in range(LEVELS):
        for _ in range(1 if k < LEVELS - 1 else BOTTOM // 2):
            launch(zero, u[k], v[k], b[k], u[k], b[k], T)
            launch(zero, v[k], u[k], b[k], u[k], b[k], T)
        if k < LEVELS - 1:
            launch(zero + 1, u[k], v[k], b[k], u[k + 1], b[k + 1], T)
    for k in range(LEVELS - 2, -1, -1):
        launch(zero + 2, u[k], v[k], b[k], u[k + 1], b[k + 1], T)
        launch(zero, u[k], v[k], b[k], u[k], b[k], T)
        launch(zero, v[k], u[k], b[k], u[k], b[k], T)


def make():
    rhs = np.random.default_rng(0).standard_normal((N, N))
    rhs = (rhs - rhs.mean()).astype(F)
    u, v, b = (tuple(np.zeros((N >> k, N >> k), F) for k in range(LEVELS)) for _ in range(3))
    b[0][:], T = rhs, nb.get_num_threads()
    return {"relalg": with_relalg(rhs), "numba": (lambda: nb_step(u, v, b, T), lambda: u[0])}
