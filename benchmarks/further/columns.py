"""Weather: implicit vertical diffusion in 240 x 120 columns of 60 levels, each tridiagonal."""

from typing import Literal

import numba as nb
import numpy as np

from relalg import Field, Float64, Grid2, Row, Store, Vec, kernel

NX, NY, LEVELS, STEPS, TOL = 240, 120, 60, 3, 1e-12
Profile = Vec[Literal[60], Float64]


class Columns(Grid2):
    heat: "Field[Columns, Profile]"
    mixing: "Field[Columns, Profile]"  # between each level and the next; zero for the last


@kernel
def mix(c: Row[Columns]) -> None:
    upper, rest = Profile(0), Profile(0)
    for k in range(LEVELS):
        below, above = c.mixing[k - 1], c.mixing[k]
        over = 1 / (1 + below + above - below * upper[k - 1])
        upper[k], rest[k] = above * over, (c.heat[k] + below * rest[k - 1]) * over
    heat = Float64(0)
    for k in reversed(range(LEVELS)):
        heat = rest[k] + upper[k] * heat
        c.heat[k] = heat


def with_relalg(heat, mixing):
    store = Store()
    columns = store.add(Columns, (NX, NY))
    store[Columns.heat], store[Columns.mixing] = heat, mixing
    return lambda: mix(columns), lambda: store[Columns.heat]


@nb.njit(fastmath=True, error_model="numpy")
def mix_line(heat, mixing, upper):  # the arrays are [level, y], so that LLVM vectorises along y
    for j in range(NY):
        over = 1 / (1 + mixing[0, j])
        upper[0, j] = mixing[0, j] * over
        heat[0, j] *= over
    for k in range(1, LEVELS):
        below, above, last, now = mixing[k - 1], mixing[k], heat[k - 1], heat[k]
        before, ratio = upper[k - 1], upper[k]
        for j in range(NY):
            over = 1 / (1 + below[j] + above[j] - below[j] * before[j])
            ratio[j], now[j] = above[j] * over, (now[j] + below[j] * last[j]) * over
    for k in range(LEVELS - 2, -1, -1):
        now, last, ratio = heat[k], heat[k + 1], upper[k]
        for j in range(NY):
            now[j] += ratio[j] * last[j]


@nb.njit(parallel=True)
def nb_step(heat, mixing, upper):
    T = len(upper)
    for t in nb.prange(T):
        for i in range(t * NX // T, (t + 1) * NX // T):
            mix_line(heat[i], mixing[i], upper[t])


def with_numba(heat, mixing):
    heat, mixing = (a.transpose(0, 2, 1).copy() for a in (heat, mixing))
    upper = np.zeros((nb.get_num_threads(), LEVELS, NY))
    return lambda: nb_step(heat, mixing, upper), lambda: heat.transpose(0, 2, 1)


def make():
    heat, mixing = np.random.default_rng(0).random((2, NX, NY, LEVELS))
    mixing[..., -1] = 0
    return {"relalg": with_relalg(heat, mixing), "numba": with_numba(heat, mixing)}
