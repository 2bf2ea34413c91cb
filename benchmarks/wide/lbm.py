"""D2Q9 BGK, pull streaming, half-way bounce-back. 1024 x 512 channel with a cylinder, periodic in
x.
"""

from typing import Literal

import numba as nb
import numpy as np
import taichi as ti

from relalg import Bool, Field, Float32, Grid2, Row, Store, Vec, kernel

NX, NY, OMEGA, STEPS, CHECK_STEPS = 1024, 512, 1.6, 10, 10
EX, EY = (0, 1, 0, -1, 0, 1, -1, -1, 1), (0, 0, 1, 0, -1, 1, 1, -1, -1)
W = (4 / 9,) + (1 / 9,) * 4 + (1 / 36,) * 4
BACK = (0, 3, 4, 1, 2, 7, 8, 5, 6)

Pops = Vec[Literal[9], Float32]


class Cells(Grid2, periodic=(True, False)):
    f: "Field[Cells, Pops]"
    g: "Field[Cells, Pops]"
    solid: "Field[Cells, Bool]"


@kernel
def advance(c: Row[Cells]) -> None:
    if not c.solid:
        f = [c.f[BACK[k]] if c(-EX[k], -EY[k]).solid else c(-EX[k], -EY[k]).f[k] for k in range(9)]
        rho = sum(f)
        ux = (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) / rho
        uy = (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) / rho
        base = 1 - 1.5 * (ux * ux + uy * uy)
        for k in range(9):
            eu = EX[k] * ux + EY[k] * uy
            c.g[k] = f[k] + OMEGA * (W[k] * rho * (base + eu * (3 + 4.5 * eu)) - f[k])


def with_relalg(f0, solid):
    store = Store()
    cells = store.add(Cells, (NX, NY))
    store[Cells.f], store[Cells.g], store[Cells.solid] = f0, f0, solid

    def step():
        advance(cells)
        store.swap(Cells.f, Cells.g)

    return step, lambda: store[Cells.f][~solid]


# Numba: [x][k][y] with padded lines, flat and unsigned so that LLVM vectorises along y.
F, U, P = np.float32, np.uint64, NY + 16


@nb.njit(inline="always")
def pull(f, solid, line, own, j, dj, k, back):
    moved, bounced = f[U((line * 9 + k) * P + j + dj)], f[U((own * 9 + back) * P + j)]
    return bounced if solid[U(line * NY + j + dj)] else moved


@nb.njit(inline="always")
def relax(f, w, base, eu):
    return f + F(OMEGA) * (w * (base + eu * (F(3) + F(4.5) * eu)) - f)


@nb.njit(parallel=True, fastmath=True, error_model="numpy")
def nb_step(f, g, s):
    for p in nb.prange(NX):
        i = np.int64(p)
        w, e = (i + NX - 1) % NX, (i + 1) % NX
        for j in range(
            1, NY - 1
        ):  # the first and last lines are walls; solid cells hold unused values
            f0 = f[U(i * 9 * P + j)]
            f1, f2 = pull(f, s, w, i, j, 0, 1, 3), pull(f, s, i, i, j, -1, 2, 4)
            f3, f4 = pull(f, s, e, i, j, 0, 3, 1), pull(f, s, i, i, j, 1, 4, 2)
            f5, f6 = pull(f, s, w, i, j, -1, 5, 7), pull(f, s, e, i, j, -1, 6, 8)
            f7, f8 = pull(f, s, e, i, j, 1, 7, 5), pull(f, s, w, i, j, 1, 8, 6)
            rho = f0 + f1 + f2 + f3 + f4 + f5 + f6 + f7 + f8
            ux, uy = (f1 - f3 + f5 - f6 - f7 + f8) / rho, (f2 - f4 + f5 + f6 - f7 - f8) / rho
            b = F(1) - F(1.5) * (ux * ux + uy * uy)
            w1, w2, o = F(1 / 9) * rho, F(1 / 36) * rho, i * 9 * P + j
            g[U(o)] = relax(f0, F(4 / 9) * rho, b, F(0))
            g[U(o + P)], g[U(o + 2 * P)] = relax(f1, w1, b, ux), relax(f2, w1, b, uy)
            g[U(o + 3 * P)], g[U(o + 4 * P)] = relax(f3, w1, b, -ux), relax(f4, w1, b, -uy)
            g[U(o + 5 * P)], g[U(o + 6 * P)] = relax(f5, w2, b, ux + uy), relax(f6, w2, b, uy - ux)
            g[U(o + 7 * P)], g[U(o + 8 * P)] = relax(f7, w2, b, -ux - uy), relax(f8, w2, b, ux - uy)


def with_numba(f0, solid):
    a = np.zeros((NX, 9, P), F)
    a[:, :, :NY] = f0.transpose(0, 2, 1)
    both, s = [a.ravel(), a.ravel().copy()], solid.astype(np.uint8).ravel()

    def step():
        nb_step(both[0], both[1], s)
        both.reverse()

    return step, lambda: both[0].reshape(NX, 9, P)[:, :, :NY].transpose(0, 2, 1)[~solid]


def with_taichi(f0, solid):
    ti.init(arch=ti.cpu, offline_cache=False, log_level=ti.ERROR)
    both = [ti.Vector.field(9, ti.f32, (NX, NY)) for _ in range(2)]
    s = ti.field(ti.u8, (NX, NY))
    s.from_numpy(solid.astype(np.uint8))
    for a in both:
        a.from_numpy(f0)

    @ti.kernel
    def go(a: ti.template(), b: ti.template()):
        for i, j in a:
            if s[i, j] == 0:
                f = ti.Vector.zero(ti.f32, 9)
                for k in ti.static(range(9)):
                    x, y = (i - EX[k]) & (NX - 1), j - EY[k]
                    f[k] = a[i, j][BACK[k]] if s[x, y] else a[x, y][k]
                rho = f.sum()
                ux, uy = (
                    (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) / rho,
                    (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) / rho,
                )
                base = 1 - 1.5 * (ux * ux + uy * uy)
                for k in ti.static(range(9)):
                    eu = EX[k] * ux + EY[k] * uy
                    b[i, j][k] = f[k] + OMEGA * (W[k] * rho * (base + eu * (3 + 4.5 * eu)) - f[k])

    def step():
        go(*both)
        ti.sync()
        both.reverse()

    return step, lambda: both[0].to_numpy()[~solid]


def make():
    x, y = np.mgrid[:NX, :NY]
    solid = ((x - 256) ** 2 + (y - 250) ** 2 < 40**2) | (y == 0) | (y == NY - 1)
    u = np.where(solid, 0, 0.08)[..., None]
    eu = u * np.array(EX)
    f0 = (np.array(W) * (1 + 3 * eu + 4.5 * eu**2 - 1.5 * u**2)).astype(F)
    return {
        "relalg": with_relalg(f0, solid),
        "numba": with_numba(f0, solid),
        "taichi": with_taichi(f0, solid),
    }
