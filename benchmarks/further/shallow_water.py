"""Oceanography: the shallow water equations in Float64 on 900 x 700 cells, by Rusanov's flux."""

import numba as nb
import numpy as np

from relalg import Field, Grid2, Row, Store, Vec3d, kernel, maximum, sqrt

NX, NY, GRAVITY, RATE, STEPS, TOL = 900, 700, 9.81, 0.04, 3, 1e-11
U = np.uint64


class Cells(Grid2, periodic=(True, False)):
    q: "Field[Cells, Vec3d]"  # depth, and the two momenta
    new: "Field[Cells, Vec3d]"


def carried(q, axis):
    speed, push = q[1 + axis] / q[0], Vec3d(0)
    push[1 + axis] = 0.5 * GRAVITY * q[0] * q[0]
    return speed * q + push, abs(speed) + sqrt(GRAVITY * q[0])


def flux(left, right, axis):
    (f, a), (g, b) = carried(left, axis), carried(right, axis)
    return 0.5 * (f + g - maximum(a, b) * (right - left))


@kernel
def advance(c: Row[Cells]) -> None:
    along_x = flux(c.q, c(1, 0).q, 0) - flux(c(-1, 0).q, c.q, 0)
    along_y = flux(c.q, c(0, 1).q, 1) - flux(c(0, -1).q, c.q, 1)
    c.new = c.q - RATE * (along_x + along_y)


def with_relalg(q):
    store = Store()
    cells = store.add(Cells, (NX, NY))
    store[Cells.q] = q

    def step():
        advance(cells)
        store.swap(Cells.q, Cells.new)

    return step, lambda: store[Cells.q]


@nb.njit(inline="always")
def nb_flux(h, m, n, H, M, N):  # m is the momentum across the face, and n that along it
    u, V = m / h, M / H
    s = max(abs(u) + np.sqrt(GRAVITY * h), abs(V) + np.sqrt(GRAVITY * H))
    across = u * m + V * M + 0.5 * GRAVITY * (h * h + H * H)
    return (
        0.5 * (m + M - s * (H - h)),
        0.5 * (across - s * (M - m)),
        0.5 * (u * n + V * N - s * (N - n)),
    )


@nb.njit(parallel=True, fastmath=True, error_model="numpy")
def nb_step(h, m, n, h1, m1, n1):  # planes, with a ghost cell at each end of a line
    P = NY + 2
    for p in nb.prange(NX):
        i = np.int64(p)
        own, west, east = i * P + 1, (i + NX - 1) % NX * P + 1, (i + 1) % NX * P + 1
        for j in range(NY):
            o, w, e, s, t = U(own + j), U(west + j), U(east + j), U(own + j - 1), U(own + j + 1)
            a = nb_flux(h[o], m[o], n[o], h[e], m[e], n[e])
            b = nb_flux(h[w], m[w], n[w], h[o], m[o], n[o])
            c = nb_flux(h[o], n[o], m[o], h[t], n[t], m[t])
            d = nb_flux(h[s], n[s], m[s], h[o], n[o], m[o])
            h1[o] = h[o] - RATE * (a[0] - b[0] + c[0] - d[0])
            m1[o] = m[o] - RATE * (a[1] - b[1] + c[2] - d[2])
            n1[o] = n[o] - RATE * (a[2] - b[2] + c[1] - d[1])
        for ghost, edge in ((own - 1, own), (own + NY, own + NY - 1)):
            h1[ghost], m1[ghost], n1[ghost] = h1[edge], m1[edge], n1[edge]


def with_numba(q):
    padded = np.pad(q, ((0, 0), (1, 1), (0, 0)), "edge")
    both = [[padded[..., k].flatten() for k in range(3)] for _ in range(2)]

    def step():
        nb_step(*both[0], *both[1])
        both.reverse()

    return step, lambda: np.stack(both[0], -1).reshape(padded.shape)[:, 1:-1]


def make():
    x, y = np.mgrid[:NX, :NY]
    q = np.random.default_rng(0).uniform(-0.1, 0.1, (NX, NY, 3))
    q[..., 0] += 1 + ((x - 300) ** 2 + (y - 300) ** 2 < 100**2)
    return {"relalg": with_relalg(q), "numba": with_numba(q)}
