"""Heat in a disc on a 2048^2 grid: a 5-point stencil on its inside, and a second kernel
on its rim.
"""

import numba as nb
import numpy as np

from relalg import Field, Float32, Grid2, Row, Store, kernel

N, RADIUS, RATE, COOLING, AMBIENT, STEPS = 2048, 1000, 0.2, 0.1, 0.25, 5
F, U = np.float32, np.uint64


class Cells(Grid2):
    u: "Field[Cells, Float32]"
    v: "Field[Cells, Float32]"


@kernel
def diffuse(c: Row[Cells]) -> None:
    c.v = c.u + RATE * (c(1, 0).u + c(-1, 0).u + c(0, 1).u + c(0, -1).u - 4 * c.u)


@kernel
def cool(c: Row[Cells]) -> None:
    c.v = c.u + COOLING * (AMBIENT - c.u)


def with_relalg(u, is_inside, is_rim):
    store = Store()
    cells = store.add(Cells, (N, N))
    store[Cells.u], store[Cells.v] = u, u
    inside, rim = cells.where(is_inside), cells.where(is_rim)

    def step():
        diffuse(inside)
        cool(rim)
        store.swap(Cells.u, Cells.v)

    return step, lambda: store[Cells.u]


@nb.njit(parallel=True, fastmath=True)
def nb_step(u, v, runs, rim):  # the inside is a list of runs of consecutive cells
    for r in nb.prange(len(runs)):
        first = runs[r, 0]
        for k in range(runs[r, 1] - first):
            o = first + k
            v[U(o)] = u[U(o)] + F(RATE) * (
                u[U(o + N)] + u[U(o - N)] + u[U(o + 1)] + u[U(o - 1)] - F(4) * u[U(o)]
            )
    for r in nb.prange(len(rim)):
        v[rim[r]] = u[rim[r]] + F(COOLING) * (F(AMBIENT) - u[rim[r]])


def with_numba(u, is_inside, is_rim):
    runs = 1 + np.flatnonzero(np.diff(is_inside.ravel())).reshape(-1, 2)
    both, rim = [u.flatten(), u.flatten()], np.flatnonzero(is_rim).astype(np.uint32)

    def step():
        nb_step(*both, runs, rim)
        both.reverse()

    return step, lambda: both[0].reshape(N, N)


def make():
    x, y = np.ogrid[:N, :N]
    disc = (x - N // 2) ** 2 + (y - N // 2) ** 2 < RADIUS**2
    inside = disc & np.all(
        [np.roll(disc, shift, axis) for shift in (-1, 1) for axis in (0, 1)], axis=0
    )
    data = np.random.default_rng(0).random((N, N), F), inside, disc & ~inside
    return {"relalg": with_relalg(*data), "numba": with_numba(*data)}
