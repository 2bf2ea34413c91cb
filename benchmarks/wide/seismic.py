"""The acoustic wave equation on 192^3: a 25-point leapfrog step, with a fixed border four cells
deep.
"""

import numba as nb
import numpy as np

from relalg import Field, Float32, Grid3, Row, Store, index, kernel

N, R, STEPS = 192, 4, 3
W = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)
F, U = np.float32, np.uint64


class Cells(Grid3):
    u: "Field[Cells, Float32]"
    old: "Field[Cells, Float32]"
    speed2: "Field[Cells, Float32]"


@kernel
def leap(c: Row[Cells]) -> None:
    if all(R <= i < N - R for i in index(c)):
        total = 3 * W[0] * c.u
        for k in range(1, R + 1):
            total += W[k] * (
                c(k, 0, 0).u
                + c(-k, 0, 0).u
                + c(0, k, 0).u
                + c(0, -k, 0).u
                + c(0, 0, k).u
                + c(0, 0, -k).u
            )
        c.old = 2 * c.u - c.old + c.speed2 * total


def with_relalg(u, speed2):
    store = Store()
    cells = store.add(Cells, (N, N, N))
    store[Cells.u], store[Cells.old], store[Cells.speed2] = u, u, speed2

    def step():
        leap(cells)
        store.swap(Cells.u, Cells.old)

    return step, lambda: store[Cells.u]


@nb.njit(inline="always")
def ring(u, o, k):
    return (
        u[U(o + k * N * N)]
        + u[U(o - k * N * N)]
        + u[U(o + k * N)]
        + u[U(o - k * N)]
        + u[U(o + k)]
        + u[U(o - k)]
    )


@nb.njit(parallel=True, fastmath=True)
def nb_step(u, old, speed2):  # flat and unsigned, so that LLVM vectorises along z
    for i in nb.prange(R, N - R):
        for j in range(R, N - R):
            line = (np.int64(i) * N + j) * N + R
            for k in range(N - 2 * R):
                o = line + k
                total = F(3 * W[0]) * u[U(o)] + F(W[1]) * ring(u, o, 1) + F(W[2]) * ring(u, o, 2)
                total += F(W[3]) * ring(u, o, 3) + F(W[4]) * ring(u, o, 4)
                old[U(o)] = F(2) * u[U(o)] - old[U(o)] + speed2[U(o)] * total


def with_numba(u, speed2):
    both, flat = [u.flatten(), u.flatten()], speed2.ravel()

    def step():
        nb_step(*both, flat)
        both.reverse()

    return step, lambda: both[0].reshape(u.shape)


def make():
    rng = np.random.default_rng(0)
    u, speed2 = rng.random((N, N, N), F), F(0.05) + F(0.05) * rng.random((N, N, N), F)
    return {"relalg": with_relalg(u, speed2), "numba": with_numba(u, speed2)}
