"""Diffusion by a 7-point stencil on a thin grid, 2048 x 512 x 4, with insulated walls."""

import numba as nb
import numpy as np

from relalg import Field, Float32, Grid3, Row, Store, kernel

NX, NY, NZ, RATE, STEPS = 2048, 512, 4, 0.1, 5
F, U = np.float32, np.uint64


class Cells(Grid3):
    u: "Field[Cells, Float32]"
    v: "Field[Cells, Float32]"


@kernel
def diffuse(c: Row[Cells]) -> None:
    around = (
        c(1, 0, 0).u + c(-1, 0, 0).u + c(0, 1, 0).u + c(0, -1, 0).u + c(0, 0, 1).u + c(0, 0, -1).u
    )
    c.v = c.u + RATE * (around - 6 * c.u)


def with_relalg(u):
    store = Store()
    cells = store.add(Cells, (NX, NY, NZ))
    store[Cells.u] = u

    def step():
        diffuse(cells)
        store.swap(Cells.u, Cells.v)

    return step, lambda: store[Cells.u]


@nb.njit(inline="always")
def update(west, own, east, out, o, south, north, down, up):
    around = west[U(o)] + east[U(o)] + own[U(south)] + own[U(north)] + down + up
    out[U(o)] = own[U(o)] + F(RATE) * (around - F(6) * own[U(o)])


@nb.njit(fastmath=True)
def plane(
    west, own, east, out
):  # y and z are one axis here, so that LLVM vectorises across the short lines
    for n in range((NY - 2) * NZ):
        o = n + NZ
        here, down, up = own[U(o)], own[U(o - 1)], own[U(o + 1)]
        k = U(n) % U(NZ)
        update(
            west,
            own,
            east,
            out,
            o,
            o - NZ,
            o + NZ,
            here if k == 0 else down,
            here if k == NZ - 1 else up,
        )
    for j in (0, NY - 1):
        for z in range(NZ):
            south, north = max(j - 1, 0) * NZ + z, min(j + 1, NY - 1) * NZ + z
            down, up = own[j * NZ + max(z - 1, 0)], own[j * NZ + min(z + 1, NZ - 1)]
            update(west, own, east, out, j * NZ + z, south, north, down, up)


@nb.njit(parallel=True)
def nb_step(u, v):
    for p in nb.prange(NX):
        i = np.int64(p)
        plane(u[max(i - 1, 0)], u[i], u[min(i + 1, NX - 1)], v[i])


def with_numba(u):
    both = [u.reshape(NX, -1).copy(), np.zeros((NX, NY * NZ), F)]

    def step():
        nb_step(*both)
        both.reverse()

    return step, lambda: both[0].reshape(u.shape)


def make():
    u = np.random.default_rng(0).random((NX, NY, NZ), F)
    return {"relalg": with_relalg(u), "numba": with_numba(u)}
